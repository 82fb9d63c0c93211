//! Finds, in the kernel, the namespace and the cgroup to fence for a container.

use std::io;
use std::path::{Path, PathBuf};

use super::container::Container;
use crate::discovery::{Layout, Target};
use crate::fence::Topology;
use crate::fence::links::{self, Reach};
use crate::sys::cgroup;
use crate::sys::locate;
use crate::sys::netns::NetNs;

/// How OpenShell 0.0.x names the supervisor's end of the workload's veth.
const HOST_END: &str = "veth-h-";

/// Where a container runs.
pub struct Place {
    pub netns: NetNs,
    pid: u32,
    cgroup: PathBuf,
}

impl Place {
    pub fn of(container: &Container) -> io::Result<Self> {
        let pid = container.pid;
        let cgroup = locate::cgroup_of(pid).and_then(|path| cgroup_named(&path, &container.id));
        let cgroup = cgroup.ok_or_else(|| io::Error::other("it is not in the container's cgroup"))?;
        // The process may have left the namespace that the engine made. A rootless engine's path is not ours to see.
        let netns = locate::open_namespace(container.netns_path.clone())
            .map_or_else(|| NetNs::of_process(pid), Ok)?;
        Ok(Self { netns, pid, cgroup })
    }

    pub fn into_workload(self) -> Target {
        Target {
            topology: Topology::Loopback,
            netns: self.netns,
            host_side: None,
            pid: self.pid,
            cgroup: self.cgroup,
        }
    }

    /// The workload that a supervisor has nested here; `None` until its veth leads there.
    pub fn nested(&self) -> io::Result<Option<Layout>> {
        let host_ends = links::all(&self.netns)?.into_iter().filter(|link| link.name.starts_with(HOST_END));
        // The first one was made before the workload ran.
        let Some(Reach::Veth { nsid, .. }) = host_ends.min_by_key(|link| link.index).map(|link| link.reach)
        else {
            return Ok(None);
        };
        let Some(netns) = links::with_nsid(&self.netns, nsid, self.namespaces_inside()?)? else {
            return Ok(Some(Layout::Unrecognised("its supervisor's veth leads out of the container".into())));
        };
        Ok(Some(Layout::Known(Target {
            topology: Topology::Veth { proxy: Topology::DEFAULT_PROXY },
            netns,
            host_side: Some(self.netns.clone()),
            pid: self.pid,
            cgroup: self.cgroup.clone(),
        })))
    }

    /// The namespaces that the container names or runs in. They are only candidates: the kernel says
    /// which of them the veth leads to.
    fn namespaces_inside(&self) -> io::Result<impl Iterator<Item = NetNs> + use<>> {
        let dir = cgroup::mount_point()?.join(&self.cgroup);
        let pids = std::iter::once_with(move || locate::in_cgroup(&dir)).flatten();
        Ok(locate::named_by(self.pid).into_iter().chain(pids.filter_map(|pid| NetNs::of_process(pid).ok())))
    }
}

/// The topmost cgroup on `path` that is named after the container.
///
/// That shows that the pid is the container's, and covers the processes beside one that moved further down.
fn cgroup_named(path: &Path, container: &str) -> Option<PathBuf> {
    let depth = path.iter().position(|name| name.to_string_lossy().contains(container))?;
    Some(path.iter().take(depth + 1).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_cgroup_that_the_engine_made() {
        let named = |path: &str| cgroup_named(Path::new(path), "c0ffee");
        assert_eq!(named("docker/c0ffee"), Some("docker/c0ffee".into()));
        assert_eq!(
            named("system.slice/docker-c0ffee.scope/c0ffee"),
            Some("system.slice/docker-c0ffee.scope".into())
        );
        assert_eq!(
            named("machine.slice/libpod-c0ffee.scope/container"),
            Some("machine.slice/libpod-c0ffee.scope".into())
        );
        assert_eq!(named("system.slice/ssh.service"), None);
        assert_eq!(named(""), None);
    }
}
