//! Putting a fence up, and bringing one that is up to what its record says.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use tenuo_ebpf::Counters;

use super::error::{Context, Error, Result};
use super::handle::Fence;
use super::links::{self, Link, Reach};
use super::record::{self, Allowed, FencedLink, Mode, Origin, Record, Topology, Unfenced};
use super::tc::{self, HostEnd, TcKind};
use super::{Fences, hooks, lock, pins, unfenced};
use crate::sandbox_id::SandboxId;
use crate::sys::cgroup;
use crate::sys::locate;
use crate::sys::netns::NetNs;

/// The most links of one sandbox that get the link program. More are reported as unfenced.
const MAX_LINKS: usize = 8;

/// A sandbox to fence, with everything looked up.
pub struct Plan {
    pub id: SandboxId,
    pub topology: Topology,
    pub mode: Mode,
    pub origin: Origin,
    pub netns: NetNs,
    /// A process in the namespace, or its supervisor.
    pub pid: u32,
    /// The cgroup that holds the workload, as a path below the root of the v2 tree.
    pub cgroup: PathBuf,
}

impl Plan {
    pub fn for_process(id: SandboxId, pid: u32, topology: Topology) -> Result<Self> {
        let netns = match NetNs::of_process(pid) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Err(Error::NoProcess(pid)),
            result => result.context(|| format!("open the network namespace of process {pid}"))?,
        };
        cgroup::mount_point().context(|| "find the workload's cgroup")?;
        let cgroup = locate::cgroup_of(pid).ok_or(Error::NoProcess(pid))?;
        Ok(Self { id, topology, mode: Mode::Enforce, origin: Origin::Command, netns, pid, cgroup })
    }
}

impl Fences {
    /// Fences a sandbox, or changes its fence without a gap. The fence stays up until it is removed or the
    /// sandbox ends. `host_side` is the namespace of the links' host ends, which is searched for otherwise.
    pub fn apply(&self, plan: Plan, host_side: Option<&NetNs>) -> Result<Fence> {
        if [NetNs::current(), NetNs::of_process(1)].into_iter().flatten().any(|host| host == plan.netns) {
            return Err(Error::HostNamespace(plan.pid));
        }
        let cookie = plan.netns.cookie().context(|| "enter the sandbox's network namespace")?;
        let _lock = lock(&self.dir)?;
        let old = self.claim(&plan, cookie)?;
        let links = links::all(&plan.netns).context(|| "list the sandbox's links")?;
        let allowed = match &old {
            Some(old) if old.topology == plan.topology => old.allowed.clone(),
            _ => allowed(&plan, &links)?,
        };
        self.programs()?;
        let mut cgroup = plan.cgroup;
        if cgroup.is_empty() {
            cgroup = hooks::own_cgroup(cookie);
            hooks::move_out_of_root(&plan.netns, &cgroup)?;
        }
        let record = Record {
            format: record::FORMAT,
            id: plan.id,
            topology: plan.topology,
            mode: plan.mode,
            origin: plan.origin,
            netns: cookie,
            netns_inode: plan.netns.inode(),
            pid: plan.pid,
            pid_namespace: pid_namespace()?,
            cgroup_ids: hooks::cgroup_ids(&cgroup)?,
            cgroup,
            allowed,
            links: old.as_ref().map_or(Vec::new(), |old| old.links.clone()),
            fenced_at: old
                .as_ref()
                .filter(|old| old.mode == Mode::Enforce && plan.mode == Mode::Enforce)
                .map_or_else(chrono::Utc::now, |old| old.fenced_at),
            unfenced: old.as_ref().map_or(Unfenced::default(), Record::unfenced_so_far),
            removed: false,
        };
        let mut fence = Fence::new(record, plan.netns, host_side.into_iter().cloned().collect())?;
        self.raise(&mut fence, &links)?;
        match old {
            Some(old) if old.cgroup_ids != fence.record.cgroup_ids => {
                self.drop_unneeded_hooks(&Record { removed: true, ..old })?;
            }
            Some(_) => {}
            None => {
                fence.record.unfenced = unfenced::measure(&fence, &links);
                self.maps.records.write(&fence.record)?;
            }
        }
        self.drop_unneeded_hooks(&fence.record)?;
        Ok(fence)
    }

    /// Attaches whatever a fence lacks, covers new links, and moves it to this build's programs.
    pub fn repair(&self, fence: &mut Fence) -> Result<()> {
        let _lock = lock(&self.dir)?;
        let current = self.maps.records.current(&fence.record)?.filter(|record| !record.removed);
        fence.record = current.ok_or_else(|| Error::NotFenced(fence.record.id.clone()))?;
        let links = links::all(&fence.netns).context(|| "list the sandbox's links")?;
        self.raise(fence, &links)
    }

    /// Adds a gap that was repaired to the time that a sandbox ran unfenced.
    pub fn note_gap(&self, fence: &mut Fence, gap: std::time::Duration) -> Result<()> {
        let _lock = lock(&self.dir)?;
        let Some(mut record) = self.maps.records.current(&fence.record)? else { return Ok(()) };
        record.unfenced.milliseconds += gap.as_millis() as u64;
        fence.record.unfenced = record.unfenced;
        self.maps.records.write(&record)
    }

