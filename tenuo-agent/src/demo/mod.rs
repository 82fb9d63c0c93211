//! The whole story on one machine. It runs this program's own commands and reports what they did.

mod host;
pub mod probe;
pub mod server;
mod stage;
mod story;

use std::fmt;

use serde::Serialize;

pub use self::stage::Stage;
pub use self::story::tell;
use crate::text::Printable;

/// Why the demo could not go on.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// One attempt, and what came of it.
#[derive(Clone, Debug, Serialize)]
pub struct Line {
    pub chapter: &'static str,
    pub attempt: String,
    pub observed: String,
    pub as_expected: bool,
    /// Lines from a log that bear it out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub evidence: Vec<String>,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.as_expected { "ok" } else { "UNEXPECTED" };
        write!(f, "  {mark}  {:<52}  {}", self.attempt, Printable(&self.observed))?;
        self.evidence.iter().try_for_each(|line| write!(f, "\n        {}", Printable(line)))
    }
}
