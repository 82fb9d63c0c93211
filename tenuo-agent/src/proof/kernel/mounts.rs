//! Unix sockets of the host that a workload can reach by path. No network namespace hides those.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path as FsPath, PathBuf};

use procfs::FromRead;
use procfs::process::{MountInfo, MountInfos};

use super::workload::{namespace, process};
use super::{Path, Row};
use crate::fence::locate;

/// OpenShell's control channel.
const CHANNEL: &str = "/.openshell/channel";

/// The sockets that the host's processes have bound: for each file system, their paths within it.
#[derive(Default)]
pub struct HostSockets(HashMap<String, BTreeSet<PathBuf>>);

impl HostSockets {
    pub fn read() -> Self {
        let table = procfs::net::UnixNetEntries::from_file("/proc/thread-self/net/unix")
            .map_or(Vec::new(), |it| it.0);
        let paths: BTreeSet<_> =
            table.into_iter().filter_map(|it| it.path).filter(|it| it.is_absolute()).collect();
        let mut sockets = Self::default();
        // In a container, the host's paths are those of process 1.
        for view in ["/proc/thread-self", "/proc/1"].map(FsPath::new) {
            let Ok(mounts) = MountInfos::from_file(view.join("mountinfo")) else { continue };
            let Ok(root) = File::open(view.join("root")) else { continue };
            for path in paths.iter().filter_map(|path| socket_at(&root, path)) {
                let holds = |mount: &&MountInfo| path.starts_with(&mount.mount_point);
                let Some(mount) =
                    mounts.iter().filter(holds).max_by_key(|it| it.mount_point.as_os_str().len())
                else {
                    continue;
                };
                let within =
                    FsPath::new(&mount.root).join(path.strip_prefix(&mount.mount_point).unwrap_or(&path));
                sockets.0.entry(mount.majmin.clone()).or_default().insert(within);
            }
        }
        sockets
    }
}

pub fn row(inside: &[u32], host: &HostSockets) -> Row {
    let (mut seen, mut found) = (BTreeSet::new(), BTreeSet::new());
    for &pid in inside.iter().filter(|&&pid| namespace(pid, "mnt").is_some_and(|inode| seen.insert(inode))) {
        let mounts = process(pid).and_then(|process| process.mountinfo().ok());
        let (Some(mounts), Ok(root)) = (mounts, File::open(format!("/proc/{pid}/root"))) else { continue };
        for mount in mounts.iter().filter(|mount| can_hold_sockets(&mount.fs_type)) {
            // A socket that is a mount of its own, whoever bound it, or one of the host's below the mount.
            let below = host.0.get(&mount.majmin).into_iter().flatten();
            let below = below
                .filter_map(|socket| Some(mount.mount_point.join(socket.strip_prefix(&mount.root).ok()?)));
            let paths = below.chain([mount.mount_point.clone()]).filter(|path| !path.starts_with(CHANNEL));
            found.extend(paths.filter(|path| is_socket(&root, path).is_some()));
        }
    }
    let found: Vec<_> =
        found.iter().map(|path| format!("the host's socket {} is in reach", path.display())).collect();
    let fix = "do not mount it, or the folder that holds it, in the sandbox";
    Row::unless(
        Path::HostSockets,
        &found,
        fix,
        "no socket of the host is mounted, besides OpenShell's control channel",
    )
}

/// Asking a FUSE or network file system could also hang.
fn can_hold_sockets(fs_type: &str) -> bool {
    let never =
        ["proc", "sysfs", "cgroup", "devpts", "mqueue", "nsfs", "bpf", "fuse", "nfs", "cifs", "autofs"];
    !never.iter().any(|name| fs_type.starts_with(name))
}

/// The path without links, if it is a socket's.
fn socket_at(root: &File, path: &FsPath) -> Option<PathBuf> {
    fs::read_link(locate::fd_path(&is_socket(root, path)?)).ok()
}

fn is_socket(root: &File, path: &FsPath) -> Option<File> {
    let file = File::from(locate::pin_in(root, path)?);
    file.metadata().is_ok_and(|it| it.file_type().is_socket() && it.nlink() > 0).then_some(file)
}
