//! The workload pods that run on this node, and what the agent was last told about each.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;

use super::cgroups::PodCgroups;
use super::cluster::{Changed, Channel, Cluster, Pair, Workload};
use crate::discovery::{Change, Key, Layout, Sighting, Target};
use crate::fence::{Origin, Record, Topology, links};
use crate::sys::locate;
use crate::sys::netns::NetNs;

/// A pod's first process joins its cgroup and then its namespace, and only the first step is an event.
/// So the second is looked for again and again, ever more slowly, for this long.
const SETTLING: Duration = Duration::from_secs(5);
const SHORTEST_RETRY: Duration = Duration::from_millis(2);
const SHORTAGE_RETRY: Duration = Duration::from_millis(100);

pub struct Pods {
    node: String,
    changes: UnboundedSender<Change>,
    /// By uid. A pod stays here while it runs, whatever becomes of its labels or its API object.
    runs: HashMap<String, Run>,
    settling: HashMap<String, Settling>,
    /// The control port of each pod that an earlier run of the agent fenced, by its namespace's cookie.
    inherited: HashMap<u64, u16>,
}

/// One pod in one network namespace. The kubelet makes a new namespace if the old one's holder dies.
struct Run {
    key: Key,
    pair: Pair,
    workload: Workload,
    place: Option<Place>,
    /// The control channel's port, once the pod is fenced.
    port: Option<u16>,
    /// With the pid, since the first one seen may be a helper of the runtime that soon ends.
    told: Option<(Plan, Option<u32>)>,
}

struct Place {
    netns: NetNs,
    pid: u32,
}

struct Settling {
    since: Instant,
    next: Instant,
}

