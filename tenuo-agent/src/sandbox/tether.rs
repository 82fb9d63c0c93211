//! A child process that outlives its parent only for as long as it takes to finish in good order.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, dup2_stdin, dup2_stdout, setsid};
use serde::de::DeserializeOwned;

use super::error::{Result, Step};
use super::link::Link;
use crate::sys::process::{Fork, restore_default};

/// Dropping it closes the child's link, as the parent's death also does, and waits for the child.
pub struct Tether {
    name: &'static str,
    pid: Pid,
    link: Link,
}

impl Tether {
    /// The child sends `Ok` on the link when it is up, and returns when the link closes.
    pub(super) fn start(
        name: &'static str,
        keep: &[BorrowedFd],
        child: impl FnOnce(&Link) -> Result<()>,
    ) -> Result<Self> {
        restore_default(Signal::SIGCHLD).step("take over signals")?;
        let (link, theirs) = Link::pair()?;
        let end = theirs.descriptor();
        let pid = Fork::keeping(&[keep, &[end.as_fd()]].concat()).run(|| {
            match detach().and_then(|()| child(&theirs)) {
                Ok(()) => 0,
                failure => 1 + u8::from(theirs.send(&failure).is_err()),
            }
        });
        Ok(Self { name, pid: pid.step(format_args!("start the {name}"))?, link })
    }

    /// Wakes a child that waits to read from its link.
    pub(super) fn proceed(&self) -> Result<()> {
        self.link.send(&()).step(format_args!("reach the {}", self.name))
    }

    pub(super) fn started<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.link.started(self.name)
    }
}

impl Drop for Tether {
    fn drop(&mut self) {
        self.link.close();
        while waitpid(self.pid, None) == Err(nix::Error::EINTR) {}
    }
}

/// Leaves the caller's process group, so that a signal to that does not cut the finishing short.
fn detach() -> Result<()> {
    SigSet::all().thread_block().step("block signals")?;
    setsid().step("start a session")?;
    release_streams()
}

/// Lets the other ends of pipes see it when the command closes its own.
pub(super) fn release_streams() -> Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null").step("open /dev/null")?;
    dup2_stdin(&null).and_then(|()| dup2_stdout(&null)).step("let go of stdin and stdout")
}
