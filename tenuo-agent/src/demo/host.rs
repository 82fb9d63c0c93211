//! The demo's "host": a network and a mount namespace, with a folder that exists only there.

use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, setsid};
use serde_json::Value;

use super::Error;
use crate::confine::User;
use crate::sys::netlink::Netlink;
use crate::sys::netns::{LOOPBACK, NetNs};
use crate::sys::process::Fork;

pub const DIR: &str = "/run/tenuo-demo";

pub const VARIABLES: [(&str, &str); 2] =
    [("TENUO_STATE_DIR", "/run/tenuo-demo/state"), ("TENUO_PIN_DIR", "/run/tenuo-demo/bpf/tenuo-agent")];

/// Moves this process, which must have one thread, to a host that has `address` and no link to any other.
pub fn enter(address: Ipv4Addr) -> io::Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)?;
    crate::sys::mount::make_private()?;
    umask(Mode::from_bits_truncate(0o022));
    fs::create_dir_all("/run")?;
    mount(Some("tmpfs"), "/run", Some("tmpfs"), flags, Some("mode=0755"))?;
    fs::create_dir_all(format!("{DIR}/bpf"))?;
    env::set_current_dir(DIR)?;
    crate::sys::mount::bpffs("bpf")?;
    let host = NetNs::current()?;
    host.bring_up_loopback()?;
    Netlink::open(&host)?.add_address(LOOPBACK, address, 32)
}

/// This program with arguments that are split at white space, and none of the user's settings.
pub fn agent(arguments: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("tenuo-agent")
        .args(arguments.split_whitespace())
        .env_clear()
        .envs(VARIABLES)
        .stdin(Stdio::null());
    command
}

/// Runs a command that must succeed, and gives its output.
pub fn run(arguments: &str) -> Result<String, Error> {
    match agent(arguments).output()? {
        Output { status, stdout, .. } if status.success() => Ok(String::from_utf8_lossy(&stdout).into()),
        Output { stderr, .. } => {
            Err(format!("`{arguments}` failed:\n{}", String::from_utf8_lossy(&stderr)).into())
        }
    }
}

/// Runs a command that answers yes or no in JSON, and gives both.
pub fn ask(arguments: &str) -> Result<(bool, Value), Error> {
    let Output { status, stdout, stderr } = agent(arguments).output()?;
    let failed = |_| format!("`{arguments}` gave no answer:\n{}", String::from_utf8_lossy(&stderr));
    Ok((status.success(), serde_json::from_slice(&stdout).map_err(failed)?))
}

/// Waits for something that another process is about to do.
pub fn wait_for(what: &str, mut done: impl FnMut() -> Result<bool, Error>) -> Result<(), Error> {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done()? {
        if Instant::now() > deadline {
            return Err(format!("gave up waiting for {what}").into());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// A process that runs until it is dropped, or until the demo is killed. It writes to `NAME.log`.
pub struct Service {
    pid: Pid,
    log: String,
}

impl Service {
    pub fn start(name: &str, mut command: Command, user: Option<User>) -> Result<Self, Error> {
        let log = format!("{name}.log");
        let file = OwnedFd::from(fs::File::create(&log)?);
        command.stdout(file.try_clone()?).stderr(file);
        let pid = Fork::PLAIN.run(|| {
            let prepare = || {
                setsid()?;
                SigSet::empty().thread_set_mask()?;
                user.map_or(Ok(()), User::assume)?;
                io::Result::Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
            };
            tracing::error!(
                "cannot start {name}: {}",
                prepare().map_or_else(|error| error, |()| command.exec())
            );
            1
        })?;
        Ok(Self { pid, log })
    }

    pub fn log(&self) -> io::Result<String> {
        fs::read_to_string(&self.log)
    }

    pub fn wait_until_listening(&self) -> Result<(), Error> {
        wait_for(&self.log, || match procfs::process::Process::new(self.pid.as_raw())?.stat()?.state {
            'Z' => Err(format!("a part of the demo did not start. {}:\n{}", self.log, self.log()?).into()),
            _ => Ok(self.log()?.contains("listening on")),
        })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // Neither fails for a child that has not been reaped.
        let _ = kill(self.pid, Signal::SIGTERM).and_then(|()| waitpid(self.pid, None));
    }
}
