//! What the workload's processes hold, and where they run.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::io;
use std::time::{Duration, Instant};

use procfs::process::Status;
use serde::{Deserialize, Serialize};

use super::processes::{self, MAX_DESCRIPTORS, name, namespace, process};
use super::{Path, Row, mounts};
use crate::fence::{Fence, Origin, Topology};
use crate::proof::Verdict;
use crate::sys::{locate, pidfd, socket};
use crate::text::Printable;

/// Capabilities with which a process can enter another namespace, make a link into one, or take over
/// a process or the kernel.
const ESCAPES: [(u32, &str); 7] = [
    (2, "DAC_READ_SEARCH"),
    (12, "NET_ADMIN"),
    (16, "SYS_MODULE"),
    (17, "SYS_RAWIO"),
    (19, "SYS_PTRACE"),
    (21, "SYS_ADMIN"),
    (39, "BPF"),
];
/// On a bridge, a packet socket could address the supervisor's flow to another pod's link.
const NET_RAW: (u32, &str) = (13, "NET_RAW");

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confinement {
    /// As in `/proc/PID/status`: 0 none, 1 strict, 2 filter.
    pub seccomp_mode: u32,
    /// The permitted capabilities, in hex.
    pub capabilities: String,
    pub no_new_privs: bool,
}

impl fmt::Display for Confinement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seccomp_mode, capabilities, no_new_privs } = self;
        write!(
            f,
            "seccomp mode {seccomp_mode}, capabilities {}, no_new_privs {no_new_privs}",
            Printable(capabilities)
        )
    }
}

/// What is the same for all sandboxes.
pub struct HostView {
    read_at: Instant,
    /// Processes by the inode of their network namespace.
    processes: HashMap<u64, Vec<u32>>,
    sockets: mounts::HostSockets,
}

impl HostView {
    /// Gives what `cache` holds, or reads it again after a second.
    pub fn recent(cache: &mut Option<Self>) -> io::Result<&Self> {
        if let Some(view) = cache.take().filter(|view| view.read_at.elapsed() < Duration::from_secs(1)) {
            return Ok(cache.insert(view));
        }
        let mut processes = HashMap::<_, Vec<_>>::new();
        let placed = |pid| Some((namespace(pid, "net")?, pid));
        for pid in locate::try_pids()?.into_iter().filter(|&pid| pid != std::process::id()) {
            let found = match placed(pid) {
                None => locate::live(pid)?.and_then(placed),
                found => found,
            };
            if let Some((netns, thread)) = found {
                processes.entry(netns).or_default().push(thread);
            }
        }
        Ok(cache.insert(Self { read_at: Instant::now(), processes, sockets: mounts::HostSockets::read()? }))
    }
}

/// The rows about processes. If they cannot all be read, one row says so.
pub fn rows(fence: &Fence, host: &mut Option<HostView>) -> (Vec<Row>, Option<Confinement>) {
    let read = HostView::recent(host).and_then(|host| read(fence, host));
    read.unwrap_or_else(|error| (vec![Row::unread(Path::SocketHooks, &error)], None))
}

