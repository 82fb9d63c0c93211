//! Unix sockets of the host that a workload can reach by path. No network namespace hides those.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path as FsPath, PathBuf};

use super::processes::{is_gone, namespace};
use super::{Path, Row};
use crate::sys::locate;
use crate::sys::mounts::{self, Mount};

/// OpenShell's control channel.
const CHANNEL: &str = "/.openshell/channel";

/// The sockets that the host's processes have bound: for each file system, their paths within it.
pub struct HostSockets(HashMap<String, BTreeMap<PathBuf, FileId>>);

/// A device and an inode.
type FileId = (u64, u64);

fn id(file: &fs::Metadata) -> FileId {
    (file.dev(), file.ino())
}

impl HostSockets {
    pub fn read() -> io::Result<Self> {
        let paths = BTreeSet::from_iter(mounts::bound_sockets()?);
        let mut sockets = Self(HashMap::new());
        // In a container, the host's paths are those of process 1, which not every root may look into.
        let first = view("/proc/1").ok();
        for (mounts, root) in [view("/proc/thread-self")?].into_iter().chain(first) {
            for socket in paths.iter().filter_map(|path| is_socket(&root, path).transpose()) {
                let (socket, id) = socket?;
                let Ok(path) = fs::read_link(locate::fd_path(&socket)) else { continue };
                let holders = mounts.iter().filter_map(|it| Some((it, path.strip_prefix(&it.point).ok()?)));
                if let Some((mount, below)) = holders.max_by_key(|(it, _)| it.point.as_os_str().len()) {
                    sockets.0.entry(mount.device.clone()).or_default().insert(mount.root.join(below), id);
                }
            }
        }
        Ok(sockets)
    }

    /// Those below a root that is a plain folder. No mount table shows where that lies, so each ending of
    /// each path is tried.
    fn below_folder(&self, root: &File, mounts: &[Mount]) -> io::Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        for (path, wanted) in self.0.values().flatten() {
            for ending in path.ancestors().skip(1).filter_map(|folder| path.strip_prefix(folder).ok()) {
                let path = FsPath::new("/").join(ending);
                // The table covers what is mounted below, and one of those could hang.
                let is_it = mounts.iter().all(|mount| !path.starts_with(&mount.point))
                    && is_socket(root, &path)?.is_some_and(|(_, id)| id == *wanted);
                found.extend(is_it.then_some(path));
            }
        }
        Ok(found)
    }
}

pub fn row(threads: &[u32], host: &HostSockets) -> io::Result<Row> {
    let (mut seen, mut found) = (BTreeSet::new(), BTreeSet::new());
    for &thread in threads {
        // A mount table leaves out what is above the thread's root.
        let place = || {
            let root = fs::metadata(format!("/proc/{thread}/root")).map(|root| id(&root));
            Some((namespace(thread, "mnt")?, root.ok()))
        };
        let Some(place) = place().filter(|place| !seen.contains(place)) else { continue };
        let (mounts, root) = match view(format!("/proc/{thread}")) {
            Err(error) if is_gone(&error) => continue,
            view => view?,
        };
        seen.insert(place);
        if mounts.iter().all(|mount| mount.point != FsPath::new("/")) {
            found.extend(
                host.below_folder(&root, &mounts)?.into_iter().filter(|path| !path.starts_with(CHANNEL)),
            );
        }
        for (index, mount) in mounts.iter().enumerate() {
            // A socket that is a mount of its own, whoever bound it, or one of the host's below the mount.
            let below = host.0.get(&mount.device).into_iter().flat_map(BTreeMap::keys);
            let below =
                below.filter_map(|socket| Some(mount.point.join(socket.strip_prefix(&mount.root).ok()?)));
            let may_ask = can_be_asked(&mount.fs_type);
            let paths = below.chain(may_ask.then(|| mount.point.clone()));
            for path in paths.filter(|path| !path.starts_with(CHANNEL)) {
                let covers =
                    |later: &Mount| later.point.starts_with(&mount.point) && path.starts_with(&later.point);
                let is_in_reach = match may_ask {
                    true => is_socket(&root, &path)?.is_some(),
                    false => !mounts[index + 1..].iter().any(covers),
                };
                if is_in_reach {
                    found.insert(path);
                }
            }
        }
    }
    let found: Vec<_> =
        found.iter().map(|path| format!("the host's socket {} is in reach", path.display())).collect();
    let fix = "do not mount it, or the folder that holds it, in the sandbox";
    let evidence = "no socket of the host is mounted, besides OpenShell's control channel";
    Ok(Row::unless(Path::HostSockets, &found, fix, evidence))
}

/// A process's mounts and root folder.
fn view(process: impl AsRef<FsPath>) -> io::Result<(Vec<Mount>, File)> {
    Ok((mounts::of(&process)?, File::open(process.as_ref().join("root"))?))
}

/// A FUSE or network file system could hang, so there the host's table is believed. The rest hold no sockets.
fn can_be_asked(fs_type: &str) -> bool {
    let never =
        ["proc", "sysfs", "cgroup", "devpts", "mqueue", "nsfs", "bpf", "fuse", "nfs", "cifs", "autofs"];
    !never.iter().any(|name| fs_type.starts_with(name))
}

fn is_socket(root: &File, path: &FsPath) -> io::Result<Option<(File, FileId)>> {
    let Some(file) = locate::pin_in(root, path)?.map(File::from) else { return Ok(None) };
    let about = file.metadata().ok().filter(|it| it.file_type().is_socket() && it.nlink() > 0);
    Ok(about.map(|about| (file, id(&about))))
}
