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
use nix::sys::signal::Signal;
use tenuo::PublicKey;

use self::reload::{Loaded, PolicyFile};
use super::error::{Result, SandboxError, Step};
use super::layout::Layout;
use super::registry::Running;
use super::tether::Tether;
use super::{Spec, account};
use crate::confine::{Confinement, User};
use crate::paths;

/// A sandbox that this process has started. Dropping it ends the sandbox, and waits until nothing is left.
pub struct Sandbox {
    running: Running,
    gateway_key: Option<PublicKey>,
    _keeper: Tether,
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
        let key = plan.spec.signer.key.as_ref().map(|key| key.file.clone());
        let secrets = plan.spec.credential_files().chain(key);
        let keep: Vec<_> = plan.policy_file.guarded.clone().into_iter().chain(secrets).collect();
        let mut keeper = Tether::start("keeper", &Vec::from_iter(keep.iter().map(AsFd::as_fd)), |caller| {
            let built = build::build(plan)?;
            // Only now, so that neither init nor the proxy has a copy of the key.
            let (tokens, gateway_key) = built.plan.spec.signer.load()?.unzip();
            caller.send(&Result::<_>::Ok((&built.running, gateway_key))).step("reach the caller")?;
            tend::tend(built, tokens.as_ref(), caller);
            Ok(())
        })?;
        let (running, gateway_key) = keeper.started()?;
        Ok(Self { running, gateway_key, _keeper: keeper })
    }

    /// What verifies the tokens that its proxy shows a middleware.
    pub(super) fn gateway_key(&self) -> Option<&PublicKey> {
        self.gateway_key.as_ref()
    }

    pub fn running(&self) -> &Running {
        &self.running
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
        if layout.writable_share(&spec.workdir).is_some() && !user.may_write(&spec.workdir) {
            tracing::warn!(
                "the command runs as uid {}, which may not write {:?}; set `process.run_as_user` to its owner",
                user.uid,
                spec.workdir
            );
        }
        let state_dir = paths::state_dir();
        fs::create_dir_all(&state_dir).step(format_args!("make {state_dir:?}"))?;
        layout.refuse_planted_links(&spec.policy_file)?;
        policy_file.guard(&mut layout, user)?;
        layout.hide(&state_dir);
        let credential_files = spec.credentials.iter().flat_map(|credential| &credential.file);
        let secret_files = spec.secret_files.iter().map(PathBuf::as_path);
        credential_files
            .map(|file| &*file.path)
            .chain(secret_files)
            .try_for_each(|path| layout.hide_secret(path, user))?;
        layout.pin_folders(&policy_file.path);
        layout.hide_host_sockets()?;
        Ok(Self { spec, policy_file, policy, user, layout, agent, state_dir })
    }
}

/// Confines a child of the keeper, without the caller's variables, and has the kernel kill it if the keeper dies.
pub(super) fn confine_child(confinement: &Confinement) -> Result<()> {
    crate::sys::environment::erase();
    confinement.apply().step("confine a process of the sandbox")?;
    prctl::set_pdeathsig(Signal::SIGKILL).step("tie a process to its keeper")
}
