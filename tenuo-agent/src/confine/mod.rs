//! Takes a process's privileges away for good: its user, its capabilities, its files and system calls.

mod files;
pub mod syscalls;
mod user;

use std::io;
use std::path::PathBuf;

pub use files::{Access, Grant, MIN_LANDLOCK_ABI, scopes_signals};
pub use syscalls::Profile;
pub use user::User;

/// What a process may still do.
#[derive(Clone, Debug)]
pub struct Confinement {
    pub user: User,
    /// Every other path is refused. Descriptors that are already open keep working.
    pub grants: Vec<Grant>,
    pub profile: Profile,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfineError {
    #[error("cannot become user {} without capabilities", .0.uid)]
    User(User, #[source] io::Error),
    #[error("cannot open {path} to give access to it")]
    Grant { path: PathBuf, source: io::Error },
    #[error("cannot enforce Landlock ABI {MIN_LANDLOCK_ABI}; `tenuo-agent preflight` says what is missing")]
    Landlock(#[from] landlock::RulesetError),
    #[error("cannot install the seccomp filter; `tenuo-agent preflight` says what is missing")]
    Seccomp(#[from] seccompiler::Error),
}

impl Confinement {
    /// Confines the calling thread and whatever it starts, so call it as root, before starting threads.
    ///
    /// It clears the parent-death signal. After an error the process is partly confined, and must exit.
    pub fn apply(&self) -> Result<(), ConfineError> {
        let ruleset = files::ruleset(&self.grants)?;
        self.user.assume().map_err(|error| ConfineError::User(self.user, error))?;
        ruleset.restrict_self()?;
        Ok(self.profile.install()?)
    }
}
