//! Forking, and what a child does with the descriptors and signals that it inherits.

#![expect(unsafe_code, reason = "nix has no clone3 or close_range, and no safe fork")]

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::unistd::Pid;

/// How to start a child process.
#[derive(Clone, Copy)]
pub struct Fork<'a> {
    /// The namespaces that the child gets new.
    pub namespaces: CloneFlags,
    /// The cgroup that the child is born in. Moving it there later would wait for an RCU grace period.
    pub cgroup: Option<BorrowedFd<'a>>,
    /// The descriptors that the child keeps besides the standard three, or `None` for all.
    pub keep: Option<&'a [BorrowedFd<'a>]>,
}

impl<'a> Fork<'a> {
    pub const PLAIN: Self = Self { namespaces: CloneFlags::empty(), cgroup: None, keep: None };

    pub fn keeping(keep: &'a [BorrowedFd<'a>]) -> Self {
        Self { keep: Some(keep), ..Self::PLAIN }
    }

    /// Runs `child` in a copy of this process, which exits with the result.
    ///
    /// The caller must have one thread. `child` must use no descriptor of the caller's but those in `keep`.
    /// That includes tokio's: once a process has built a runtime, only a child that keeps all can build one.
    pub fn run(self, child: impl FnOnce() -> u8) -> io::Result<Pid> {
        wait_until_single_threaded()?;
        match self.split()? {
            0 => {
                let run = || self.keep.map_or(Ok(()), close_all_but).map_or(u8::MAX, |()| child());
                let status = catch_unwind(AssertUnwindSafe(run)).unwrap_or(u8::MAX);
                // SAFETY: `_exit` runs no destructor, so the owners of closed descriptors are never dropped.
                unsafe { libc::_exit(status.into()) }
            }
            pid => Ok(Pid::from_raw(pid)),
        }
    }

    fn split(&self) -> io::Result<libc::pid_t> {
        // Container runtimes commonly refuse clone3, so it is used only for what needs it.
        if self.namespaces.is_empty() && self.cgroup.is_none() {
            // SAFETY: the process has one thread, so no lock is held in the copy.
            return Ok(Errno::result(unsafe { libc::fork() })?);
        }
        // SAFETY: the structure is all integers.
        let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
        args.flags = self.namespaces.bits().cast_unsigned().into();
        args.exit_signal = libc::SIGCHLD as u64;
        if let Some(cgroup) = self.cgroup {
            args.flags |= libc::CLONE_INTO_CGROUP;
            args.cgroup = cgroup.as_raw_fd() as u64;
        }
        assert_eq!(args.flags & (libc::CLONE_VM | libc::CLONE_FILES) as u64, 0, "not a namespace flag");
        // SAFETY: without CLONE_VM this is a fork, and the process has one thread. `args` outlives the call.
        let pid = unsafe { libc::syscall(libc::SYS_clone3, &raw mut args, size_of_val(&args)) };
        Ok(Errno::result(pid)? as libc::pid_t)
    }
}

/// A thread that has been joined stays listed for a moment.
fn wait_until_single_threaded() -> io::Result<()> {
    const LINKS_WITH_ONE_THREAD: u64 = 3;
    let deadline = Instant::now() + Duration::from_secs(5);
    while fs::metadata("/proc/self/task")?.nlink() > LINKS_WITH_ONE_THREAD {
        if Instant::now() > deadline {
            return Err(io::Error::other("a process with several threads cannot fork"));
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    Ok(())
}

fn close_all_but(keep: &[BorrowedFd]) -> io::Result<()> {
    let mut sorted: Vec<RawFd> = keep.iter().map(AsRawFd::as_raw_fd).collect();
    sorted.sort_unstable();
    let mut first = 3;
    for &kept in sorted.iter().chain(&[RawFd::MAX]) {
        if first < kept {
            // SAFETY: this runs in a fresh child, which never returns to the descriptors' owners.
            Errno::result(unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) })?;
        }
        first = first.max(kept.saturating_add(1));
    }
    Ok(())
}

/// Lets `signal` have its default effect on this process: a stop, an end or nothing.
pub fn suffer(signal: Signal) -> io::Result<()> {
    let fixed = matches!(signal, Signal::SIGKILL | Signal::SIGSTOP);
    if !fixed {
        restore_default(signal)?;
    }
    let mask = SigSet::thread_get_mask()?;
    signal::raise(signal)?;
    SigSet::from(signal).thread_unblock()?;
    Ok(mask.thread_set_mask()?)
}

/// Undoes a handler, or an "ignore" that was inherited.
pub fn restore_default(signal: Signal) -> io::Result<()> {
    // SAFETY: the default disposition runs none of our code.
    unsafe { signal::signal(signal, SigHandler::SigDfl) }?;
    Ok(())
}

/// Allows this process as many open files as it may ask for.
pub fn raise_descriptor_limit() -> io::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}
