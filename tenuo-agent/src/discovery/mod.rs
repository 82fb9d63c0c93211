//! Turns what container runtimes report into "this sandbox is there" and "it went". See `docs/discovery.md`.

mod engines;
mod kubernetes;

use std::path::PathBuf;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::UnboundedSender;

use crate::fence::{Origin, Topology};
use crate::sandbox_id::SandboxId;
use crate::sys::netns::NetNs;

/// Where sandboxes are looked for.
#[derive(Clone, Debug, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Discovery")]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// OpenShell's workload pods on this node. It is on in a pod, or with a kubeconfig.
    pub kubernetes: kubernetes::Config,
    /// Docker's sockets. The default is /run/docker.sock, and an empty list turns Docker off.
    pub docker: Vec<engines::Socket>,
    /// Podman's sockets. The default is /run/podman/podman.sock, and an empty list turns Podman off.
    pub podman: Vec<engines::Socket>,
}

/// Only sockets that root owns are believed without being named.
impl Default for Config {
    fn default() -> Self {
        Self {
            docker: vec![engines::Socket::docker()],
            podman: vec![engines::Socket::podman()],
            kubernetes: Default::default(),
        }
    }
}

/// Starts a task for each configured runtime on the current tokio runtime. They never end by themselves.
pub fn start(config: &Config, fenced: &[crate::fence::Record], changes: &UnboundedSender<Change>) {
    kubernetes::start(&config.kubernetes, fenced, changes);
    engines::start(&config.docker, &config.podman, changes);
}

pub enum Change {
    /// A sandbox runs. It is sent again, under the same key, whenever its layout changes.
    Present(Box<Sighting>),
    /// The sandbox with this key has ended.
    Gone(Key),
    /// A runtime's state has changed. `Watching` follows the sightings of what already runs there.
    Runtime(Runtime),
}

/// Names one run of one sandbox. A restarted sandbox keeps its id, and gets a new key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub String);

pub struct Sighting {
    pub key: Key,
    pub id: SandboxId,
    pub origin: Origin,
    /// What the `openshell` CLI calls the sandbox, and its workspace.
    pub name: Option<String>,
    pub workspace: Option<String>,
    /// When the event came that made this sighting possible.
    pub seen_at: Instant,
    pub layout: Layout,
}

pub enum Layout {
    Known(Target),
    /// It cannot be fenced yet, for this reason. Another sighting follows when it can.
    Waiting(String),
    /// It is left alone, and reported as unfenced for this reason.
    Unrecognised(String),
}

/// What to fence.
pub struct Target {
    pub topology: Topology,
    pub netns: NetNs,
    /// The namespace of the links' host ends, where that is not the agent's own.
    pub host_side: Option<NetNs>,
    /// The container's first process.
    pub pid: u32,
    /// The cgroup of the container or pod, as a path below the root of the v2 tree.
    pub cgroup: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Runtime {
    pub origin: Origin,
    /// Its socket or API server.
    pub address: String,
    pub state: RuntimeState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RuntimeState {
    Watching,
    /// It is not installed or not running.
    Absent,
    /// It cannot be reached, or dropped its event stream, for this reason.
    Lost(String),
}
