//! Starts a command inside a running sandbox.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::statfs::fstatfs;
use nix::unistd::{chdir, dup2_stdin, dup2_stdout};

use super::error::{Result, SandboxError, Step};
use super::job::{Exit, Job};
use super::link::Link;
use super::registry::Running;
use crate::confine::{self, Access, Confinement, Grant, Profile};
use crate::sys::process::Fork;

/// Runs a command to its end under the sandbox's confinement, as `env` would run it outside.
///
/// The caller must have one thread. It gives its stdin and stdout away, and is left with signals blocked.
pub fn enter(sandbox: &Running, program: &OsString, arguments: &[OsString]) -> Result<Exit> {
    let open = |path: &str| File::open(path).step(format_args!("enter sandbox {}", sandbox.id));
    let namespace = |kind| open(&format!("/proc/{}/ns/{kind}", sandbox.pid));
    let (pids, own_pids) = (namespace("pid")?, open("/proc/self/ns/pid")?);
    let others = [namespace("net")?, namespace("ipc")?, namespace("mnt")?];
    let cgroup = File::open(&sandbox.cgroup).step("open the sandbox's cgroup")?;
    let (mut ours, theirs) = Link::pair()?;
    let job = Job::prepare().step("take over signals")?;

    let end = theirs.descriptor();
    let keep: Vec<_> = others.iter().map(File::as_fd).chain([end.as_fd()]).collect();
    setns(&pids, CloneFlags::CLONE_NEWPID).step("enter the PID namespace")?;
    let child = Fork { cgroup: Some(cgroup.as_fd()), ..Fork::keeping(&keep) }.run(|| {
        let failure = match confine(sandbox, &others, &job) {
            Ok(()) => run(sandbox, program, arguments),
            Err(failure) => failure,
        };
        theirs.send(&failure).is_err().into()
    });
    setns(&own_pids, CloneFlags::CLONE_NEWPID).step("leave the PID namespace")?;
    drop(keep);
    drop((end, theirs, others, pids));

    let mut job = job.adopt(child.step("start the command")?).step("follow the command")?;
    // The other ends of pipes must see it when the command closes its own.
    let null = File::options().read(true).write(true).open("/dev/null").step("open /dev/null")?;
    dup2_stdin(&null).and_then(|()| dup2_stdout(&null)).step("let go of stdin and stdout")?;
    let exit = job.wait().step("wait for the command")?;
    ours.receive::<SandboxError>().map_or(Ok(exit), Err)
}

fn confine(sandbox: &Running, namespaces: &[File], job: &Job) -> Result<()> {
    for namespace in namespaces {
        setns(namespace, CloneFlags::empty()).step("enter the sandbox's namespaces")?;
    }
    chdir(&sandbox.workdir).step(format_args!("enter {:?}", sandbox.workdir))?;
    job.take_terminal().step("give the command the terminal")?;
    let mut grants: Vec<_> = sandbox.grants.iter().filter(|grant| is_itself(grant)).cloned().collect();
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        grants.extend(reopening(stream, sandbox).step("pass on the standard streams")?);
    }
    let profile = Profile::Workload { exposed_group: job.shares_group() && !confine::scopes_signals() };
    Confinement { user: sandbox.user, grants, profile }.apply().step("confine the command")?;
    prctl::set_pdeathsig(Signal::SIGKILL).step("tie the command to its caller")?;
    job.restore_signals().step("unblock signals")
}

/// Whether the workload has neither deleted the path since the start, nor put a link in its place.
fn is_itself(grant: &Grant) -> bool {
    (grant.path.starts_with("/proc") && grant.path.exists())
        || grant.path.canonicalize().is_ok_and(|path| path == grant.path)
}

/// Lets the command open a standard stream again by name, as in `echo >/dev/stderr`.
fn reopening(stream: BorrowedFd, sandbox: &Running) -> io::Result<Option<Grant>> {
    const PIPEFS_MAGIC: u64 = 0x5049_5045;
    let path = format!("/proc/self/fd/{}", stream.as_raw_fd());
    let file = std::fs::metadata(&path)?;
    if fstatfs(stream)?.filesystem_type().0 as u64 == PIPEFS_MAGIC && file.uid() == 0 {
        std::os::unix::fs::fchown(stream, Some(sandbox.user.uid), None)?;
    }
    let mode = OFlag::from_bits_retain(fcntl(stream, FcntlArg::F_GETFL)?) & OFlag::O_ACCMODE;
    let access = if mode == OFlag::O_RDONLY { Access::Read } else { Access::Overwrite };
    // A file that is deleted may be one that Landlock takes no rule on, such as a memfd.
    let named = stream.is_terminal() || (file.is_file() && file.nlink() > 0);
    Ok(named.then(|| Grant::new(path, access)))
}

fn run(sandbox: &Running, program: &OsString, arguments: &[OsString]) -> SandboxError {
    let error = Command::new(program).args(arguments).env_clear().envs(&sandbox.environment).exec();
    let message =
        format!("cannot run {program:?} in the sandbox: {error}; is it under a path of `filesystem_policy`?");
    match error.kind() {
        io::ErrorKind::NotFound => SandboxError::CommandNotFound(message),
        _ => SandboxError::CommandNotRunnable(message),
    }
}
