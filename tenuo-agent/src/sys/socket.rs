//! Which family and network namespace a socket belongs to, and who owns a namespace.

#![expect(unsafe_code, reason = "nix has none of SO_NETNS_COOKIE, NS_GET_USERNS and pidfd_getfd")]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

const PIDFD_THREAD: libc::c_long = libc::O_EXCL as libc::c_long;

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
    let open = |call, first: libc::c_long, second: libc::c_long| {
        // SAFETY: both calls take only numbers, and return a new descriptor.
        unsafe {
            Errno::result(libc::syscall(call, first, second, 0)).map(|fd| OwnedFd::from_raw_fd(fd as RawFd))
        }
    };
    let read = || {
        // A process whose main thread has exited is named by another thread, which takes Linux 6.9.
        let process = match open(libc::SYS_pidfd_open, pid.into(), 0) {
            Err(Errno::EINVAL | Errno::ENOENT) => open(libc::SYS_pidfd_open, pid.into(), PIDFD_THREAD),
            process => process,
        }?;
        let socket = open(libc::SYS_pidfd_getfd, process.as_raw_fd().into(), fd.into())?;
        let family = libc::c_int::from_ne_bytes(option(socket.as_fd(), libc::SO_DOMAIN)?);
        Ok((family, u64::from_ne_bytes(option(socket.as_fd(), libc::SO_NETNS_COOKIE)?)))
    };
    match read() {
        Err(Errno::ESRCH | Errno::EBADF | Errno::ENOTSOCK) => Ok(None),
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
