//! The `bpf(2)` commands that aya does not offer.

#![expect(unsafe_code, reason = "aya has no call for these commands")]

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A place where programs attach.
#[derive(Clone, Copy)]
pub enum Chain<'a> {
    /// The programs of this `bpf_attach_type` that run for a cgroup, those of its ancestors included.
    Cgroup(BorrowedFd<'a>, u32),
    /// The tcx ingress of the link with this index in the calling thread's network namespace.
    TcxIngress(u32),
}

/// The ids of the programs at a place, in the order in which they run. `EINVAL` means no tcx.
pub fn programs_at(chain: Chain) -> io::Result<Vec<u32>> {
    const PROG_QUERY: u32 = 16;
    const TCX_INGRESS: u32 = 46;
    const EFFECTIVE: u64 = 1;
    let (target, kind, flags) = match chain {
        Chain::Cgroup(cgroup, kind) => (cgroup.as_raw_fd().cast_unsigned(), kind, EFFECTIVE),
        Chain::TcxIngress(index) => (index, TCX_INGRESS, 0),
    };
    let mut ids = [0u32; 256];
    let mut attr = [pair(target, kind), flags, ids.as_mut_ptr() as u64, ids.len() as u64, 0, 0, 0, 0];
    // SAFETY: the only address in `attr` is that of `ids`, whose length is given with it.
    unsafe { bpf(PROG_QUERY, &mut attr) }?;
    Ok(ids.into_iter().take(attr[3] as u32 as usize).collect())
}

/// Pins a program that is known only by its descriptor.
pub fn pin(object: BorrowedFd, path: &Path) -> io::Result<()> {
    const OBJ_PIN: u32 = 6;
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the only address is that of `path`, a C string.
    unsafe { bpf(OBJ_PIN, &mut [path.as_ptr() as u64, object.as_raw_fd() as u64]) }.map(drop)
}

/// A pinned link, open so that it can be detached at once. Removing a pin detaches only some time later.
pub struct PinnedLink(OwnedFd);

impl PinnedLink {
    pub fn open(path: &Path) -> io::Result<Self> {
        const OBJ_GET: u32 = 7;
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the only address is that of `path`, a C string, and the command returns a new descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(bpf(OBJ_GET, &mut [path.as_ptr() as u64, 0])?) }))
    }

    pub fn detach(self) -> io::Result<()> {
        const LINK_DETACH: u32 = 34;
        // SAFETY: the command takes no address.
        unsafe { bpf(LINK_DETACH, &mut [self.0.as_raw_fd() as u64]) }.map(drop)
    }
}

/// Returns once every program that was running has ended. Updating a map of maps promises that.
pub fn wait_for_running_programs() -> io::Result<()> {
    const MAP_CREATE: u32 = 0;
    const MAP_UPDATE: u32 = 2;
    const ARRAY: u32 = 2;
    const ARRAY_OF_MAPS: u32 = 12;
    let create = |kind, inner: i32| {
        let mut attr = [pair(kind, 4), pair(4, 1), pair(0, inner.cast_unsigned())];
        // SAFETY: the command takes no address, and returns a new descriptor.
        unsafe { bpf(MAP_CREATE, &mut attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
    };
    let inner = create(ARRAY, 0)?;
    let outer = create(ARRAY_OF_MAPS, inner.as_raw_fd())?;
    let (key, value) = (0u32, inner.as_raw_fd());
    let mut attr = [outer.as_raw_fd() as u64, &raw const key as u64, &raw const value as u64, 0];
    // SAFETY: the addresses are those of `key` and `value`, which have the map's 4 bytes each.
    unsafe { bpf(MAP_UPDATE, &mut attr) }.map(drop)
}

/// Two 32-bit fields of `bpf_attr`.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(second) << 32 | u64::from(first)
}

const _: () = assert!(cfg!(target_endian = "little"), "`pair` and the eBPF object are little-endian");

/// # Safety
///
/// Each address that `command` takes from `attr` must be valid for what the command does with it.
unsafe fn bpf(command: u32, attr: &mut [u64]) -> io::Result<i32> {
    // SAFETY: the kernel touches `attr` within its size, and the caller vouches for what it points to.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attr.as_mut_ptr(), size_of_val(attr)) };
    Ok(nix::errno::Errno::result(result)? as i32)
}
