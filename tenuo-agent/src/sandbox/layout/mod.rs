//! Turns `filesystem_policy` into the mounts that a workload sees and the access that Landlock gives it.
//!
//! Landlock before ABI 9 does not stop a `connect` to a Unix socket, so the sandbox has a root of its own
//! that holds little besides what the policy lists.

mod protect;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Component, Path, PathBuf};

use super::error::{Result, SandboxError, Step};
use super::inside;
use crate::confine::{Access, Grant};
use crate::openshell::policy::{Compatibility, Filesystem, Policy};
use crate::sys::mounts::bound_sockets;

/// OpenShell's limit.
const MAX_PATHS: usize = 256;

/// Where programs meet through sockets. A policy that lists one gets an empty one.
const PRIVATE: [&str; 4] = ["/tmp", "/var/tmp", "/dev/shm", inside::HOME];

/// Harmless, and expected by every program.
const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

#[derive(Debug, Default)]
pub(super) struct Layout {
    /// By path inside, which puts a folder before what it holds.
    pub mounts: BTreeMap<PathBuf, Mount>,
    /// Symbolic links and their targets, for paths that no mount provides.
    pub links: Vec<(PathBuf, PathBuf)>,
    pub grants: Vec<Grant>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Mount {
    /// A host path that has no symbolic link in it.
    Host {
        source: PathBuf,
        writable: bool,
    },
    /// Empty, in memory, and the workload's own.
    Private,
    /// An empty folder that only root can write.
    Folder,
    Terminals,
    /// Covers what the mount above it shows.
    Hidden,
}

impl Layout {
    /// `workdir` has no symbolic link in it.
    pub fn plan(policy: &Policy, workdir: &Path, agent: &Path) -> Result<Self> {
        let filesystem = policy.filesystem_policy.as_deref().cloned().unwrap_or_else(default_filesystem);
        let strict =
            policy.landlock.as_ref().is_some_and(|it| it.compatibility == Compatibility::HardRequirement);
        if filesystem.read_only.len() + filesystem.read_write.len() > MAX_PATHS {
            return Err(SandboxError::Config(format!(
                "`filesystem_policy` lists more than {MAX_PATHS} paths"
            )));
        }
        let mut layout = Self::base(agent)?;
        for (paths, access) in
            [(&filesystem.read_only, Access::Read), (&filesystem.read_write, Access::Write)]
        {
            paths.iter().try_for_each(|path| layout.list(path, access, strict))?;
        }
        layout.cover_private_folders();
        layout.add_workdir(workdir, filesystem.include_workdir)?;
        for path in filesystem.read_only.iter().chain(&filesystem.read_write) {
            layout.refuse_planted_links(path)?;
        }
        layout.let_private_sockets_connect();
        Ok(layout)
    }

    /// Covers the host's sockets that are in sight now. From ABI 9, Landlock also refuses later ones.
    pub fn hide_host_sockets(&mut self) -> Result<()> {
        let named =
            std::collections::BTreeSet::from_iter(bound_sockets().step("list the host's Unix sockets")?);
        for path in named.into_iter().filter_map(|path| fs::canonicalize(path).ok()) {
            if self.shows(&path).is_some() && is_socket(&path) {
                self.mounts.insert(path, Mount::Hidden);
            }
        }
        Ok(())
    }

    /// The mount through which the workload may write a host path, if there is one.
    pub fn writable_share<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        self.shows(path).and_then(|(share, writable)| writable.then_some(share))
    }

    pub fn share(&mut self, path: &Path, writable: bool) {
        self.mounts.insert(path.into(), Mount::Host { source: path.into(), writable });
    }

    fn base(agent: &Path) -> Result<Self> {
        let mut layout = Self::default();
        layout.mounts.insert(inside::AGENT.into(), Mount::Host { source: agent.into(), writable: false });
        layout.grants.push(Grant::new(inside::OURS, Access::Read));
        for device in DEVICES.map(Path::new).into_iter().filter(|device| device.exists()) {
            layout.share(device, true);
            layout.grants.push(Grant::new(device, Access::Write));
        }
        for (path, mount) in
            [("/dev/pts", Mount::Terminals), ("/dev/shm", Mount::Private), (inside::HOME, Mount::Private)]
        {
            layout.mounts.insert(path.into(), mount);
            layout.grants.push(Grant::new(path, Access::Write));
        }
        // With this, `ttyname` finds a name for the caller's terminal.
        if let Ok(terminal) = nix::unistd::ttyname(std::io::stdin()) {
            layout.grants.push(Grant::new("/dev", Access::List));
            layout.mounts.insert("/dev/console".into(), Mount::Host { source: terminal, writable: true });
        }
        layout.links.extend(DEVICE_LINKS.map(|(link, target)| (link.into(), target.into())));
        layout.links.extend(top_level()?.filter_map(|path| Some((path.clone(), fs::read_link(path).ok()?))));
        Ok(layout)
    }

