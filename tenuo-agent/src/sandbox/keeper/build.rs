//! Makes a sandbox's parts. Each is undone when it is dropped, so a failed start leaves nothing.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use super::callers::Callers;
use super::{Plan, init, network};
use crate::audit::{self, Log};
use crate::fence::{self, Fences, Topology};
use crate::paths;
use crate::sandbox::error::{Result, SandboxError, Step};
use crate::sandbox::registry::{self, Claim, Running};
use crate::sandbox::{PROXY, environment, inside, proxy};
use crate::sandbox_id::SandboxId;
use crate::sys::cgroup::{self, OwnedCgroup};
use crate::sys::netns::NetNs;
use crate::text::error_chain;

const CGROUP_PREFIX: &str = "tenuo-sandbox";

pub(super) struct Built {
    pub plan: Plan,
    pub running: Running,
    pub links: proxy::Links,
    pub callers: Callers,
    pub parts: Parts,
}

/// The fields are dropped in this order: the fence stays up until every process has ended.
pub(super) struct Parts {
    pub proxy: Child,
    _init: Child,
    pub fence: Fenced,
    _supervisor: NetNs,
    _cgroup: OwnedCgroup,
    _claim: Claim,
}

pub(super) fn build(plan: Plan) -> Result<Built> {
    let Plan { spec, layout, state_dir, .. } = &plan;
    let in_use = || SandboxError::Config(format!("a sandbox with the id {} is running already", spec.id));
    let mut claim = Claim::take(state_dir, &spec.id).step("register the sandbox")?.ok_or_else(in_use)?;
    let fences = Fences::open(&paths::pin_dir()).step("open the fence")?;
    clear_remains(&mut claim, &spec.id, &fences)?;
    let cgroup = OwnedCgroup::create(CGROUP_PREFIX).step("make a cgroup")?;
    claim.note_cgroup(cgroup.path()).step("register the sandbox")?;

    // Init builds the root, and the proxy its CA, while the network and the fence are set up here.
    let (init, mut from_init) =
        init::start(layout, plan.user, File::open(cgroup.path()).step("open the cgroup")?.as_fd())?;
    let (pid, init) = (init.as_raw().cast_unsigned(), Child(init));
    let workload = match NetNs::of_process(pid) {
        Ok(workload) => workload,
        Err(error) => from_init.started::<()>("init").and(Err(error).step("open the network namespace"))?,
    };
    let supervisor = NetNs::create().step("make the supervisor's network namespace")?;
    let listener = network::listen(&supervisor).step("listen for the workload")?;
    let roots = [host_roots()?, spec.extra_roots.clone()].join(&b'\n');
    let (proxy, mut links) = proxy::start(spec, &plan.policy.rules, &roots, listener)?;
    let proxy = Child(proxy);
    network::connect(&supervisor, &workload).step("set up the sandbox's network")?;
    let callers = Callers::new(&workload, cgroup.path(), pid).step("open a sock_diag socket")?;
    let request = fence::Plan::for_process(spec.id.clone(), pid, Topology::Veth { proxy: PROXY });
    let fence = match request.and_then(|it| fences.apply(it, Some(&supervisor))) {
        Ok(fence) => Fenced { fences, fence: Some(fence), log: Log::open(state_dir) },
        Err(error) => from_init.started::<()>("init").and(Err(error).step("fence the sandbox"))?,
    };
    from_init.started::<()>("init")?;
    let ca: String = links.control.started("proxy")?;
    for (path, pem) in
        [(inside::CA, ca.as_bytes()), (inside::CA_BUNDLE, &[&roots, ca.as_bytes()].join(&b'\n'))]
    {
        write_public(format!("/proc/{pid}/root{path}").as_ref(), pem).step("give the sandbox its CA")?;
    }

    let running = Running {
        id: spec.id.clone(),
        pid,
        keeper_pid: std::process::id(),
        policy_file: plan.policy_file.path.clone(),
        policy_in_force: claim.policy_copy(),
        cgroup: cgroup.path().into(),
        user: plan.user,
        grants: layout.grants.clone(),
        workdir: spec.workdir.clone(),
        environment: environment::build(spec, plan.user),
    };
    fs::write(&running.policy_in_force, &plan.policy.text)
        .and_then(|()| claim.publish(&running))
        .step("register the sandbox")?;
    let parts = Parts { proxy, _init: init, fence, _supervisor: supervisor, _cgroup: cgroup, _claim: claim };
    Ok(Built { plan, running, links, callers, parts })
}

/// Removes what other keepers left when they were killed.
pub(super) fn sweep(state_dir: &Path, fences: &Fences) -> Result<()> {
    let clear = |id| match Claim::take(state_dir, &id).step("take over an entry")? {
        Some(mut claim) => clear_remains(&mut claim, &id, fences),
        None => Ok(()),
    };
    // One that cannot be removed must not shield the others.
    registry::abandoned(state_dir).map(clear).collect::<Vec<_>>().into_iter().collect()
}

fn clear_remains(claim: &mut Claim, id: &SandboxId, fences: &Fences) -> Result<()> {
    let is_ours = |cgroup: &Path| {
        cgroup.file_name().is_some_and(|name| name.to_string_lossy().starts_with(CGROUP_PREFIX))
    };
    let remains = claim.remains().step("read an earlier sandbox's entry")?;
    if let Some(cgroup) = remains.filter(|cgroup| is_ours(cgroup)) {
        cgroup::destroy(&cgroup).step("remove an earlier sandbox's cgroup")?;
        let fenced = fences.find(id).step("look for an earlier sandbox's fence")?;
        if !fenced.is_empty() && fenced.iter().all(|record| cgroup.ends_with(&record.cgroup)) {
            fences.remove(id).step("remove an earlier sandbox's fence")?;
        }
    }
    claim.forget_remains().step("clear an earlier sandbox's entry")
}

fn host_roots() -> Result<Vec<u8>> {
    let bundle = openssl_probe::probe().cert_file;
    bundle.map_or(Ok(Vec::new()), |file| {
        fs::read(&file).step(format_args!("read the host's roots in {file:?}"))
    })
}

fn write_public(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let mut file = File::create_new(path)?;
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
    std::io::Write::write_all(&mut file, bytes)
}

/// Killed when dropped. It is not reaped before then, so its id stays its own.
pub(super) struct Child(Pid);

impl Child {
    pub fn kill(&self) {
        // It cannot fail for an unreaped child of root's.
        let _ = kill(self.0, Signal::SIGKILL);
    }
}

impl Drop for Child {
    /// Init ends only when every process of its namespace has been reaped, which a stopped `exec` can delay.
    /// All of them have been killed long before the wait here gives up.
    fn drop(&mut self) {
        self.kill();
        for _ in 0..5000 {
            if waitpid(self.0, Some(WaitPidFlag::WNOHANG)) != Ok(nix::sys::wait::WaitStatus::StillAlive) {
                return;
            }
            std::thread::sleep(std::time::Duration::from_micros(500));
        }
    }
}

pub(super) struct Fenced {
    pub fences: Fences,
    fence: Option<fence::Fence>,
    pub log: Log,
}

impl Drop for Fenced {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.fence.take().map(|fence| self.fences.release(fence)) {
            tracing::warn!("cannot remove the sandbox's fence: {}", error_chain(&error));
        }
        if let Err(error) = audit::collect(&self.fences, &self.log) {
            tracing::warn!("cannot record the sandbox's last attempts: {}", error_chain(&error));
        }
    }
}
