//! Starts a command inside a running sandbox.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::statfs::fstatfs;
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, chdir, setsid};
use procfs::ProcessCGroup;
use procfs::process::Process;

use super::error::{Result, SandboxError, Step};
use super::job::{Exit, Job};
use super::link::Link;
use super::registry::Running;
use super::{inside, tether};
use crate::confine::{self, Access, Confinement, Grant, Profile};
use crate::holder;
use crate::sys::locate;
use crate::sys::process::Fork;

/// Runs a command to its end under the sandbox's confinement, as `env` would run it outside.
///
/// The caller must have one thread. It gives its stdin and stdout away, and is left with signals blocked.
pub fn enter(sandbox: &Running, program: &OsString, arguments: &[OsString]) -> Result<Exit> {
    let job = Job::prepare().step("take over signals")?;
    let (child, mut failure) = fork_inside(sandbox, || {
        job.take_terminal().step("give the command the terminal")?;
        let streams = [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()]
            .map(|fd| reopening(fd, sandbox));
        let streams = streams.into_iter().filter_map(Result::transpose).collect::<io::Result<_>>();
        confine(sandbox, streams.step("pass on the standard streams")?, job.shares_group())?;
        prctl::set_pdeathsig(Signal::SIGKILL).step("tie the command to its caller")?;
        job.restore_signals().step("unblock signals")?;
        Err(run(sandbox, program, arguments))
    })?;
    let mut job = job.adopt(child).step("follow the command")?;
    tether::release_streams()?;
    let exit = job.wait().step("wait for the command")?;
    failure.receive().map_or(Ok(exit), Err)
}

/// Starts `holder proxy` in the background, and waits until it listens. It ends with the sandbox.
pub fn start_signing_proxy(sandbox: &Running) -> Result<()> {
    let log = format!("{}/.tenuo/proxy.log", inside::HOME);
    let (child, mut failure) = fork_inside(sandbox, || {
        setsid().step("start a session")?;
        confine(sandbox, Vec::new(), false)?;
        let mut command = Command::new(inside::AGENT);
        command
            .args(["holder", "proxy"])
            .env_clear()
            .envs(&sandbox.environment)
            .env_remove("TENUO_PROXY_LISTEN");
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(&log).step("make the signing proxy's log")?);
        let mut proxy = command.spawn().step("start the signing proxy")?;
        while TcpStream::connect(holder::DEFAULT_LISTEN).is_err() {
            if proxy.try_wait().step("follow the signing proxy")?.is_some() {
                return Err(SandboxError::Host(
                    std::fs::read_to_string(&log).step("start the signing proxy")?,
                ));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    })?;
    waitpid(child, None).step("wait for the signing proxy")?;
    failure.receive().map_or(Ok(()), Err)
}

/// Runs `child`, still as root, in the sandbox's namespaces, cgroup and folder. Its error comes by the link.
fn fork_inside(sandbox: &Running, child: impl FnOnce() -> Result<()>) -> Result<(Pid, Link)> {
    let open = |path: &str| File::open(path).step(format_args!("enter sandbox {}", sandbox.id));
    let init = init_of(sandbox)?;
    let namespace =
        |kind| init.open_relative(format!("ns/{kind}")).step(format_args!("enter sandbox {}", sandbox.id));
    let (pids, own_pids) = (namespace("pid")?, open("/proc/self/ns/pid")?);
    let others = [namespace("net")?, namespace("ipc")?, namespace("mnt")?];
    let cgroup = File::open(&sandbox.cgroup).step("open the sandbox's cgroup")?;
    let (ours, theirs) = Link::pair()?;
    let end = theirs.descriptor();
    let keep: Vec<_> = others.iter().map(File::as_fd).chain([end.as_fd()]).collect();
    let inside = || {
        others
            .iter()
            .try_for_each(|it| setns(it, CloneFlags::empty()))
            .step("enter the sandbox's namespaces")?;
        chdir(&sandbox.workdir).step(format_args!("enter {:?}", sandbox.workdir))?;
        child()
    };
    setns(&pids, CloneFlags::CLONE_NEWPID).step("enter the PID namespace")?;
    let pid = Fork { cgroup: Some(cgroup.as_fd()), ..Fork::keeping(&keep) }
        .run(|| inside().map_or_else(|failure| 1 + u8::from(theirs.send(&failure).is_err()), |()| 0));
    setns(&own_pids, CloneFlags::CLONE_NEWPID).step("leave the PID namespace")?;
    Ok((pid.step("start the command")?, ours))
}

/// A handle that stays with one process. If the sandbox has just ended, its pid may be a stranger's.
fn init_of(sandbox: &Running) -> Result<Process> {
    let is_ours = |cgroup: &ProcessCGroup| {
        cgroup.hierarchy == 0 && Path::new(&cgroup.pathname).file_name() == sandbox.cgroup.file_name()
    };
    let init = Process::new(sandbox.pid.cast_signed()).ok();
    init.filter(|init| init.cgroups().is_ok_and(|all| all.0.iter().any(is_ours)))
        .ok_or_else(|| SandboxError::Host(format!("sandbox {} has ended", sandbox.id)))
}

fn confine(sandbox: &Running, mut grants: Vec<Grant>, shares_group: bool) -> Result<()> {
    grants.extend(sandbox.grants.iter().filter(|grant| is_itself(grant)).cloned());
    let profile = Profile::Workload { exposed_group: shares_group && !confine::scopes_signals() };
    crate::sys::environment::erase();
    Confinement { user: sandbox.user, grants, profile }.apply().step("confine the command")
}

/// Whether the workload has neither deleted the path since the start, nor put a link in its place.
fn is_itself(grant: &Grant) -> bool {
    (grant.path.starts_with("/proc") && grant.path.exists())
        || grant.path.canonicalize().is_ok_and(|path| path == grant.path)
}

/// Lets the command open a standard stream again by name, as in `echo >/dev/stderr`.
fn reopening(stream: BorrowedFd, sandbox: &Running) -> io::Result<Option<Grant>> {
    const PIPEFS_MAGIC: u64 = 0x5049_5045;
    let path = locate::fd_path(&stream);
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
    let hint = match (error.kind(), Path::new(program)) {
        (io::ErrorKind::NotFound, path) if path.components().count() == 1 => {
            format!("the sandbox's PATH is {}", sandbox.environment.get("PATH").map_or("", String::as_str))
        }
        (io::ErrorKind::NotFound, path) if path.exists() => {
            "its interpreter is missing, or its first line ends in a carriage return".into()
        }
        _ => "is it under a path of `filesystem_policy`?".into(),
    };
    let message = format!("cannot run {program:?} in the sandbox: {error}; {hint}");
    match error.kind() {
        io::ErrorKind::NotFound => SandboxError::CommandNotFound(message),
        _ => SandboxError::CommandNotRunnable(message),
    }
}
