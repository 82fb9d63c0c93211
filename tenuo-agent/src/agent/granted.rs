//! The files that the confined child is tied to. It cannot open one that takes the place of another.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::Config;
use super::child::Health;
use super::confined::SYSTEM_FILES;
use crate::userfile::folder_of;

const LOOK: Duration = Duration::from_secs(1);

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

    /// Waits for one that only a new child would see, and until a new child could start. Till then the old
    /// one keeps the last good policy in force.
    pub async fn replacement(
        &self,
        config: &Config,
        state_dir: &Path,
        health: &watch::Sender<Health>,
    ) -> PathBuf {
        loop {
            sleep(LOOK).await;
            let Some(path) = self.replaced(health.borrow().problem.is_some()) else { continue };
            let (config, state_dir) = (config.clone(), state_dir.to_owned());
            if let Ok(true) = spawn_blocking(move || config.check(&state_dir).is_ok()).await {
                return path.into();
            }
        }
    }

    /// The system's files matter only to a child that `has_problem`.
    fn replaced(&self, has_problem: bool) -> Option<&Path> {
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
