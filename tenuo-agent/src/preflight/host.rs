//! What the fence needs from the host.

use nix::sched::{CloneFlags, unshare};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};

use super::check::{Check, Step, Trial};
use crate::paths;
use crate::sys::cgroup;
use crate::sys::mount::{self, USUAL_BPFFS};

pub(super) const NAMES: [&str; 3] = ["capabilities", "cgroup_v2", "bpffs"];

/// The capabilities that the agent uses, by bit. `CAP_SYS_ADMIN` includes `CAP_BPF` and `CAP_PERFMON`.
const CAPABILITIES: [(u8, &str); 6] = [
    (6, "CAP_SETGID"),
    (7, "CAP_SETUID"),
    (8, "CAP_SETPCAP"),
    (12, "CAP_NET_ADMIN"),
    (19, "CAP_SYS_PTRACE"),
    (21, "CAP_SYS_ADMIN"),
];

/// Moves the calling process to a mount namespace of its own.
pub(super) fn probe() -> Vec<Check> {
    let [capabilities_name, cgroup_name, bpffs_name] = NAMES;
    vec![capabilities(capabilities_name), cgroups(cgroup_name), bpffs(bpffs_name)]
}

pub(super) fn is_privileged() -> bool {
    missing_capabilities().is_empty()
}

pub(super) fn cgroups_are_unified() -> bool {
    statfs("/sys/fs/cgroup").is_ok_and(|fs| fs.filesystem_type() == CGROUP2_SUPER_MAGIC)
}

fn missing_capabilities() -> Vec<&'static str> {
    let held = procfs::process::Process::myself().and_then(|me| me.status()).map_or(0, |me| me.capeff);
    CAPABILITIES.iter().filter(|(bit, _)| held & (1 << bit) == 0).map(|&(_, name)| name).collect()
}

fn capabilities(name: &str) -> Check {
    match missing_capabilities().join(", ") {
        missing if missing.is_empty() => Check::pass(name, CAPABILITIES.map(|(_, name)| name).join(", ")),
        missing if nix::unistd::geteuid().is_root() => {
            let remedy =
                "grant them in the service's CapabilityBoundingSet or the container's securityContext";
            Check::fail(name, format!("root here lacks {missing}"), remedy)
        }
        _ => Check::needs_root(name),
    }
}

fn cgroups(name: &str) -> Check {
    let layout = if cgroups_are_unified() { "unified" } else { "hybrid" };
    let found = cgroup::mount_point().map(|path| format!("{layout}, at {}", path.display()));
    Check::of(
        name,
        found.step("find the tree"),
        "mount cgroup2, or boot with systemd.unified_cgroup_hierarchy=1",
    )
}

fn bpffs(name: &str) -> Check {
    let pins = paths::pin_dir();
    if mount::is_on_bpffs(&pins) {
        return Check::pass(name, format!("{} is on a bpffs", pins.display()));
    }
    if !pins.starts_with(USUAL_BPFFS) {
        let remedy = "mount a bpffs there, or unset TENUO_PIN_DIR";
        return Check::fail(name, format!("{} is not on a bpffs", pins.display()), remedy);
    }
    if !is_privileged() {
        return Check::needs_root(name);
    }
    let mounted = mount_privately().map(|()| "not mounted yet, but it mounts");
    Check::of(name, mounted, "boot a kernel with CONFIG_BPF_SYSCALL=y, then `mount -t bpf bpf /sys/fs/bpf`")
}

fn mount_privately() -> Trial {
    unshare(CloneFlags::CLONE_NEWNS).step("make a mount namespace")?;
    mount::make_private().step("make mounts private")?;
    mount::bpffs(USUAL_BPFFS).step("mount a bpffs")
}
