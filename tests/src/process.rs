use std::fmt;
use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::eventually;

/// The two ways in which tests run a command.
pub trait Run {
    /// Runs it to its end.
    fn run(&mut self) -> Ran;
    /// Starts it, to be killed when the result is dropped.
    fn start(&mut self) -> Background;
}

impl Run for Command {
    fn run(&mut self) -> Ran {
        let output = self.output().unwrap_or_else(|error| panic!("cannot run {self:?}: {error}"));
        Ran {
            status: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    fn start(&mut self) -> Background {
        let log = NamedTempFile::new().unwrap();
        let file = || fs::OpenOptions::new().append(true).open(log.path()).unwrap();
        self.stdin(Stdio::null()).stdout(file()).stderr(file());
        let child = self.spawn().unwrap_or_else(|error| panic!("cannot start {self:?}: {error}"));
        Background { child, log }
    }
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn expect_status(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{self}");
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.expect_status(0)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self}"))
    }

    #[track_caller]
    pub fn json_lines(&self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {self}"));
        self.stdout.lines().map(parse).collect()
    }
}

impl fmt::Display for Ran {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "status {:?}\n--- stdout\n{}--- stderr\n{}", self.status, self.stdout, self.stderr)
    }
}

/// A running command. Dropping it kills it, and prints its output if the test is failing.
pub struct Background {
    child: Child,
    log: NamedTempFile,
}

impl Background {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its stdout and stderr so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap_or_default()).into()
    }

    /// Waits until it has printed `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> &mut Self {
        eventually(text, || {
            let ended = self.child.try_wait().unwrap();
            let found = self.output().contains(text);
            assert!(found || ended.is_none(), "it ended ({ended:?}) before printing {text:?}");
            found.then_some(())
        });
        self
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().cast_signed()), signal).unwrap();
    }

    /// `kill -9`, unless it has ended.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// The pid of a running child of it.
    pub fn child(&self) -> Option<u32> {
        let mut all = procfs::process::all_processes().unwrap().filter_map(|it| it.ok()?.stat().ok());
        let child = all.find(|stat| stat.ppid.cast_unsigned() == self.pid() && stat.state != 'Z');
        child.map(|stat| stat.pid.cast_unsigned())
    }

    /// Waits for its end, and gives its exit code, or `None` if a signal ended it.
    #[track_caller]
    pub fn wait(&mut self) -> Option<i32> {
        eventually("the process to end", || self.child.try_wait().unwrap()).code()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("--- output of process {}\n{}", self.pid(), self.output());
        }
    }
}

/// Lets a process open only `spare` more descriptors, or with `None` as many as it may.
pub fn spare_descriptors(pid: u32, spare: Option<usize>) {
    let is_free = |number: &u64| fs::symlink_metadata(format!("/proc/{pid}/fd/{number}")).is_err();
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    let limit = spare.and_then(|spare| (0..).filter(is_free).nth(spare)).unwrap_or(most);
    // Root may lack `CAP_SYS_RESOURCE`, but a process's own user needs none. That user may be changing.
    eventually("the limit to be set", || {
        let status = procfs::process::Process::new(pid.cast_signed()).and_then(|it| it.status());
        let Ok(status) = status else { return Some(()) };
        let mut prlimit = Command::new("prlimit");
        prlimit
            .args([format!("--pid={pid}"), format!("--nofile={limit}:")])
            .uid(status.ruid)
            .gid(status.rgid);
        (prlimit.run().status == Some(0)).then_some(())
    });
}
