//! Waiting for the end of a process that is not our child.

#![expect(unsafe_code, reason = "nix has no pidfd_open")]

use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::readable::Readable;

/// One process, whoever gets its pid later.
pub struct PidFd(Readable);

impl PidFd {
    /// It needs a tokio runtime.
    pub fn open(pid: u32) -> io::Result<Self> {
        // SAFETY: the call takes two integers and touches no memory of ours.
        let fd = nix::errno::Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        let fd = unsafe { OwnedFd::from_raw_fd(fd as RawFd) };
        Readable::new(fd).map(Self)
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
