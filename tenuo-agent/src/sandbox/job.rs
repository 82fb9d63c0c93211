//! Makes a child look, to the shell above, like this process: in its signals, stops and terminal.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpgrp, getpid, setpgid, tcgetpgrp, tcsetpgrp};

use crate::sys::process::{restore_default, suffer};

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(u8),
    Signal(Signal),
}

impl Exit {
    /// Ends this process by the same signal, or gives the code to exit with.
    pub fn imitate(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => {
                // A core of ours would hold credentials. If either step fails, the shell's own code is next best.
                let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0).map(|()| suffer(signal));
                128 + signal as u8
            }
        }
    }
}

/// A child that is about to be started.
pub(super) struct Job {
    callers_mask: SigSet,
    /// Whether the child gets a process group and the terminal. A shell inside needs to see its group's id.
    /// In a pipeline or a script the group has other members, so there the child stays in it.
    interactive: bool,
}

impl Job {
    pub fn prepare() -> io::Result<Self> {
        restore_default(Signal::SIGCHLD)?;
        let leads_terminal = getpgrp() == getpid() && tcgetpgrp(io::stdin()) == Ok(getpgrp());
        let interactive = leads_terminal && io::stdout().is_terminal();
        Ok(Self { callers_mask: relayed().thread_swap_mask(SigmaskHow::SIG_BLOCK)?, interactive })
    }

    pub fn shares_group(&self) -> bool {
        !self.interactive
    }

    /// For the child, while its signals are still blocked.
    pub fn take_terminal(&self) -> nix::Result<()> {
        if self.interactive {
            setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
            tcsetpgrp(io::stdin(), getpid())?;
        }
        Ok(())
    }

    /// For the child.
    pub fn restore_signals(&self) -> nix::Result<()> {
        self.callers_mask.thread_set_mask()
    }

    pub fn adopt(self, child: Pid) -> io::Result<Child> {
        let terminal = self.interactive.then(|| io::stdin().as_fd().try_clone_to_owned()).transpose()?;
        let signals = SignalFd::with_flags(&relayed(), SfdFlags::SFD_CLOEXEC)?;
        Ok(Child { pid: child, signals, terminal, in_front: true })
    }
}

pub(super) struct Child {
    pid: Pid,
    signals: SignalFd,
    terminal: Option<OwnedFd>,
    /// Whether the child has the terminal from us.
    in_front: bool,
}

impl Child {
    pub fn wait(&mut self) -> io::Result<Exit> {
        loop {
            let received = match self.signals.read_signal() {
                Ok(Some(received)) => received,
                Ok(None) | Err(Errno::EINTR) => continue,
                Err(errno) => return Err(errno.into()),
            };
            match Signal::try_from(received.ssi_signo.cast_signed())? {
                Signal::SIGCHLD => match self.changed()? {
                    Some(exit) => return Ok(exit),
                    None => continue,
                },
                Signal::SIGCONT => self.resume(),
                // The terminal signals a whole group, so the child has had this one. A hangup is the exception.
                signal
                    if received.ssi_code == libc::SI_KERNEL
                        && self.terminal.is_none()
                        && signal != Signal::SIGHUP => {}
                signal => kill(self.pid, signal)?,
            }
        }
    }

    fn changed(&mut self) -> io::Result<Option<Exit>> {
        let exit = match waitpid(self.pid, Some(WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED))? {
            WaitStatus::Exited(_, code) => Exit::Code(code as u8),
            WaitStatus::Signaled(_, signal, _) => Exit::Signal(signal),
            WaitStatus::Stopped(_, signal) => {
                self.take_terminal_back();
                suffer(signal)?;
                // Where no shell could continue us, the kernel ignored the stop, as it would have the child's.
                self.resume();
                return Ok(None);
            }
            _ => return Ok(None),
        };
        self.take_terminal_back();
        Ok(Some(exit))
    }

    /// These calls fail only once the child or the terminal has gone.
    fn resume(&mut self) {
        let Some(terminal) = &self.terminal else {
            let _ = kill(self.pid, Signal::SIGCONT);
            return;
        };
        if tcgetpgrp(terminal) == Ok(getpgrp()) {
            self.in_front = tcsetpgrp(terminal, self.pid).is_ok();
        }
        let _ = killpg(self.pid, Signal::SIGCONT);
    }

    fn take_terminal_back(&mut self) {
        if let Some(terminal) = self.terminal.as_ref().filter(|_| self.in_front) {
            self.in_front = tcsetpgrp(terminal, getpgrp()).is_err();
        }
    }
}

fn relayed() -> SigSet {
    use Signal::{SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGPIPE, SIGSEGV, SIGSTOP, SIGSYS};
    let our_own = [SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGPIPE, SIGSEGV, SIGSTOP, SIGSYS];
    Signal::iterator().filter(|signal| !our_own.contains(signal)).collect()
}