fn read(fence: &Fence, host: &HostView) -> io::Result<(Vec<Row>, Option<Confinement>)> {
    let in_cgroup = BTreeSet::from_iter(fence.neighbours()?);
    let (mut inside, mut outside): (Vec<_>, Vec<_>) =
        in_cgroup.iter().partition(|&&pid| locate::is_in(pid, &fence.netns));
    let strays = host.processes.get(&fence.netns.inode()).into_iter().flatten();
    let strays = strays.filter(|&&pid| !in_cgroup.contains(&pid) && locate::is_in(pid, &fence.netns));
    let strays: Vec<_> = strays.filter(|&&pid| !is_visitor(pid)).collect();
    let unhooked: Vec<_> =
        strays.iter().map(|&&pid| format!("{} is outside the hooked cgroup", name(pid))).collect();
    inside.extend(strays);
    inside.sort_unstable();

    let pause = (fence.record.origin == Origin::Kubernetes).then(|| pause(&inside)).flatten();
    let workload: Vec<_> = inside.iter().copied().filter(|&pid| Some(pid) != pause).collect();
    // A thread can have its own capabilities, namespaces, root and descriptors.
    let statuses = processes::threads(&workload)?;
    let threads = Vec::from_iter(pause.into_iter().chain(statuses.iter().map(|&(thread, _)| thread)));
    outside.extend(
        statuses.iter().map(|&(thread, _)| thread).filter(|&thread| !locate::is_in(thread, &fence.netns)),
    );
    let fix = "end that process, or start it through the sandbox's supervisor";
    let rows = vec![
        Row::unless(
            Path::SocketHooks,
            &unhooked,
            fix,
            "all six hooks run for every process in the namespace",
        ),
        foreign_sockets(fence, &threads),
        capabilities(fence, fence.netns.owner()?, &statuses),
        mounts::row(&threads, &host.sockets).unwrap_or_else(|error| Row::unread(Path::HostSockets, &error)),
        outside_processes(fence, &inside, &outside),
    ];
    let statuses = || statuses.iter().map(|(_, status)| status);
    let confinement =
        statuses().map(|status| status.seccomp.unwrap_or(0)).min().map(|seccomp_mode| Confinement {
            seccomp_mode,
            capabilities: format!("{:x}", statuses().fold(0, |all, status| all | status.capprm)),
            no_new_privs: statuses().all(|status| status.nonewprivs == Some(1)),
        });
    Ok((rows, confinement))
}

/// Whether a process has a thread on the host's network, and so is the host's. Podman's service can leave its
/// main thread parked for good in a namespace that it made.
fn is_visitor(pid: u32) -> bool {
    let home = namespace(std::process::id(), "net");
    let is_at_home = |thread| home.is_some() && namespace(thread, "net") == home;
    locate::threads(pid).is_ok_and(|threads| threads.into_iter().any(is_at_home))
}

/// The process that holds a pod's namespaces. containerd leaves it a container's default capabilities,
/// which are out of the workload's reach unless the two share a PID namespace.
fn pause(inside: &[u32]) -> Option<u32> {
    let started = |&pid: &u32| Some((locate::started(pid)?, pid));
    let (_, oldest) = inside.iter().filter_map(started).min()?;
    let is_alone =
        inside.iter().all(|&pid| pid == oldest || namespace(pid, "pid") != namespace(oldest, "pid"));
    (is_alone && process(oldest)?.exe().ok()?.as_os_str() == "/pause").then_some(oldest)
}

fn foreign_sockets(fence: &Fence, threads: &[u32]) -> Row {
    let (mut seen, mut found) = (BTreeSet::new(), Vec::new());
    let (mut left, mut last_read) = (MAX_DESCRIPTORS, None);
    for &pid in threads {
        // Asked only now, so that a table is read again if its thread ended during the reading.
        if last_read.is_some_and(|last| pidfd::share_descriptors(last, pid)) {
            continue;
        }
        last_read = Some(pid);
        let mut look = || -> io::Result<()> {
            for fd in locate::ids_in(&format!("/proc/{pid}/fd"))? {
                left =
                    left.checked_sub(1).ok_or_else(|| processes::too_many("descriptors", MAX_DESCRIPTORS))?;
                let target = match std::fs::read_link(format!("/proc/{pid}/fd/{fd}")) {
                    Err(error) if processes::is_gone(&error) => continue,
                    target => target?.into_os_string().into_encoded_bytes(),
                };
                if !target.starts_with(b"socket:[") || !seen.insert(target) {
                    continue;
                }
                let kind = match socket::of_process(pid, fd.cast_signed())? {
                    Some((libc::AF_VSOCK, _)) => "a vsock",
                    Some((libc::AF_UNIX | libc::AF_NETLINK | libc::AF_ALG, _)) | None => continue,
                    Some((_, netns)) if netns == fence.record.netns => continue,
                    Some(_) => "a socket of another network namespace",
                };
                found.push(format!("{} holds {kind} (descriptor {fd})", name(pid)));
            }
            Ok(())
        };
        if let Err(error) = look() {
            return Row::unread(Path::ForeignSockets, &error);
        }
    }
    let fix = "start the workload without that descriptor";
    Row::unless(
        Path::ForeignSockets,
        &found,
        fix,
        "no process holds a vsock, or a socket of another namespace",
    )
}

