//! Can a broker answer a workload's system calls, as OpenShell's does?

use std::fmt;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use seccompiler::SeccompAction;
use serde::{Deserialize, Serialize};

use super::check::{Check, Status, Step, Trial, on_own_thread, require};
use crate::confine::syscalls::{Rules, compile};
use crate::sys::seccomp_notify::{Listener, NOTIFY};

pub(super) const NAMES: [&str; 3] = ["seccomp_notification", "seccomp_addfd_send", "seccomp_listener_mode"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seccomp {
    pub listener_mode: ListenerMode,
    pub checks: Vec<Check>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ListenerMode {
    /// `SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV` works.
    Killable,
    LegacyReadOnly,
    /// No listener can be installed.
    Unavailable,
}

impl fmt::Display for ListenerMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Tries user notification on threads of its own. It needs no privilege, and leaves the caller as it was.
pub fn probe() -> Seccomp {
    let [notification, addfd, mode] = NAMES;
    let enable = "boot Linux 5.14 or later with CONFIG_SECCOMP_FILTER=y, and run this outside any sandbox \
                  that refuses seccomp(2) or holds a listener of its own";
    let listener = brokered(calls(&[]), |_| Ok(()), || Ok(()));
    let listener_mode = listener.clone().unwrap_or(ListenerMode::Unavailable);
    let mode = match listener {
        Ok(ListenerMode::Killable) => Check::pass(mode, "killable: WAIT_KILLABLE_RECV works"),
        Ok(_) => Check::not(
            Status::Warn,
            mode,
            "legacy_read_only: WAIT_KILLABLE_RECV is refused, so under early OpenShell 0.1 releases \
             getpeername, accept with an address and some sendmmsg calls fail with EOPNOTSUPP",
            "boot Linux 5.19 or later, or use a current OpenShell, which does not need the flag",
        ),
        Err(problem) => Check::fail(mode, format!("unavailable: {problem}"), enable),
    };
    let checks =
        vec![Check::of(notification, round_trip(), enable), Check::of(addfd, inject(), enable), mode];
    Seccomp { listener_mode, checks }
}

fn round_trip() -> Trial<&'static str> {
    const ANSWER: i32 = 0x7e0_7e0;
    brokered(
        calls(&[libc::SYS_getppid]),
        |listener| listener.answer(next_call(listener)?.id, Ok(ANSWER.into())).step("answer a call"),
        || require(nix::unistd::getppid().as_raw() == ANSWER, "the broker's answer did not arrive"),
    )?;
    Ok("a call was answered by a listener nested under another filter")
}

fn inject() -> Trial<&'static str> {
    let (ours, theirs) = UnixStream::pair().step("make a socket pair")?;
    brokered(
        calls(&[libc::SYS_socket]),
        |listener| listener.answer_with(next_call(listener)?.id, theirs.as_fd()).step("use ADDFD_FLAG_SEND"),
        || {
            let fd = socket(AddressFamily::Unix, SockType::Stream, SockFlag::empty(), None);
            UnixStream::from(fd.step("receive the descriptor")?).write_all(b"!").step("use the descriptor")
        },
    )?;
    drop(theirs);
    (&ours).read_exact(&mut [0]).step("read what was sent through the descriptor")?;
    Ok("a descriptor was handed over with SECCOMP_ADDFD_FLAG_SEND")
}

pub(super) fn calls(numbers: &[libc::c_long]) -> Rules {
    numbers.iter().map(|&number| (number, Vec::new())).collect()
}

/// Runs `workload` with its `notified` calls going to `broker`.
pub(super) fn brokered(
    notified: Rules,
    broker: impl FnOnce(&Listener) -> Trial + Send,
    workload: impl FnOnce() -> Trial + Send,
) -> Trial<ListenerMode> {
    let (hand_over, handed) = mpsc::channel();
    std::thread::scope(|scope| {
        // When the broker ends, its listener closes and every call that still waits fails.
        let broker = move || handed.recv().map_or(Ok(()), |listener| broker(&listener));
        let broker = std::thread::Builder::new().spawn_scoped(scope, broker).step("start a thread")?;
        let workload = on_own_thread(move || {
            let (listener, mode) = listen(notified)?;
            hand_over.send(listener).step("reach the broker")?;
            workload().map(|()| mode)
        });
        match (broker.join().unwrap_or_else(|_| Err("the broker crashed".into())), workload) {
            (Ok(()), workload) => workload,
            (Err(broker), Ok(_)) => Err(broker),
            (Err(broker), Err(workload)) => Err(format!("{broker}; {workload}")),
        }
    })
}

/// Installs a listener under an outer filter, which stands for the container runtime's.
fn listen(notified: Rules) -> Trial<(Listener, ListenerMode)> {
    let outer = compile(calls(&[libc::SYS_acct]), SeccompAction::Errno(libc::EPERM as u32));
    seccompiler::apply_filter(&outer.step("build a filter")?).step("install a filter")?;
    let filter = compile(notified, NOTIFY).step("build a filter")?;
    match Listener::install(filter.clone(), true) {
        Ok(listener) => Ok((listener, ListenerMode::Killable)),
        Err(_) => {
            Ok((Listener::install(filter, false).step("install a listener")?, ListenerMode::LegacyReadOnly))
        }
    }
}

pub(super) fn next_call(listener: &Listener) -> Trial<libc::seccomp_notif> {
    let mut waiting = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
    while poll(&mut waiting, 5000u16) == Err(Errno::EINTR) {}
    require(waiting[0].revents() == Some(PollFlags::POLLIN), "no call reached the broker")?;
    listener.receive().step("receive a call")
}
