//! Keeps a workload from reading secrets in shared folders, and from changing what a path means to the next run.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Layout, Mount};
use crate::confine::User;
use crate::sandbox::error::{Result, SandboxError};

impl Layout {
    /// Covers a host path, if the policy would let the workload in.
    pub fn hide(&mut self, path: &Path) {
        if let Some(path) = self.shown(path) {
            self.mounts.insert(path, Mount::Hidden);
        }
    }

    /// A cover is lost when the host replaces the file, so its owner and mode must keep the workload out too.
    pub fn hide_secret(&mut self, path: &Path, user: User) -> Result<()> {
        self.refuse_planted_links(path)?;
        // With an ACL, the group's bits are the most that anyone besides the owner is given.
        let is_closed =
            |path| fs::metadata(path).is_ok_and(|it| it.uid() != user.uid && it.mode() & 0o044 == 0);
        if self.shown(path).is_some() && !is_closed(path) {
            return Err(SandboxError::Config(format!(
                "the secret {path:?} is in a folder that the sandbox is given, and is not closed to its user ({}); \
                 move it out, or make it root's with mode 600",
                user.uid
            )));
        }
        self.hide(path);
        Ok(())
    }

    /// Refuses a path that leads through a symbolic link which an earlier workload could have made.
    pub fn refuse_planted_links(&self, path: &Path) -> Result<()> {
        let is_writable =
            |folder| matches!(self.mounts.get(folder), Some(Mount::Host { writable: true, .. }));
        let links = links_followed(path);
        match links.iter().find(|link| link.ancestors().skip(1).any(is_writable)) {
            Some(link) if path.exists() => Err(SandboxError::Config(format!(
                "{path:?} leads through the symbolic link {link:?}, in a folder that the sandbox can write; \
                 check where it points, and give that path instead"
            ))),
            _ => Ok(()),
        }
    }

    /// Mounts each writable folder above the policy, or above a read-only or hidden path, onto itself.
    /// A mount point cannot be renamed, so the workload cannot put a folder of its own in that place.
    pub fn pin_folders(&mut self, policy_file: &Path) {
        let protected = (self.mounts.iter())
            .filter(|(_, mount)| matches!(mount, Mount::Hidden | Mount::Host { writable: false, .. }))
            .map(|(path, _)| path.as_path());
        let above = protected.chain([policy_file]).flat_map(|path| path.ancestors().skip(1));
        let loose: Vec<_> =
            above.filter(|it| self.writable_share(it).is_some()).map(Path::to_owned).collect();
        loose.iter().for_each(|folder| self.share(folder, true));
    }

    /// The real path, if the workload can see it.
    fn shown(&self, path: &Path) -> Option<PathBuf> {
        path.canonicalize().ok().filter(|path| self.shows(path).is_some())
    }
}

/// The real place of each symbolic link on the way to `path`.
fn links_followed(path: &Path) -> BTreeSet<PathBuf> {
    let (mut links, mut pending) = (BTreeSet::new(), Vec::from_iter(std::path::absolute(path)));
    while let Some(path) = pending.pop() {
        for step in path.ancestors() {
            let Some((folder, name)) = step.parent().zip(step.file_name()) else { continue };
            if let Ok(target) = fs::read_link(folder.join(name))
                && let Ok(folder) = folder.canonicalize()
                && links.insert(folder.join(name))
            {
                pending.push(folder.join(target));
            }
        }
    }
    links
}
