//! Applies a saved policy to the running sandbox, unless the workload could have written it.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use inotify::{EventMask, Inotify, WatchMask};

use crate::confine::User;
use crate::openshell::policy::{MAX_BYTES, Policy};
use crate::sandbox::error::{Result, SandboxError, Step};
use crate::sandbox::layout::Layout;
use crate::sandbox::rules::{Provided, Rules};
use crate::sys::locate;
use crate::userfile;

/// A policy file as it was when it was read.
pub(super) struct Loaded {
    pub text: String,
    pub rules: Arc<Rules>,
}

pub(super) struct PolicyFile {
    pub path: PathBuf,
    provided: Provided,
    /// If the workload could write to the file or its folder: the file that is mounted read-only in its
    /// place. That mount does not survive a save that replaces the file.
    pub guarded: Option<Arc<File>>,
}

impl PolicyFile {
    pub fn new(path: &Path, provided: Provided) -> Self {
        // A pipe, as from a shell's `<(…)`, has no real path.
        Self { path: path.canonicalize().unwrap_or_else(|_| path.into()), provided, guarded: None }
    }

    pub fn load(&self) -> Result<Loaded> {
        self.load_from(&self.path)
    }

    fn load_from(&self, path: &Path) -> Result<Loaded> {
        let text = userfile::read_text(path, MAX_BYTES).map_err(SandboxError::config)?;
        let refuse = |problem: String| SandboxError::Config(format!("{}: {problem}", self.path.display()));
        let policy = Policy::parse(&text).map_err(|error| refuse(error.to_string()))?;
        let rules = Rules::compile(policy, &self.provided).map_err(|error| refuse(error.to_string()))?;
        Ok(Loaded { text, rules })
    }

    /// Keeps the workload from editing its own policy.
    pub fn guard(&mut self, layout: &mut Layout, user: User) -> Result<()> {
        let Some(share) = layout.writable_share(&self.path) else { return Ok(()) };
        if self.path.ancestors().take_while(|above| above.starts_with(share)).any(|it| user.may_write(it)) {
            self.guarded = Some(File::open(&self.path).step("open the policy")?.into());
            layout.share(&self.path, false);
        }
        Ok(())
    }

    pub fn watch(&self) -> io::Result<Saves> {
        let inotify = Inotify::init()?;
        inotify
            .watches()
            .add(userfile::folder_of(&self.path), WatchMask::CLOSE_WRITE | WatchMask::MOVED_TO)?;
        Ok(Saves(inotify))
    }

    /// Reads the file after a save. `vouched` means that an operator has asked for it as it is.
    pub fn reload(&self, in_force: &Policy, vouched: bool) -> Result<Loaded> {
        let loaded = match self.guarded.as_ref().filter(|_| !vouched) {
            None => self.load()?,
            Some(file) if is_same(file, &self.path) => self.load_from(&locate::fd_path(file))?,
            Some(_) => {
                return Err(SandboxError::Config(format!(
                    "{} was replaced in a folder that the sandbox can write. Check it, then apply it with \
                     `sudo kill -HUP {}`; or keep the policy outside that folder",
                    self.path.display(),
                    std::process::id(),
                )));
            }
        };
        let new = loaded.rules.policy();
        let fixed = [
            ("filesystem_policy", new.filesystem_policy != in_force.filesystem_policy),
            ("landlock", new.landlock != in_force.landlock),
            ("process", new.process != in_force.process),
        ];
        match fixed.iter().find(|(_, changed)| *changed) {
            Some((key, _)) => Err(SandboxError::Config(format!(
                "`{key}` is fixed at start, so this change needs a restart"
            ))),
            None => Ok(loaded),
        }
    }
}

fn is_same(file: &File, path: &Path) -> bool {
    let identity = |about: io::Result<fs::Metadata>| about.map(|it| (it.dev(), it.ino())).ok();
    identity(file.metadata()) == identity(fs::symlink_metadata(path))
}

/// Becomes readable when a file beside the policy is saved.
pub(super) struct Saves(Inotify);

impl Saves {
    pub fn include(&mut self, policy: &PolicyFile) -> bool {
        let mut buffer = [0; 4096];
        let mut events = self.0.read_events(&mut buffer).into_iter().flatten();
        events
            .any(|event| event.mask.contains(EventMask::Q_OVERFLOW) || event.name == policy.path.file_name())
    }
}

impl AsFd for Saves {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
