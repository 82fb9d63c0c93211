//! Handles on processes that are not our children.

#![expect(unsafe_code, reason = "nix has none of pidfd_open, pidfd_getfd and kcmp")]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::readable::Readable;

const PIDFD_THREAD: libc::c_long = libc::O_EXCL as libc::c_long;
const KCMP_FILES: libc::c_long = 2;

/// One process, whoever gets its pid later.
pub struct PidFd(Readable);

impl PidFd {
    /// It needs a tokio runtime.
    pub fn open(pid: u32) -> io::Result<Self> {
        Readable::new(open(libc::SYS_pidfd_open, pid.into(), 0)?).map(Self)
    }

    /// While this is false, whatever was read under the pid was read from this process.
    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(self.0.fd().as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    pub async fn ended(&self) {
        // It fails only when the runtime shuts down.
        let _ = self.0.wait().await;
    }
}

/// A copy of a thread's descriptor. For any but a main thread it takes Linux 6.9.
pub fn copy_descriptor(thread: u32, fd: RawFd) -> Result<OwnedFd, Errno> {
    let handle = match open(libc::SYS_pidfd_open, thread.into(), 0) {
        Err(Errno::EINVAL | Errno::ENOENT) => open(libc::SYS_pidfd_open, thread.into(), PIDFD_THREAD),
        handle => handle,
    }?;
    open(libc::SYS_pidfd_getfd, handle.as_raw_fd().into(), fd.into())
}

/// Whether two threads are known to have one table of descriptors.
pub fn share_descriptors(one: u32, other: u32) -> bool {
    // SAFETY: with KCMP_FILES the call takes only numbers, and changes nothing.
    unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_FILES, 0, 0) == 0 }
}

fn open(call: libc::c_long, first: libc::c_long, second: libc::c_long) -> Result<OwnedFd, Errno> {
    // SAFETY: pidfd_open and pidfd_getfd take only numbers, and return a descriptor that nothing else owns.
    unsafe {
        Errno::result(libc::syscall(call, first, second, 0)).map(|fd| OwnedFd::from_raw_fd(fd as RawFd))
    }
}
