use std::error::Error;
use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// Why a sandbox, or a command in one, did not start. It is text, since it passes between processes.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub enum SandboxError {
    /// The policy or a flag is wrong.
    #[error("{0}")]
    Config(String),
    /// The host refused a step.
    #[error("{0}")]
    Host(String),
    #[error("{0}")]
    CommandNotFound(String),
    #[error("{0}")]
    CommandNotRunnable(String),
}

pub(super) type Result<T, E = SandboxError> = std::result::Result<T, E>;

impl SandboxError {
    pub(super) fn config(error: impl Error + 'static) -> Self {
        Self::Config(causes(&error))
    }
}

/// Names the step that failed.
pub(super) trait Step<T> {
    fn step(self, what: impl Display) -> Result<T>;
}

impl<T, E: Error + 'static> Step<T> for Result<T, E> {
    fn step(self, what: impl Display) -> Result<T> {
        self.map_err(|error| SandboxError::Host(format!("cannot {what}: {}", causes(&error))))
    }
}

fn causes(error: &(dyn Error + 'static)) -> String {
    crate::text::error_chain(error).0
}
