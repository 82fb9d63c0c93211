//! OpenShell's workload pods on this node. See `docs/kubernetes.md`.
//!
//! The API server says which pods are workloads and where their supervisors are. The cgroup tree says
//! which of them run here, and says it before the kubelet reports anything.

mod api;
mod cgroups;
mod cluster;
mod config;
mod pods;

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tokio::sync::mpsc::UnboundedSender;

pub use config::Config;

use super::{Change, Runtime, RuntimeState};
use crate::fence::{Origin, Record};
use crate::text::error_chain;
use cgroups::PodCgroups;
use cluster::Cluster;
use pods::Pods;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

/// Starts watching, if this is a pod or a kubeconfig is given.
pub fn start(config: &Config, fenced: &[Record], changes: &UnboundedSender<Change>) {
    if let Some(address) = config.address() {
        let pods = Pods::new(config.node(), changes.clone(), fenced);
        tokio::spawn(
            Watch { config: config.clone(), changes: changes.clone(), pods, address, state: None }.run(),
        );
    }
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot read the pod's service account; mount its token, or set `kubeconfig`")]
    ServiceAccount(#[from] kube::config::InClusterError),
    #[error(transparent)]
    Kubeconfig(#[from] kube::config::KubeconfigError),
    #[error(transparent)]
    Client(#[from] kube::Error),
    #[error("{0}; let the agent list and watch pods and services there")]
    Forbidden(String),
    #[error("{0}")]
    Watch(String),
    #[error("cannot watch the cgroup tree")]
    Cgroups(#[from] std::io::Error),
}

struct Watch {
    config: Config,
    changes: UnboundedSender<Change>,
    pods: Pods,
    address: String,
    state: Option<RuntimeState>,
}

impl Watch {
    /// Starts afresh after any failure, so that nothing that happened meanwhile is missed.
    async fn run(mut self) {
        let mut pause = FIRST_PAUSE;
        loop {
            let Err(error) = self.follow().await;
            let was_watching = self.state == Some(RuntimeState::Watching);
            pause = if was_watching { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
            self.report(RuntimeState::Lost(error_chain(&error).0));
            // All nodes lose the server at once, and should not all come back at once.
            tokio::time::sleep(pause.mul_f32(rand::random_range(0.5..1.0))).await;
        }
    }

    async fn follow(&mut self) -> Result<!, Error> {
        let connection = api::connection(&self.config).await?;
        let mut cgroups = PodCgroups::watch()?;
        let mut events = api::watch(connection, &self.config)?;
        let mut cluster = Cluster::new(self.config.namespaces.clone(), events.len());
        loop {
            let retry = self.pods.next_retry();
            tokio::select! {
                Some(event) = events.next() => {
                    let seen_at = Instant::now();
                    let (source, event) = event?;
                    let changed = cluster.apply(source, event);
                    self.pods.api_changed(&changed, &cluster, &cgroups, seen_at);
                    if cluster.is_listed() {
                        self.report(RuntimeState::Watching);
                    }
                }
                uid = cgroups.changed() => self.pods.cgroup_changed(&uid?, &cluster, &cgroups),
                () = tokio::time::sleep_until(retry.unwrap_or_else(Instant::now).into()), if retry.is_some() => {
                    self.pods.retry(&cluster, &cgroups);
                }
            }
        }
    }

    fn report(&mut self, state: RuntimeState) {
        if self.state.replace(state.clone()).as_ref() != Some(&state) {
            let runtime = Runtime { origin: Origin::Kubernetes, address: self.address.clone(), state };
            // The agent stops listening only when it is about to exit.
            let _ = self.changes.send(Change::Runtime(runtime));
        }
    }
}