fn capabilities(fence: &Fence, owner: u64, statuses: &[(u32, Status)]) -> Row {
    let is_pod = matches!(fence.record.topology, Topology::Pod { .. });
    let names = |set: u64| {
        let held =
            ESCAPES.into_iter().chain(is_pod.then_some(NET_RAW)).filter(|(bit, _)| set >> bit & 1 == 1);
        Some(held.map(|(_, name)| name).collect::<Vec<_>>().join(", ")).filter(|names| !names.is_empty())
    };
    // In a user namespace that the workload made for itself, capabilities reach nothing outside.
    let outer = [namespace(std::process::id(), "user"), Some(owner)];
    let counted = || {
        statuses.iter().filter(|(pid, _)| namespace(*pid, "user").is_some_and(|it| outer.contains(&Some(it))))
    };
    let held: Vec<_> = counted()
        .filter_map(|(pid, status)| Some(format!("{} has {}", name(*pid), names(status.capprm)?)))
        .collect();
    let attainable =
        counted().filter(|(_, status)| status.nonewprivs != Some(1)).find_map(|(pid, status)| {
            Some(format!("{} could gain {} by running a setuid program", name(*pid), names(status.capbnd?)?))
        });
    match attainable {
        Some(evidence) if held.is_empty() => {
            Row::not(Verdict::Unknown, Path::Capabilities, evidence, "start the workload with no_new_privs")
        }
        _ => Row::unless(
            Path::Capabilities,
            &held,
            "run the workload without capabilities",
            "no process has or can gain a capability to leave the namespace",
        ),
    }
}

/// Only a `veth` sandbox has its supervisor in its container, as the first process of their PID
/// namespace. Its helpers stay in its session; `docker exec` starts a new one, and none can join another.
fn outside_processes(fence: &Fence, inside: &[u32], outside: &[u32]) -> Row {
    let session = |pid| Some(process(pid)?.stat().ok()?.session);
    let is_first = |&pid: &u32| {
        let ids = processes::status(pid).ok().flatten().and_then(|status| status.nspid).unwrap_or_default();
        ids.len() > 1 && ids.last() == Some(&1)
    };
    let is_veth = matches!(fence.record.topology, Topology::Veth { .. });
    let supervisor = outside.iter().copied().filter(|_| is_veth).find(is_first);
    // A process that is ending has no namespaces left.
    let others = outside.iter().filter(|&&pid| namespace(pid, "net").is_some());
    let others =
        others.filter(|&&pid| supervisor.is_none_or(|supervisor| session(pid) != session(supervisor)));
    let found: Vec<_> =
        others.map(|&pid| format!("{} runs outside the fenced namespace", name(pid))).collect();

    let own_pids = namespace(std::process::id(), "pid");
    if !found.is_empty()
        && supervisor.is_none()
        && inside.iter().all(|&pid| namespace(pid, "pid") == own_pids)
    {
        let evidence = "the workload shares its cgroup and PID namespace with processes of the host";
        return Row::not(
            Verdict::Unknown,
            Path::OutsideProcesses,
            evidence,
            "give the workload a cgroup of its own",
        );
    }
    let fix = "end that process, and use `openshell sandbox exec` in place of `docker exec`";
    let evidence = match supervisor {
        Some(_) => "only the supervisor and its helpers run outside the fenced namespace",
        None => "every process of the sandbox runs in the fenced namespace",
    };
    Row::unless(Path::OutsideProcesses, &found, fix, evidence)
}
