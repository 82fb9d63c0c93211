//! seccomp's user notification, which seccompiler does not offer.

#![expect(unsafe_code, reason = "no library that we use wraps these calls")]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use seccompiler::{BpfProgram, SeccompAction};

/// In a filter given to [`Listener::install`], the action that notifies the listener.
pub const NOTIFY: SeccompAction = SeccompAction::Trace(0x7e0);

/// Receives the system calls that a filter holds up, and answers them.
#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    /// Filters the calling thread. `killable` asks for `SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV`.
    pub fn install(mut filter: BpfProgram, killable: bool) -> Result<Self, Errno> {
        check_sizes()?;
        for instruction in &mut filter {
            if u32::from(instruction.code) == libc::BPF_RET && instruction.k == u32::from(NOTIFY) {
                instruction.k = libc::SECCOMP_RET_USER_NOTIF;
            }
        }
        let len = filter.len().try_into().map_err(|_| Errno::E2BIG)?;
        let program = libc::sock_fprog { len, filter: filter.as_mut_ptr().cast() };
        let killable = if killable { libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV } else { 0 };
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | killable;
        // SAFETY: `program` points at `len` instructions in the kernel's layout, which outlive the call.
        let fd = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
        let fd = Errno::result(fd)? as RawFd;
        // SAFETY: the call returned a new descriptor, which nothing else owns.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Waits for a call, and checks that its caller is still waiting.
    pub fn receive(&self) -> Result<libc::seccomp_notif, Errno> {
        // SAFETY: the structure is all integers.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call)?;
        self.control(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut call.id)?;
        Ok(call)
    }

    /// Ends a call with a value or an error.
    pub fn answer(&self, id: u64, result: Result<i64, Errno>) -> Result<(), Errno> {
        let error = result.err().map_or(0, |errno| -(errno as i32));
        let mut answer = libc::seccomp_notif_resp { id, val: result.unwrap_or(0), error, flags: 0 };
        self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer)
    }

    /// Ends a call with a copy of `fd`, in one step.
    pub fn answer_with(&self, id: u64, fd: BorrowedFd) -> Result<(), Errno> {
        let mut add = libc::seccomp_notif_addfd {
            id,
            flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
            srcfd: fd.as_raw_fd().cast_unsigned(),
            newfd: 0,
            newfd_flags: libc::O_CLOEXEC as u32,
        };
        self.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut add)
    }

    fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<(), Errno> {
        assert_eq!((request >> 16) as usize & 0x1fff, size_of::<T>(), "the request takes another type");
        // SAFETY: the kernel touches as many bytes as the request encodes, and `T` is all integers.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) })?;
        Ok(())
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Checks that the kernel's structures fit ours.
fn check_sizes() -> Result<(), Errno> {
    let mut sizes = [0u16; 3];
    // SAFETY: the kernel writes three 16-bit sizes.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_GET_NOTIF_SIZES, 0, sizes.as_mut_ptr()) };
    Errno::result(result)?;
    let fit = usize::from(sizes[0]) <= size_of::<libc::seccomp_notif>()
        && usize::from(sizes[1]) <= size_of::<libc::seccomp_notif_resp>();
    fit.ok_or(Errno::EOVERFLOW)
}