    fn list(&mut self, listed: &Path, access: Access, strict: bool) -> Result<()> {
        let refuse =
            |why: &str| Err(SandboxError::Config(format!("`filesystem_policy` lists {listed:?}, {why}")));
        if !listed.is_absolute() || listed.components().any(|part| part == Component::ParentDir) {
            return refuse("but a path must start with `/` and hold no `..`");
        }
        if DEVICE_LINKS.iter().any(|(link, _)| listed.starts_with(link)) || listed.starts_with("/dev/pts") {
            return Ok(());
        }
        let ours = listed.starts_with("/proc") || PRIVATE.iter().any(|private| listed == Path::new(private));
        let path = match listed.canonicalize() {
            _ if ours => listed.components().collect(),
            Ok(path) => path,
            Err(error) if strict => return refuse(&format!("which `hard_requirement` needs: {error}")),
            Err(error) => {
                tracing::debug!("leaving out {listed:?}: {error}");
                return Ok(());
            }
        };
        match path.to_str() {
            Some("/") if access == Access::Write => return refuse("which is too broad to be writable"),
            Some("/") => top_level()?.try_for_each(|path| self.list(&path, access, false))?,
            Some("/dev" | "/run") => drop(self.mounts.insert(path.clone(), Mount::Folder)),
            Some(private) if PRIVATE.contains(&private) => {
                drop(self.mounts.insert(path.clone(), Mount::Private))
            }
            _ if path.starts_with("/proc") => {}
            _ if is_socket(&path) => return refuse("a Unix socket, and the host's are never reachable"),
            _ => self.share(&path, access == Access::Write || DEVICES.iter().any(|it| path == Path::new(it))),
        }
        if path != listed {
            self.links.push((listed.into(), path.clone()));
        }
        self.grants.push(Grant::new(path, access));
        Ok(())
    }

    /// Sharing `/var` does not share `/var/tmp`.
    fn cover_private_folders(&mut self) {
        for path in PRIVATE.map(Path::new) {
            if self.shows(path).is_some() && fs::symlink_metadata(path).is_ok_and(|it| it.is_dir()) {
                self.mounts.insert(path.into(), Mount::Private);
            }
        }
    }

    /// The command starts in the caller's folder, which is empty unless the policy grants it.
    fn add_workdir(&mut self, workdir: &Path, included: bool) -> Result<()> {
        let special = ["/proc", "/dev", inside::OURS];
        let unfit =
            workdir.starts_with("/proc") || special.iter().any(|path| Path::new(path).starts_with(workdir));
        let granted = self.grants.iter().any(|grant| workdir.starts_with(&grant.path));
        let private = PRIVATE.iter().any(|path| Path::new(path) == workdir);
        match (included, unfit || (included && private)) {
            (true, true) => {
                let problem = format!(
                    "`include_workdir` would make all of the host's {workdir:?} writable; run from a project's folder"
                );
                return Err(SandboxError::Config(problem));
            }
            (true, false) => {
                self.share(workdir, true);
                self.grants.push(Grant::new(workdir, Access::Write));
                self.cover_private_folders();
            }
            (false, false) if self.shows(workdir).is_none() => {
                let empty = if granted { Mount::Private } else { Mount::Folder };
                self.mounts.entry(workdir.into()).or_insert(empty);
            }
            (false, _) => {}
        }
        Ok(())
    }

    /// Lets a command that enters later reach the workload's sockets, where none of the host's can be.
    fn let_private_sockets_connect(&mut self) {
        for grant in self.grants.iter_mut().filter(|grant| grant.access == Access::Write) {
            let mut below = self.mounts.iter().filter(|(path, _)| path.starts_with(&grant.path)).peekable();
            if below.peek().is_some() && below.all(|(_, mount)| *mount == Mount::Private) {
                grant.access = Access::Connect;
            }
        }
    }

    /// The mount that shows a host path at the same place inside, and whether it is writable.
    fn shows<'a>(&self, path: &'a Path) -> Option<(&'a Path, bool)> {
        match path.ancestors().find_map(|above| Some((above, self.mounts.get(above)?)))? {
            (share, Mount::Host { writable, .. }) => Some((share, *writable)),
            _ => None,
        }
    }
}

/// OpenShell's default, without the host's logs.
fn default_filesystem() -> Filesystem {
    let present = ["/usr", "/lib", "/lib64", "/bin", "/sbin", "/proc", "/etc"].map(PathBuf::from);
    let read_only = present.into_iter().filter(|path| path.exists()).collect();
    Filesystem { include_workdir: true, read_only, read_write: vec!["/tmp".into()] }
}

fn top_level() -> Result<impl Iterator<Item = PathBuf>> {
    Ok(fs::read_dir("/").step("list /")?.flatten().map(|entry| entry.path()))
}

fn is_socket(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.file_type().is_socket())
}
