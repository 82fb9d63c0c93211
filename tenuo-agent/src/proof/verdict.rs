//! The answer to "can traffic go around the check?"

use std::fmt;

use serde::{Deserialize, Serialize};

/// Ordered from best to worst, so the verdict of several parts is their `max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Closed,
    /// Something could not be checked.
    Unknown,
    Open,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