#[derive(Clone, PartialEq)]
enum Plan {
    Fence(Topology),
    Wait(&'static str),
    Leave(&'static str),
}

const NO_ROUTE: Plan = Plan::Wait("the pod has no route to its supervisor");

impl Pods {
    pub fn new(node: String, changes: UnboundedSender<Change>, fenced: &[Record]) -> Self {
        let port = |record: &Record| match record.topology {
            Topology::Pod { port, .. } => port,
            _ => Topology::CONTROL_PORT,
        };
        let pods = fenced.iter().filter(|record| record.origin == Origin::Kubernetes);
        let inherited = pods.map(|record| (record.netns, port(record))).collect();
        Self { node, changes, runs: HashMap::new(), settling: HashMap::new(), inherited }
    }

    pub fn api_changed(&mut self, changed: &Changed, cluster: &Cluster, cgroups: &PodCgroups, at: Instant) {
        let pairs = match changed {
            Changed::Nothing => return,
            Changed::Pairs(pairs) => Some(pairs),
            Changed::Everything => None,
        };
        let listed = cluster.workloads().map(|(uid, pair, _)| (uid, pair));
        let all = listed.chain(self.runs.iter().map(|(uid, run)| (uid, &run.pair)));
        let affected = all.filter(|(_, pair)| pairs.is_none_or(|pairs| pairs.contains(pair)));
        for uid in affected.map(|(uid, _)| uid.clone()).collect::<HashSet<_>>() {
            self.update(&uid, cluster, cgroups, at);
        }
    }

    pub fn cgroup_changed(&mut self, uid: &str, cluster: &Cluster, cgroups: &PodCgroups) {
        self.update(uid, cluster, cgroups, Instant::now());
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.settling.values().map(|settling| settling.next).min()
    }

    pub fn retry(&mut self, cluster: &Cluster, cgroups: &PodCgroups) {
        let now = Instant::now();
        let due: Vec<_> = self.settling.extract_if(|_, settling| settling.next <= now).collect();
        for (uid, Settling { since, .. }) in due {
            self.update(&uid, cluster, cgroups, since);
        }
    }

    fn update(&mut self, uid: &str, cluster: &Cluster, cgroups: &PodCgroups, seen_at: Instant) {
        self.settling.remove(uid);
        if !locate::has_descriptors_to_search() {
            let now = Instant::now();
            self.settling.insert(uid.into(), Settling { since: now, next: now + SHORTAGE_RETRY });
            return;
        }
        let age = seen_at.elapsed();
        if cluster.is_listed() && !self.look(uid, cluster, cgroups, seen_at) && age < SETTLING {
            let next = Instant::now() + SHORTEST_RETRY.max(age / 8);
            self.settling.insert(uid.into(), Settling { since: seen_at, next });
        }
    }

    /// Tells the agent what is new about a pod. Gives `false` if more may follow without an event.
    fn look(&mut self, uid: &str, cluster: &Cluster, cgroups: &PodCgroups, seen_at: Instant) -> bool {
        let (listed, mut old) = (cluster.workload(uid), self.runs.remove(uid));
        let Some((pair, workload)) = old.as_ref().map(|run| (&run.pair, &run.workload)).or(listed) else {
            return true;
        };
        let (pair, workload) = (pair.clone(), workload.clone());
        let cgroup = cgroups.of(uid);
        let pids = cgroup.as_ref().map_or(Vec::new(), |(_, dir)| locate::in_cgroup(dir));
        let held = old.as_ref().and_then(|run| run.place.as_ref()).map(|place| &place.netns);
        let place = Place::among(&pids, held);
        let said_to_run = listed.is_some_and(|(_, it)| it.runs_on.as_ref() == Some(&self.node));
        let is_settled = pids.is_empty() || place.is_some() || workload.objection.is_some();

        // Some runtimes keep no process between a pod's containers, so an empty cgroup alone ends nothing.
        let has_ended = match held {
            Some(_) => pids.is_empty() && (cgroup.is_none() || listed.is_none()),
            None => !said_to_run,
        };
        if has_ended || place.as_ref().is_some_and(|place| held != Some(&place.netns)) {
            old.take().into_iter().for_each(|run| self.send(Change::Gone(run.key)));
        }
        let mut run = match old {
            Some(run) => run,
            None if place.is_some() || (said_to_run && (cgroup.is_none() || !pids.is_empty())) => {
                let key =
                    Key(format!("kubernetes/{uid}/{}", place.as_ref().map_or(0, |it| it.netns.inode())));
                let port = place.as_ref().and_then(|it| self.inherited.remove(&it.netns.cookie().ok()?));
                Run { key, pair, workload, place: None, port, told: None }
            }
            None => return is_settled,
        };
        run.place = place.or(run.place);
        let plan = run.plan(cluster.channel(&run.pair));
        let news = Some((plan.clone(), run.place.as_ref().map(|place| place.pid)));
        if run.told != news
            && let Some(sighting) = run.sighting(&plan, cgroup.map(|(path, _)| path), seen_at)
        {
            self.send(Change::Present(Box::new(sighting)));
            run.told = news.clone();
        }
        let is_told = run.told == news;
        self.runs.insert(uid.into(), run);
        is_settled && is_told && plan != NO_ROUTE
    }

    fn send(&self, change: Change) {
        // The agent stops listening only when it is about to exit.
        let _ = self.changes.send(change);
    }
}

impl Run {
    /// A pod that was fenced stays fenced. While it has no supervisor, nothing may leave it.
    fn plan(&mut self, channel: Channel) -> Plan {
        if let Some(objection) = self.workload.objection {
            return Plan::Leave(objection);
        }
        let Some(place) = &self.place else {
            return Plan::Leave(
                "the pod's processes cannot be seen; give the agent the node's PIDs and cgroups",
            );
        };
        let Some(port) = channel.port.or(self.port) else {
            return Plan::Leave("the sandbox has no control Service of its own; does it share a supervisor?");
        };
        if self.port.is_none() && !channel.has_supervisor {
            return Plan::Wait("its supervisor's pod has no address yet");
        }
        if self.port.is_none() && !links::path_to(&place.netns, &channel.peers).is_ok_and(|it| it.link != 0) {
            return NO_ROUTE;
        }
        self.port = Some(port);
        match channel.peers {
            supervisor if supervisor.is_empty() => Plan::Fence(Topology::Loopback),
            supervisor => Plan::Fence(Topology::Pod { supervisor, port }),
        }
    }

    fn sighting(&self, plan: &Plan, cgroup: Option<&Path>, seen_at: Instant) -> Option<Sighting> {
        let layout = match plan {
            Plan::Wait(reason) => Layout::Waiting((*reason).into()),
            Plan::Leave(reason) => Layout::Unrecognised((*reason).into()),
            Plan::Fence(topology) => Layout::Known(Target {
                topology: topology.clone(),
                netns: self.place.as_ref()?.netns.clone(),
                host_side: None,
                pid: self.place.as_ref()?.pid,
                cgroup: cgroup?.into(),
            }),
        };
        Some(Sighting {
            key: self.key.clone(),
            id: self.pair.id.clone(),
            origin: Origin::Kubernetes,
            name: self.workload.name.clone(),
            workspace: self.workload.workspace.clone(),
            seen_at,
            layout,
        })
    }
}

impl Place {
    /// The namespace that is `held` while any process uses it, or else that of the oldest process which
    /// is off the node's network. So a workload cannot shed its fence by making a namespace of its own.
    fn among(pids: &[u32], held: Option<&NetNs>) -> Option<Self> {
        let host = [NetNs::current(), NetNs::of_process(1)].map(|netns| netns.map(|it| it.inode()).ok());
        let places = pids.iter().filter_map(|&pid| {
            let netns = NetNs::of_process(pid).ok().filter(|it| !host.contains(&Some(it.inode())))?;
            let started = locate::started(pid)?;
            Some(((held != Some(&netns), started, pid), Self { netns, pid }))
        });
        places.min_by_key(|(rank, _)| *rank).map(|(_, place)| place)
    }
}