    /// Finds the namespace's earlier record, and refuses a claim that conflicts with another.
    fn claim(&self, plan: &Plan, cookie: u64) -> Result<Option<Record>> {
        let mut own = None;
        for record in self.records(|key| key.is(&plan.id) || key.netns() == cookie)? {
            match (record.netns == cookie, record.id == plan.id) {
                (true, true) => own = Some(record),
                (true, false) => return Err(Error::NamespaceTaken(record.id)),
                _ if self.has_ended(&record)? => self.take_down(record, None)?,
                // A runtime's sandbox is fenced whatever it claims to be, and the agent raises a finding.
                _ if plan.origin == Origin::Command => return Err(Error::IdTaken(record.id)),
                _ => {}
            }
        }
        Ok(own)
    }

    /// The record goes in first, so that whatever is attached can be found again after a crash.
    fn raise(&self, fence: &mut Fence, links: &[Link]) -> Result<()> {
        self.programs()?.restore_pins()?;
        let program = self.link_program()?;
        let found = fence.find_host_ends(links, MAX_LINKS)?;
        // A link stays fenced for as long as its host end exists, wherever the sandbox moves its own end.
        let is_ours = |end: HostEnd| match end.key(&program).and_then(|key| self.maps.links.get(&key)) {
            Ok(rule) => rule.is_some_and(|rule| rule.sandbox == fence.record.netns),
            Err(_) => !end.is_gone(),
        };
        let stays = |old: &FencedLink| {
            found.iter().any(|it| it.host_end() == old.host_end()) || fence.host_end(old).is_none_or(is_ours)
        };
        let (mut fenced, gone): (Vec<_>, Vec<_>) = fence.record.links.iter().cloned().partition(stays);
        for mut link in found {
            if fenced.len() < MAX_LINKS && fenced.iter().all(|old| old.host_end() != link.host_end()) {
                // Taking the index of the flow's link gives a newcomer nothing.
                if fence.record.links.iter().any(|old| old.index == link.index) {
                    link.index = 0;
                }
                fenced.push(link);
            }
        }
        fence.record.links = fenced;
        let (record, rule) = (&fence.record, fence.record.rule());
        self.maps.records.write(record)?;
        if self.maps.counters.get(&record.netns)?.is_none() {
            self.maps.counters.set(&record.netns, &Counters::default())?;
        }
        self.maps.rules.set(&record.netns, &rule)?;

        // One step's failure must not keep the others from fencing what they can.
        let mut result = self.attach_hooks(record);
        let mut keys = Vec::new();
        for link in &record.links {
            let Some(end) = fence.host_end(link) else { continue };
            let mut attach = || {
                keys.push(end.key(&program)?);
                self.maps.links.set(&keys[keys.len() - 1], &rule.on_link(link.index))?;
                self.attach_link(record, link, end)
            };
            result = result.and(attach());
        }
        gone.iter().try_for_each(|link| pins::remove(&self.link_pin(record, link)))?;
        if !gone.is_empty() && keys.len() == record.links.len() {
            self.forget_links(record.netns, &keys)?;
        }
        result
    }

    fn attach_link(&self, record: &Record, link: &FencedLink, end: HostEnd) -> Result<()> {
        let (programs, pin) = (self.programs()?, self.link_pin(record, link));
        let (kind, chain) = end.chain().context(|| format!("list the programs of {}", link.host_name))?;
        if chain.first().is_some_and(|&id| programs.is_current_link(id))
            && (kind == TcKind::Clsact || pin.exists())
        {
            return Ok(());
        }
        let is_taken = kind == TcKind::Tcx && programs.id(tc::PROGRAM).is_some_and(|id| chain.contains(&id));
        let program =
            if is_taken { programs.spare_link(self.object, &self.maps)? } else { programs.pin(tc::PROGRAM) };
        end.attach(kind, &program, &pin)
    }

    pub(super) fn link_pin(&self, record: &Record, link: &FencedLink) -> PathBuf {
        self.link_pins(record).join(format!("{}-{}", link.host_netns, link.host_index))
    }

    /// Named by the namespace's cookie, which no later sandbox gets, whatever its id or link names.
    pub(super) fn link_pins(&self, record: &Record) -> PathBuf {
        self.dir.join("links").join(record.netns.to_string())
    }
}

fn allowed(plan: &Plan, links: &[Link]) -> Result<Allowed> {
    let peers = plan.topology.peers();
    if matches!(plan.topology, Topology::Pod { .. }) && !(1..=4).contains(&peers.len()) {
        return Err(Error::PeerCount(peers.len()));
    }
    let Some(&peer) = peers.first() else { return Ok(Allowed::default()) };
    let path = links::path_to(&plan.netns, &peers).context(|| "read the sandbox's routes")?;
    let veths: Vec<_> = links.iter().filter(|link| matches!(link.reach, Reach::Veth { .. })).collect();
    match (&plan.topology, &veths[..]) {
        _ if veths.iter().any(|link| link.index == path.link) && !path.sources.is_empty() => Ok(path),
        // OpenShell 0.0.x is fenced before it gives the link its address, which is the one after the proxy's.
        (Topology::Veth { proxy }, [only]) if plan.origin != Origin::Command || path.link == 0 => {
            let source = Ipv4Addr::from_bits(proxy.ip().to_bits().wrapping_add(1));
            Ok(Allowed { link: only.index, sources: vec![source.into()], gateways: Vec::new() })
        }
        _ => Err(Error::NoPath(peer)),
    }
}

pub(super) fn pid_namespace() -> Result<u64> {
    Ok(fs::metadata("/proc/self/ns/pid").context(|| "read /proc/self/ns/pid")?.ino())
}
