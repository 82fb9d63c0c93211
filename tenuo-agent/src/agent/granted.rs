//! The files that the confined child is tied to. It cannot open one that takes the place of another.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Config;
use super::confined::SYSTEM_FILES;
use crate::userfile::folder_of;

/// As they were before the child started.
pub struct Granted {
    policy_folder: Option<Known>,
    system: Vec<Known>,
}

struct Known(PathBuf, Option<(u64, u64)>);

impl Granted {
    pub fn now(config: &Config) -> Self {
        let policy = config.middleware.as_ref().and_then(|options| options.policy.as_deref());
        let system = SYSTEM_FILES.iter().map(|path| Known::now(path.as_ref())).collect();
        Self { policy_folder: policy.map(|path| Known::now(folder_of(path))), system }
    }

    /// One that only a new child would see. The system's files matter only to a child that `has_problem`.
    pub fn replaced(&self, has_problem: bool) -> Option<&Path> {
        let mut all = self.policy_folder.iter().chain(self.system.iter().filter(|_| has_problem));
        all.find(|Known(path, was)| identity(path).is_some_and(|is| Some(is) != *was)).map(|known| &*known.0)
    }
}

impl Known {
    fn now(path: &Path) -> Self {
        Self(path.into(), identity(path))
    }
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}
