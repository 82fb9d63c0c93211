//! Follows the cgroups that the kubelet makes for pods.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use futures_util::StreamExt;
use inotify::{EventMask, EventStream, Inotify, WatchDescriptor, WatchMask};

use crate::sys::cgroup;

/// How deep `kubepods` may lie: it is 1 on most nodes, and 2 on kind's.
const MAX_ROOT_DEPTH: usize = 3;

pub struct PodCgroups {
    root: PathBuf,
    events: EventStream<[u8; 4096]>,
    /// The cgroup that each watch is about, below `root`.
    watches: HashMap<WatchDescriptor, PathBuf>,
    by_uid: HashMap<String, PathBuf>,
    changed: VecDeque<String>,
}

impl PodCgroups {
    pub fn watch() -> io::Result<Self> {
        let mut cgroups = Self {
            root: cgroup::mount_point()?,
            events: Inotify::init()?.into_event_stream([0; 4096])?,
            watches: HashMap::new(),
            by_uid: HashMap::new(),
            changed: VecDeque::new(),
        };
        cgroups.enter(Path::new(""))?;
        cgroups.changed.clear();
        Ok(cgroups)
    }

    /// A pod's cgroup, as a path below the root of the v2 tree and as a folder.
    pub fn of(&self, uid: &str) -> Option<(&Path, PathBuf)> {
        self.by_uid.get(uid).map(|path| (path.as_path(), self.root.join(path)))
    }

    /// Waits for a pod whose cgroup has come or gone, filled or emptied, or gained a container.
    pub async fn changed(&mut self) -> io::Result<String> {
        loop {
            if let Some(uid) = self.changed.pop_front() {
                return Ok(uid);
            }
            let event = self.events.next().await.ok_or(io::ErrorKind::UnexpectedEof)??;
            if event.mask.contains(EventMask::Q_OVERFLOW) {
                return Err(io::Error::other("cgroups changed faster than they could be read"));
            }
            let Some(dir) = self.watches.get(&event.wd) else { continue };
            let path = dir.join(event.name.unwrap_or_default());
            if let Some(uid) = pod_uid(dir) {
                self.changed.push_back(uid);
            } else if event.mask.contains(EventMask::CREATE) {
                self.enter(&path)?;
            } else if event.mask.contains(EventMask::DELETE) {
                self.leave(&path);
            }
        }
    }

    /// Watches a cgroup and then lists it, so that nothing made meanwhile is missed.
    fn enter(&mut self, path: &Path) -> io::Result<()> {
        let dir = self.root.join(path);
        let in_kubepods = path.to_string_lossy().contains("kubepods");
        // A user may name the cgroups that were delegated to them as they like.
        let is_roots = fs::metadata(&dir).is_ok_and(|dir| dir.uid() == 0);
        if !is_roots || (!in_kubepods && path.iter().count() >= MAX_ROOT_DEPTH) {
            return Ok(());
        }
        self.add_watch(&dir, WatchMask::CREATE | WatchMask::DELETE, path)?;
        if let Some(uid) = pod_uid(path) {
            self.by_uid.insert(uid.clone(), path.into());
            self.changed.push_back(uid);
            return self.add_watch(&dir.join("cgroup.events"), WatchMask::MODIFY, path);
        }
        let entries = match fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => return Ok(()),
            entries => entries?,
        };
        (entries.iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())))
            .try_for_each(|entry| self.enter(&path.join(entry.file_name())))
    }

    fn add_watch(&mut self, file: &Path, mask: WatchMask, cgroup: &Path) -> io::Result<()> {
        match self.events.watches().add(file, mask) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            watch => drop(self.watches.insert(watch?, cgroup.into())),
        }
        Ok(())
    }

    /// Not every kernel ends the watches of a cgroup that is removed.
    fn leave(&mut self, path: &Path) {
        for (watch, _) in self.watches.extract_if(|_, watched| watched == path) {
            let _ = self.events.watches().remove(watch);
        }
        self.changed.extend(self.by_uid.extract_if(|_, known| known == path).map(|(uid, _)| uid));
    }
}

/// The cgroupfs driver writes `pod<uid>`, and the systemd driver `kubepods-…-pod<uid with '_'>.slice`.
fn pod_uid(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_str()?;
    let uid = match name.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1.replace('_', "-"),
        None => name.strip_prefix("pod")?.into(),
    };
    (path.to_str()?.contains("kubepods") && uuid::Uuid::try_parse(&uid).is_ok()).then_some(uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_names_of_both_cgroup_drivers() {
        const UID: &str = "9716b4ed-4f9c-415f-bd76-9e64d7995b4e";
        let escaped = UID.replace('-', "_");
        for path in [
            format!("kubepods/pod{UID}"),
            format!("kubepods/burstable/pod{UID}"),
            format!("kubepods.slice/kubepods-pod{escaped}.slice"),
            format!("kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort-pod{escaped}.slice"),
        ] {
            assert_eq!(pod_uid(path.as_ref()).as_deref(), Some(UID), "{path}");
        }
        for path in ["kubepods.slice/kubepods-burstable.slice", "kubepods/podruntime", &format!("x/pod{UID}")]
        {
            assert_eq!(pod_uid(path.as_ref()), None, "{path}");
        }
    }
}
