//! Is this host ready? Each feature is tried, and no kernel version is looked at.

mod check;
mod child;
mod container;
mod engines;
mod fence;
mod host;
pub mod landlock;
pub mod seccomp;

use std::fmt;

use serde::Serialize;

pub use check::{Check, Status};
use child::Probe;
use seccomp::ListenerMode;

use crate::text::Printable;

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Whether every check was tried and none failed.
    pub ready: bool,
    pub landlock_abi: Option<u32>,
    pub seccomp_listener_mode: ListenerMode,
    pub checks: Vec<Check>,
}

/// Tries everything at once, in child processes. The caller must have one thread.
pub fn run() -> Report {
    let engines =
        [engines::DOCKER, engines::PODMAN].map(|engine| (engine.name, Probe::start(|| engine.probe())));
    let fence = Probe::start(fence::probe);
    let container = Probe::start(container::probe);
    let host = Probe::start(host::probe);
    let seccomp = Probe::start(seccomp::probe);
    let landlock = Probe::start(landlock::probe);

    let (landlock_abi, mut checks) = match landlock.finish() {
        Ok(found) => (found.abi, vec![found.check]),
        Err(problem) => (None, untried(&[landlock::NAME], &problem)),
    };
    let seccomp = seccomp.finish().unwrap_or_else(|problem| seccomp::Seccomp {
        listener_mode: ListenerMode::Unavailable,
        checks: untried(&seccomp::NAMES, &problem),
    });
    checks.extend(seccomp.checks);
    checks.extend(container.finish().unwrap_or_else(|problem| untried(&container::NAMES, &problem)));
    let first_engine = checks.len();
    for (name, engine) in engines {
        checks.extend(engine.finish().map_or_else(|problem| untried(&[name], &problem), Vec::from_iter));
    }
    engines::weigh(&mut checks[first_engine..]);
    checks.extend(host.finish().unwrap_or_else(|problem| untried(&host::NAMES, &problem)));
    checks.extend(fence.finish().unwrap_or_else(|problem| untried(&fence::NAMES, &problem)));

    let ready = checks.iter().all(|check| check.status <= Status::Warn);
    Report { ready, landlock_abi, seccomp_listener_mode: seccomp.listener_mode, checks }
}

/// The host's Landlock ABI and seccomp listener mode alone. The caller must have one thread.
pub fn sandboxing() -> (Option<u32>, ListenerMode) {
    let (landlock, seccomp) = (Probe::start(landlock::probe), Probe::start(seccomp::probe));
    let mode = seccomp.finish().map_or(ListenerMode::Unavailable, |found| found.listener_mode);
    (landlock.finish().ok().and_then(|found| found.abi), mode)
}

fn untried(names: &[&str], problem: &str) -> Vec<Check> {
    let remedy = "run preflight directly on the host, outside any container or seccomp profile";
    names.iter().map(|name| Check::not(Status::Unknown, name, problem, remedy)).collect()
}

impl Report {
    /// A file for Node Feature Discovery's `local` source.
    pub fn node_labels(&self) -> String {
        const PREFIX: &str = "feature.node.kubernetes.io/tenuo-agent";
        format!(
            "{PREFIX}.ready={}\n{PREFIX}.landlock-abi={}\n{PREFIX}.seccomp-listener-mode={}\n",
            self.ready,
            self.landlock_abi.unwrap_or(0),
            self.seccomp_listener_mode,
        )
    }

    pub fn worst(&self) -> Status {
        self.checks.iter().map(|check| check.status).max().unwrap_or(Status::Unknown)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
        for Check { name, status, detail, remedy } in &self.checks {
            writeln!(f, "{status:7}  {name:width$}  {}", Printable(detail))?;
            if let Some(remedy) = remedy {
                writeln!(f, "{:7}  {:width$}  remedy: {}", "", "", Printable(remedy))?;
            }
        }
        f.write_str(match self.worst() {
            Status::Pass => "\nThis host is ready.",
            Status::Warn => "\nThis host is ready, with warnings.",
            Status::Unknown => "\nNothing failed, but not everything could be tried.",
            Status::Fail => "\nThis host is not ready.",
        })
    }
}
