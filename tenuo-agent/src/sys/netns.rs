//! Handles on network namespaces, and running code inside one.

use std::fs::File;
use std::io;
use std::mem::DropGuard;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::Arc;

use nix::sched::{CloneFlags, setns, unshare};

use super::netlink::Netlink;

/// The index of `lo` in every namespace.
pub const LOOPBACK: u32 = 1;

/// An open network namespace. It keeps the namespace alive.
#[derive(Clone, Debug)]
pub struct NetNs {
    file: Arc<File>,
    inode: u64,
}

impl NetNs {
    /// The calling thread's namespace.
    pub fn current() -> io::Result<Self> {
        Self::open("/proc/thread-self/ns/net")
    }

    pub fn of_process(pid: u32) -> io::Result<Self> {
        Self::open(format!("/proc/{pid}/ns/net"))
    }

    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::from_file(File::open(path)?)
    }

    pub fn from_file(file: File) -> io::Result<Self> {
        Ok(Self { inode: file.metadata()?.ino(), file: file.into() })
    }

    /// Makes a namespace that holds only a loopback link, which is down.
    pub fn create() -> io::Result<Self> {
        on_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            Self::current()
        })
    }

    /// Tells live namespaces apart. A later namespace may get the same number; see [`Self::cookie`].
    pub fn inode(&self) -> u64 {
        self.inode
    }

    /// The number that eBPF programs see for this namespace. None repeats before the next boot.
    pub fn cookie(&self) -> io::Result<u64> {
        let socket = self.visit(UnixDatagram::unbound)??;
        super::socket::netns_cookie(socket.as_fd())
    }

    /// The inode of the user namespace whose capabilities count in this one.
    pub fn owner(&self) -> io::Result<u64> {
        super::socket::owning_user_namespace(self.as_fd())?.metadata().map(|it| it.ino())
    }

    /// Moves the calling thread into the namespace for good.
    pub fn enter(&self) -> io::Result<()> {
        Ok(setns(&self.file, CloneFlags::CLONE_NEWNET)?)
    }

    /// Runs `work` on a thread inside the namespace. Sockets that it returns stay in the namespace.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        on_thread(|| self.enter().map(|()| work()))
    }

    /// Runs `work` inside the namespace on the calling thread, which costs far less than [`Self::run`].
    pub fn visit<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        self.visit_from(&Self::current()?, work)
    }

    /// As [`Self::visit`], for a caller that holds the namespace that its thread is in.
    pub fn visit_from<T>(&self, home: &Self, work: impl FnOnce() -> T) -> io::Result<T> {
        if home == self {
            return Ok(work());
        }
        self.enter()?;
        let _return = DropGuard::new(home, |home| {
            if home.enter().is_err() {
                // Going on would open this thread's sockets inside a sandbox.
                std::process::abort();
            }
        });
        Ok(work())
    }

    pub fn bring_up_loopback(&self) -> io::Result<()> {
        Netlink::open(self)?.bring_up(LOOPBACK)
    }
}

impl PartialEq for NetNs {
    fn eq(&self, other: &Self) -> bool {
        self.inode == other.inode
    }
}

impl AsFd for NetNs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn on_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
