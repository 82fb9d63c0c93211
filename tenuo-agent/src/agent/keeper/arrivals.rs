//! Sandboxes that come and go: those that runtimes report, and fences that are found in the kernel.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::{Keeper, Serial};
use crate::agent::sandbox::{Guarded, Sandbox, State};
use crate::agent::{findings, links};
use crate::discovery::{Change, Layout, Runtime, RuntimeState, Sighting, Target};
use crate::fence::{self, Fence, Origin, Plan, Record};
use crate::openshell::cli::full_name;
use crate::sys::locate;
use crate::text::{Printable, error_chain};

const DORMANT_RETRY: Duration = Duration::from_secs(5);

impl Keeper {
    pub(super) fn discovered(&mut self, change: Change) {
        match change {
            Change::Present(sighting) => self.present(*sighting),
            Change::Gone(key) => {
                let Some(serial) = self.find(|sandbox| sandbox.key.as_ref() == Some(&key)) else { return };
                self.update(serial, |sandbox| (sandbox.key, sandbox.is_reported_gone) = (None, true));
                self.release_if_ended(serial);
            }
            Change::Runtime(runtime) => self.runtime_changed(runtime),
        }
    }

    /// Takes in each fence that another process made, or that an earlier run left.
    pub(super) fn adopt(&mut self) -> Result<(), fence::Error> {
        let known: HashSet<_> = self.sandboxes.values().filter_map(Sandbox::netns).collect();
        let (resting, mut failure) = (std::mem::take(&mut self.dormant), None);
        for record in self.services.fences.list_where(|netns| !known.contains(&netns))? {
            let netns = record.netns;
            let retry = resting.get(&netns).copied().filter(|&retry| retry > Instant::now());
            // One fence's failure must keep the agent neither from the others nor from starting.
            if retry.is_some() || self.wake(record).map_err(|error| failure = Some(error)) != Ok(true) {
                self.dormant.insert(netns, retry.unwrap_or(Instant::now() + DORMANT_RETRY));
            }
        }
        if failure.is_some() || self.dormant.is_empty() {
            self.troubles.adopting.report(&failure.map_or(Ok(()), Err));
        }
        Ok(())
    }

    /// Whether the fence could be opened, or turned out to have ended.
    fn wake(&mut self, record: Record) -> Result<bool, fence::Error> {
        let fences = &self.services.fences;
        // Holding the namespace of a sandbox with no processes would keep it from ending.
        let Some(mut fence) = fences.reopen(record.clone()).ok().flatten().filter(|fence| !is_empty(fence))
        else {
            return fences.release_if_ended(&record);
        };
        let found = fences.read(&fence).map(|reading| reading.faults).unwrap_or_default();
        // This also moves the fence to our build of the programs. The first glance reports a failure.
        let is_repaired = fences.repair(&mut fence).is_ok();
        if !found.is_empty() {
            // Nothing says when it happened.
            fences.note_gap(&mut fence, record.age())?;
            self.raise(Some(&record.id), findings::of_faults(&found, is_repaired, None));
        }
        let is_it = |it: &Sandbox| {
            it.id == record.id && matches!(&it.state, State::Removed(old) if old.netns == fence.netns)
        };
        let serial = self.find(is_it).unwrap_or_else(|| self.admit(Sandbox::new(record.id, record.origin)));
        self.guard(serial, fence, None);
        Ok(true)
    }

    fn present(&mut self, sighting: Sighting) {
        let Sighting { key, id, origin, name, workspace, seen_at, layout } = sighting;
        let name = name.map(|name| full_name(workspace.as_deref(), &name));
        let netns = if let Layout::Known(target) = &layout { target.netns.cookie().ok() } else { None };
        let adopted =
            self.find(|it| it.key.is_none() && it.id == id && netns.is_some() && it.netns() == netns);
        let reported = self.find(|it| it.key.as_ref() == Some(&key));
        if let Some(twin) = reported.filter(|_| adopted.is_some()) {
            self.sandboxes.remove(&twin);
        }
        let serial = adopted.or(reported).unwrap_or_else(|| self.admit(Sandbox::new(id.clone(), origin)));
        let is_rival = |it: &Sandbox| it.id == id && it.key.as_ref().is_some_and(|other| *other != key);
        if let Some(rival) = self.find(is_rival).filter(|_| reported.is_none()) {
            self.raise(Some(&id), findings::duplicate_id());
            self.update(rival, Sandbox::doubt);
        }
        let Some(sandbox) = self.sandboxes.get_mut(&serial) else { return };
        (sandbox.origin, sandbox.is_reported_gone) = (origin, false);
        if sandbox.key.replace(key).is_none() || sandbox.name != name {
            sandbox.name = name;
            sandbox.policy_task = Some(self.services.policies.follow(serial, sandbox));
        }
        match layout {
            Layout::Known(target) => self.fence(serial, Box::new(target), Some(seen_at)),
            // A fence that is up stays up, whatever the runtime has stopped knowing.
            _ if sandbox.guarded().is_some() => {}
            Layout::Waiting(why) => self.set_state(serial, State::Waiting(why)),
            Layout::Unrecognised(why) => self.set_state(serial, State::Unfenced(why, None)),
        }
    }

