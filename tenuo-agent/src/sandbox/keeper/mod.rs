//! The keeper: the root process that builds a sandbox, and takes it down however its caller ends.

mod build;
mod callers;
mod init;
mod network;
mod reload;
mod tend;

use std::fs;
use std::os::fd::AsFd;
use std::path::PathBuf;

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, dup2_stdin, dup2_stdout, setsid};

use self::reload::{Loaded, PolicyFile};
use super::error::{Result, SandboxError, Step};
use super::layout::Layout;
use super::link::Link;
use super::registry::Running;
use super::{Spec, account};
use crate::confine::{Confinement, User};
use crate::paths;
use crate::sys::process::{Fork, restore_default};

/// A sandbox that this process has started. Dropping it ends the sandbox, and waits until nothing is left.
pub struct Sandbox {
    running: Running,
    _keeper: Keeper,
}

struct Keeper {
    pid: Pid,
    /// The keeper acts when this closes, which it also does if we are killed.
    lifeline: Link,
}

/// Everything that can be decided before anything is made.
struct Plan {
    spec: Spec,
    policy_file: PolicyFile,
    policy: Loaded,
    user: User,
    layout: Layout,
    agent: PathBuf,
    state_dir: PathBuf,
}

impl Sandbox {
    /// The caller must be root, and have one thread.
    pub fn start(spec: Spec) -> Result<Self> {
        let plan = Plan::new(spec)?;
        restore_default(Signal::SIGCHLD).step("take over signals")?;
        let (lifeline, theirs) = Link::pair()?;
        let (end, guarded) = (theirs.descriptor(), plan.policy_file.guarded.clone());
        let kept: Vec<_> = guarded.iter().map(AsFd::as_fd).chain([end.as_fd()]).collect();
        let pid = Fork::keeping(&kept).run(|| keep(plan, &theirs)).step("start the keeper")?;
        drop(kept);
        drop((end, theirs));
        let mut keeper = Keeper { pid, lifeline };
        Ok(Self { running: keeper.lifeline.started("keeper")?, _keeper: keeper })
    }

    pub fn running(&self) -> &Running {
        &self.running
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.lifeline.close();
        while waitpid(self.pid, None) == Err(nix::Error::EINTR) {}
    }
}

impl Plan {
    fn new(mut spec: Spec) -> Result<Self> {
        let mut policy_file = PolicyFile::new(&spec.policy_file, spec.provided());
        let policy = policy_file.load()?;
        let user = account::choose(&policy.rules.policy().process.as_deref().cloned().unwrap_or_default())?;
        spec.workdir = spec.workdir.canonicalize().step(format_args!("find {:?}", spec.workdir))?;
        let agent = std::env::current_exe().step("find this program")?;
        let mut layout = Layout::plan(policy.rules.policy(), &spec.workdir, &agent)?;
        if !nix::unistd::geteuid().is_root() {
            return Err(SandboxError::Host("a sandbox needs root to set up; run this with sudo".into()));
        }
        let state_dir = paths::state_dir();
        fs::create_dir_all(&state_dir).step(format_args!("make {state_dir:?}"))?;
        policy_file.guard(&mut layout, user)?;
        let credential_files = spec.credentials.iter().flat_map(|credential| &credential.file);
        credential_files.chain(&spec.secret_files).chain([&state_dir]).for_each(|path| layout.hide(path));
        layout.hide_host_sockets()?;
        Ok(Self { spec, policy_file, policy, user, layout, agent, state_dir })
    }
}

fn keep(plan: Plan, lifeline: &Link) -> u8 {
    let built = detach().and_then(|()| build::build(plan));
    let told = lifeline.send(&built.as_ref().map(|built| &built.running));
    match built {
        Ok(built) if told.is_ok() => tend::tend(built, lifeline),
        _ => {}
    }
    0
}

/// Leaves the caller's process group, so that a signal to that does not stop the cleaning up.
fn detach() -> Result<()> {
    SigSet::all().thread_block().step("block signals")?;
    setsid().step("start a session")?;
    let null = fs::File::options().read(true).write(true).open("/dev/null").step("open /dev/null")?;
    dup2_stdin(&null).and_then(|()| dup2_stdout(&null)).step("let go of stdin and stdout")
}

/// Confines a child of the keeper, and has the kernel kill it if the keeper dies.
pub(super) fn confine_child(confinement: &Confinement) -> Result<()> {
    confinement.apply().step("confine a process of the sandbox")?;
    prctl::set_pdeathsig(Signal::SIGKILL).step("tie a process to its keeper")
}
