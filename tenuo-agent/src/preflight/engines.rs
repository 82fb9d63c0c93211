//! Holds the installed container engines against OpenShell's minimum versions. No engine is contacted.

use std::io::ErrorKind;
use std::process::{Command, Stdio};

use super::check::{Check, Status};

pub(super) struct Engine {
    pub name: &'static str,
    /// The first of these that is installed gives the version.
    programs: &'static [&'static str],
    min_major: u32,
    needs_unified_cgroups: bool,
}

pub(super) const DOCKER: Engine =
    Engine { name: "docker", programs: &["dockerd", "docker"], min_major: 28, needs_unified_cgroups: false };

pub(super) const PODMAN: Engine =
    Engine { name: "podman", programs: &["podman"], min_major: 5, needs_unified_cgroups: true };

impl Engine {
    /// Gives no check if the engine is not installed.
    pub fn probe(&self) -> Option<Check> {
        let Self { name, min_major, .. } = *self;
        let ask = |program| Command::new(program).arg("--version").stdin(Stdio::null()).output();
        let (program, answer) = (self.programs.iter().map(|program| (program, ask(program))))
            .find(|(_, answer)| !answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound))?;
        let answer =
            answer.map(|output| String::from_utf8_lossy(&output.stdout).to_lowercase()).unwrap_or_default();
        // The podman-docker package installs a `docker` that is Podman.
        if name != PODMAN.name && answer.starts_with(PODMAN.name) {
            return None;
        }
        let Some((major, version)) = version(&answer) else {
            let detail = format!("`{program} --version` gave no version");
            return Some(Check::not(Status::Unknown, name, detail, format!("repair or remove {program}")));
        };
        Some(if major < min_major {
            let detail = format!("{program} {version} is older than the {min_major}.0 that OpenShell needs");
            Check::fail(name, detail, format!("upgrade {name} to {min_major}.0 or later"))
        } else if self.needs_unified_cgroups && !super::host::cgroups_are_unified() {
            let detail = format!("{program} {version} would use cgroup v1, and OpenShell needs v2");
            Check::fail(name, detail, "boot with systemd.unified_cgroup_hierarchy=1")
        } else {
            Check::pass(name, format!("{program} {version}; OpenShell needs {min_major}.0"))
        })
    }
}

/// OpenShell needs one engine, so beside a good one a bad one is only a warning.
pub(super) fn weigh(checks: &mut [Check]) {
    if checks.iter().any(|check| check.status == Status::Pass) {
        checks.iter_mut().for_each(|check| check.status = check.status.min(Status::Warn));
    }
}

fn version(answer: &str) -> Option<(u32, &str)> {
    let word = answer.split_once("version")?.1.split_whitespace().next()?;
    let version = word.trim_start_matches('v').trim_end_matches(',');
    Some((version.split('.').next()?.parse().ok()?, version))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_versions_that_distributions_print() {
        assert_eq!(version("docker version 20.10.24+dfsg1, build 297e128\n"), Some((20, "20.10.24+dfsg1")));
        assert_eq!(version("podman version 5.4.2\n"), Some((5, "5.4.2")));
        assert_eq!(version("docker version v28.0.0-rc.1, build x"), Some((28, "28.0.0-rc.1")));
        assert_eq!(version("docker version dev, build x"), None);
    }
}