    pub(super) fn fence(&mut self, serial: Serial, target: Box<Target>, seen_at: Option<Instant>) {
        let Some(sandbox) = self.sandboxes.get(&serial) else { return };
        let apply = || {
            let plan = Plan {
                id: sandbox.id.clone(),
                topology: target.topology.clone(),
                mode: self.mode,
                origin: sandbox.origin,
                netns: target.netns.clone(),
                pid: target.pid,
                cgroup: target.cgroup.clone(),
            };
            self.services.fences.apply(plan, target.host_side.as_ref()).map_err(|error| error_chain(&error))
        };
        match apply() {
            Ok(fence) => {
                let is_new = sandbox.netns() != Some(fence.record.netns);
                let took = if is_new {
                    seen_at.map(|at| at.elapsed())
                } else {
                    sandbox.guarded().and_then(|it| it.took)
                };
                if is_new {
                    tracing::info!("{}: fenced; {} may leave", sandbox.id, fence.record.topology);
                    findings::ran_unfenced(fence.record.unfenced)
                        .into_iter()
                        .for_each(|it| self.raise(Some(&sandbox.id), it));
                }
                self.guard(serial, fence, took);
            }
            Err(Printable(why)) => self.set_state(serial, State::Unfenced(why, Some(target))),
        }
    }

    fn guard(&mut self, serial: Serial, fence: Fence, took: Option<Duration>) {
        // While fencing failed part way, its record may have been adopted as another sandbox.
        self.sandboxes.retain(|&other, it| other == serial || it.netns() != Some(fence.record.netns));
        let watch = links::watch(&fence.netns, serial, self.services.inbox.clone());
        let watch = watch.inspect_err(|error| tracing::warn!("cannot watch a sandbox's links: {error}")).ok();
        let guarded = Guarded {
            fence,
            faults: Vec::new(),
            last_whole: Instant::now(),
            next_repair: Instant::now(),
            took,
            link_watch: watch,
        };
        self.set_state(serial, State::Fenced(Box::new(guarded)));
    }

    pub(super) fn set_state(&mut self, serial: Serial, state: State) {
        self.update(serial, |sandbox| {
            sandbox.state = state;
            sandbox.doubt();
        });
    }

    /// Forgets a sandbox that no runtime reports, once nothing runs in it.
    pub(super) fn release_if_ended(&mut self, serial: Serial) {
        let has_ended = |it: &Sandbox| match &it.state {
            _ if it.key.is_some() => false,
            State::Fenced(guarded) => is_empty(&guarded.fence),
            State::Removed(fence) => is_empty(fence),
            State::Waiting(_) | State::Unfenced(..) => true,
        };
        if !self.sandboxes.get(&serial).is_some_and(has_ended) {
            return;
        }
        let Some(Sandbox { id, origin, state, is_reported_gone, .. }) = self.sandboxes.remove(&serial) else {
            return;
        };
        tracing::info!("{id}: ended");
        // A fence made by hand lasts as long as its namespace, which `adopt` looks into. So does that of a
        // pod which is not known to be gone, since the kubelet may start its container there again.
        let may_resume = origin == Origin::Command || (origin == Origin::Kubernetes && !is_reported_gone);
        if let (State::Fenced(guarded), false) = (state, may_resume)
            && let Err(error) = self.services.fences.release(guarded.fence)
        {
            tracing::warn!("{id}: cannot take its fence down yet: {}", error_chain(&error));
        }
        if let Some(rival) = self.find(|sandbox| sandbox.id == id) {
            self.update(rival, Sandbox::doubt);
        }
    }

    fn runtime_changed(&mut self, runtime: Runtime) {
        let old = self.runtimes.iter().position(|known| known.address == runtime.address);
        let old = old.map(|index| self.runtimes.remove(index).state);
        let name = format!("{:?} at {}", runtime.origin, Printable(&runtime.address));
        match (&old, &runtime.state) {
            (Some(old), new) if std::mem::discriminant(old) == std::mem::discriminant(new) => {}
            (_, RuntimeState::Watching) => tracing::info!("watching {name}"),
            (None | Some(RuntimeState::Lost(_)), RuntimeState::Absent) => tracing::info!("no {name}"),
            (_, RuntimeState::Absent) => self.raise(None, findings::runtime_lost(&name, "it is gone")),
            (_, RuntimeState::Lost(why)) => self.raise(None, findings::runtime_lost(&name, why)),
        }
        self.runtimes.push(runtime);
        self.runtimes.sort_by(|a, b| a.address.cmp(&b.address));
    }

    fn admit(&mut self, mut sandbox: Sandbox) -> Serial {
        self.next_serial += 1;
        sandbox.policy_task = Some(self.services.policies.follow(self.next_serial, &sandbox));
        self.sandboxes.insert(self.next_serial, sandbox);
        self.next_serial
    }

    fn find(&self, wanted: impl Fn(&Sandbox) -> bool) -> Option<Serial> {
        self.sandboxes.iter().find(|(_, sandbox)| wanted(sandbox)).map(|(&serial, _)| serial)
    }
}

/// A container has its cgroup to itself. A sandbox that was fenced by hand may share one, and a pod
/// keeps its own when the kubelet gives it a new namespace.
fn is_empty(fence: &Fence) -> bool {
    if matches!(fence.record.origin, Origin::Command | Origin::Kubernetes) {
        // Mostly the process on record still runs, which spares reading the cgroup.
        !locate::is_in(fence.record.pid, &fence.netns) && fence.processes().is_ok_and(|all| all.is_empty())
    } else {
        fence.neighbours().is_ok_and(|all| all.is_empty())
    }
}
