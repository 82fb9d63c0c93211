//! What the API server says about OpenShell's pods and Services.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Pod, Service};
use kube::ResourceExt;

use super::config::Namespace;
use crate::sandbox_id::SandboxId;

#[cfg(test)]
mod tests;

pub const ROLE: &str = "openshell.ai/boundary-role";
pub const MANAGED: &str = "openshell.ai/managed-by=openshell";
const PAIR: &str = "openshell.ai/boundary-pair";
/// How many addresses a fence's rule has room for.
const MAX_PEERS: usize = 4;

pub enum Event {
    Listing,
    Listed,
    /// The object with this uid is now this, or of no interest.
    Set(String, Option<Object>),
}

/// The objects of one sandbox share a namespace and an id.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pair {
    pub namespace: String,
    pub id: SandboxId,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pair: Pair,
    kind: Kind,
}

#[derive(Clone, Debug, PartialEq)]
enum Kind {
    Workload(Workload),
    Supervisor {
        addresses: Vec<IpAddr>,
        is_ending: bool,
    },
    /// It has `addresses` only if it leads to the supervisor.
    Service {
        addresses: Vec<IpAddr>,
        port: u16,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub name: Option<String>,
    pub workspace: Option<String>,
    /// The node that says it runs the pod.
    pub runs_on: Option<String>,
    /// Why a fence would not suit it.
    pub objection: Option<&'static str>,
}

/// What is known of a sandbox's control channel.
#[derive(Debug, Default, PartialEq)]
pub struct Channel {
    /// `None` if the sandbox has no Service.
    pub port: Option<u16>,
    pub has_supervisor: bool,
    pub peers: Vec<IpAddr>,
}

pub struct Cluster {
    namespaces: Vec<Namespace>,
    /// Each watch's objects, by uid.
    sources: Vec<HashMap<String, Object>>,
    /// The watches whose list is not yet whole.
    listing: HashSet<usize>,
}

/// Which sandboxes an event bears on.
pub enum Changed {
    Nothing,
    Pairs(Vec<Pair>),
    Everything,
}

impl Cluster {
    pub fn new(namespaces: Vec<Namespace>, sources: usize) -> Self {
        Self { namespaces, sources: vec![HashMap::new(); sources], listing: (0..sources).collect() }
    }

    /// Until this holds, a missing object may only be one that was not listed yet.
    pub fn is_listed(&self) -> bool {
        self.listing.is_empty()
    }

    pub fn apply(&mut self, source: usize, event: Event) -> Changed {
        let objects = &mut self.sources[source];
        let changed = match event {
            Event::Listing => {
                objects.clear();
                self.listing.insert(source);
                Changed::Nothing
            }
            Event::Listed => {
                self.listing.remove(&source);
                Changed::Everything
            }
            Event::Set(uid, new) => {
                let new =
                    new.filter(|it| self.namespaces.iter().any(|name| name.matches(&it.pair.namespace)));
                let old = match &new {
                    Some(new) => objects.insert(uid, new.clone()),
                    None => objects.remove(&uid),
                };
                Changed::Pairs([old, new].into_iter().flatten().map(|object| object.pair).collect())
            }
        };
        if self.is_listed() { changed } else { Changed::Nothing }
    }

    /// Every workload pod, with its uid.
    pub fn workloads(&self) -> impl Iterator<Item = (&String, &Pair, &Workload)> {
        self.sources.iter().flatten().filter_map(|(uid, object)| match &object.kind {
            Kind::Workload(workload) => Some((uid, &object.pair, workload)),
            _ => None,
        })
    }

    pub fn workload(&self, uid: &str) -> Option<(&Pair, &Workload)> {
        self.sources.iter().find_map(|objects| match objects.get(uid)? {
            Object { pair, kind: Kind::Workload(workload) } => Some((pair, workload)),
            _ => None,
        })
    }

    /// Both the Service's and the pod's addresses are peers: which of them a packet carries depends on
    /// who dials, and on where the network translates addresses.
    pub fn channel(&self, pair: &Pair) -> Channel {
        let (mut ports, mut peers, mut has_supervisor) = (Vec::new(), Vec::new(), false);
        for object in self.sources.iter().flat_map(HashMap::values).filter(|object| object.pair == *pair) {
            match &object.kind {
                Kind::Workload(_) => {}
                Kind::Service { addresses, port } => {
                    ports.push((addresses.is_empty(), *port));
                    peers.extend(addresses.iter().map(|&ip| (0, ip)));
                }
                Kind::Supervisor { addresses, is_ending } => {
                    has_supervisor |= !addresses.is_empty();
                    peers.extend(addresses.iter().map(|&ip| (1 + u8::from(*is_ending), ip)));
                }
            }
        }
        peers.sort_unstable();
        Channel {
            port: ports.into_iter().min().map(|(_, port)| port),
            has_supervisor,
            peers: peers.into_iter().map(|(_, ip)| ip).take(MAX_PEERS).collect(),
        }
    }
}

impl Object {
    pub fn of_pod(pod: &Pod) -> Option<Self> {
        let (spec, status) = (pod.spec.as_ref()?, pod.status.as_ref()?);
        // The address of a pod that has ended may be another's already.
        if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
            return None;
        }
        let value = |key: &str| pod.labels().get(key).or_else(|| pod.annotations().get(key));
        let id = [PAIR, "openshell.ai/sandbox-id", "openshell.io/sandbox-id"].into_iter().find_map(value)?;
        let role = pod.labels().get(ROLE).map(String::as_str);
        let probes = spec
            .containers
            .iter()
            .flat_map(|it| [&it.liveness_probe, &it.readiness_probe, &it.startup_probe]);
        let objection = if role != Some("workload") {
            Some(
                "the pod is not labelled as a workload with a supervisor pod of its own, as in OpenShell 0.1",
            )
        } else if spec.host_network == Some(true) {
            Some("the pod uses the node's network")
        } else if probes.flatten().any(|probe| probe.exec.is_none()) {
            Some("the kubelet probes the pod over the network, and a fence would fail those probes")
        } else {
            None
        };
        let kind = match role {
            Some("supervisor") => Kind::Supervisor {
                addresses: addresses(status.pod_ips.iter().flatten().map(|it| &it.ip)),
                is_ending: pod.metadata.deletion_timestamp.is_some(),
            },
            _ => Kind::Workload(Workload {
                name: value("openshell.ai/sandbox-name").cloned(),
                workspace: value("openshell.ai/sandbox-workspace").cloned(),
                runs_on: spec.node_name.clone().filter(|_| status.phase.as_deref() == Some("Running")),
                objection,
            }),
        };
        // A label that is no id must not hide a sandbox.
        let id = id.parse().ok().or_else(|| pod.uid()?.parse().ok())?;
        Some(Self { pair: Pair { namespace: pod.namespace()?, id }, kind })
    }

    pub fn of_service(service: &Service) -> Option<Self> {
        let spec = service.spec.as_ref()?;
        let selector = spec.selector.as_ref()?;
        let addresses = match selector.get(ROLE)?.as_str() {
            "supervisor" => addresses(spec.cluster_ips.iter().flatten()),
            "workload" => Vec::new(),
            _ => return None,
        };
        let [port] = spec.ports.as_deref()? else { return None };
        Some(Self {
            pair: Pair { namespace: service.namespace()?, id: selector.get(PAIR)?.parse().ok()? },
            kind: Kind::Service { addresses, port: port.port.try_into().ok()? },
        })
    }
}

/// A headless Service has "None" for an address.
fn addresses<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<IpAddr> {
    texts.filter_map(|text| text.parse().ok()).collect()
}
