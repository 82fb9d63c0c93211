//! The cgroup v2 tree, whether it is the only one or part of a hybrid layout.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Where the cgroup v2 tree is mounted.
pub fn mount_point() -> io::Result<PathBuf> {
    let mount = super::mounts::of("/proc/thread-self")?.into_iter().find(|mount| mount.fs_type == "cgroup2");
    mount.map(|mount| mount.point).ok_or_else(|| {
        io::Error::new(
            io::ErrorKind::NotFound,
            "cgroup v2 is not mounted; run `mount -t cgroup2 none /sys/fs/cgroup/unified`",
        )
    })
}

/// A cgroup that we made. Dropping it kills what runs in it and removes it.
#[derive(Debug)]
pub struct OwnedCgroup(PathBuf);

impl OwnedCgroup {
    /// Makes a cgroup directly below the root, named `prefix` plus a random part.
    pub fn create(prefix: &str) -> io::Result<Self> {
        let path = mount_point()?.join(format!("{prefix}-{:016x}", rand::random::<u64>()));
        fs::create_dir(&path)?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Moves a process in; 0 means the caller.
    pub fn add(&self, pid: u32) -> io::Result<()> {
        fs::write(self.0.join("cgroup.procs"), pid.to_string())
    }
}

impl Drop for OwnedCgroup {
    fn drop(&mut self) {
        if let Err(error) = destroy(&self.0) {
            tracing::warn!("cannot remove cgroup {}: {error}", self.0.display());
        }
    }
}

/// Kills everything in a cgroup of ours and removes it, with the cgroups below it.
pub fn destroy(path: &Path) -> io::Result<()> {
    match fs::write(path.join("cgroup.kill"), "1") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        result => result?,
    }
    remove(path, Instant::now() + Duration::from_secs(5))
}

/// Removes a cgroup and those below it. Their processes have until `deadline` to leave.
pub fn remove(path: &Path, deadline: Instant) -> io::Result<()> {
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove(&entry.path(), deadline)?;
        }
    }
    loop {
        match fs::remove_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(1));
            }
            result => return result,
        }
    }
}
