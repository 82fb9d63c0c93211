//! Runs a probe in a child process, so that its crash, hang or lost privileges stay there.

use std::io::{ErrorKind, Read};
use std::marker::PhantomData;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{Pid, setpgid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::check::{Step, Trial};
use crate::sys::process::Fork;

const PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Probe<T> {
    started: Trial<(Pid, UnixStream)>,
    deadline: Instant,
    result: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> Probe<T> {
    pub fn start(probe: impl FnOnce() -> T) -> Self {
        let started = UnixStream::pair().and_then(|(ours, theirs)| {
            let child = Fork::PLAIN.run(|| {
                // In a group of its own, so that a program that it runs can be ended with it.
                let grouped = setpgid(Pid::from_raw(0), Pid::from_raw(0));
                (grouped.is_err() || serde_json::to_writer(&theirs, &probe()).is_err()).into()
            })?;
            Ok((child, ours))
        });
        Self {
            started: started.step("start the probe"),
            deadline: Instant::now() + PATIENCE,
            result: PhantomData,
        }
    }

    pub fn finish(self) -> Trial<T> {
        let (child, mut answer) = self.started?;
        let left = self.deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
        let mut json = Vec::new();
        let read = answer.set_read_timeout(Some(left)).and_then(|()| answer.read_to_end(&mut json));
        if read.is_err() {
            killpg(child, Signal::SIGKILL).or_else(|_| kill(child, Signal::SIGKILL)).step("end the probe")?;
        }
        match (read, waitpid(child, None)) {
            (Err(error), _) if error.kind() == ErrorKind::WouldBlock => {
                Err(format!("no answer in {} seconds", PATIENCE.as_secs()))
            }
            (_, Ok(WaitStatus::Signaled(_, signal, _))) => Err(format!("the probe was ended by {signal}")),
            _ => serde_json::from_slice(&json).step("read the probe's answer"),
        }
    }
}
