//! Which family and network namespace a socket belongs to, and who owns a namespace.

#![expect(unsafe_code, reason = "nix has neither SO_NETNS_COOKIE nor NS_GET_USERNS")]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, RawFd};

use nix::errno::Errno;

/// The cookie of the socket's network namespace.
pub fn netns_cookie(socket: BorrowedFd) -> io::Result<u64> {
    Ok(u64::from_ne_bytes(option(socket, libc::SO_NETNS_COOKIE)?))
}

pub fn owning_user_namespace(namespace: BorrowedFd) -> io::Result<File> {
    // SAFETY: the request takes no argument, and returns a new descriptor that nothing else owns.
    unsafe { Ok(File::from_raw_fd(Errno::result(libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_USERNS))?)) }
}

/// The family and namespace cookie of another process's socket; `None` if that is gone.
pub fn of_process(pid: u32, fd: RawFd) -> io::Result<Option<(libc::c_int, u64)>> {
    let read = || {
        let socket = super::pidfd::copy_descriptor(pid, fd)?;
        let family = libc::c_int::from_ne_bytes(option(socket.as_fd(), libc::SO_DOMAIN)?);
        Ok((family, u64::from_ne_bytes(option(socket.as_fd(), libc::SO_NETNS_COOKIE)?)))
    };
    match read() {
        Err(Errno::ESRCH | Errno::EBADF | Errno::ENOTSOCK) => Ok(None),
        Err(Errno::EINVAL) => Err(io::Error::other(format!(
            "thread {pid} holds a socket that its main thread does not, and reading that takes Linux 6.9"
        ))),
        result => Ok(Some(result?)),
    }
}

fn option<const N: usize>(socket: BorrowedFd, name: libc::c_int) -> Result<[u8; N], Errno> {
    let (mut value, mut size) = ([0; N], N as libc::socklen_t);
    // SAFETY: `value` and `size` outlive the call, and the kernel writes at most `size` bytes.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, value.as_mut_ptr().cast(), &mut size)
    };
    Errno::result(result).map(|_| value)
}
