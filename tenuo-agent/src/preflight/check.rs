//! The result of trying one feature.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub status: Status,
    /// What was observed.
    pub detail: String,
    /// What to do about it. Absent when the check passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

/// Ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Pass,
    /// Works, with a loss.
    Warn,
    /// Could not be tried.
    Unknown,
    Fail,
}

impl Check {
    pub(super) fn pass(name: &str, detail: impl Display) -> Self {
        Self { name: name.into(), status: Status::Pass, detail: detail.to_string(), remedy: None }
    }

    pub(super) fn not(status: Status, name: &str, detail: impl Display, remedy: impl Display) -> Self {
        Self { status, remedy: Some(remedy.to_string()), ..Self::pass(name, detail) }
    }

    pub(super) fn fail(name: &str, detail: impl Display, remedy: impl Display) -> Self {
        Self::not(Status::Fail, name, detail, remedy)
    }

    pub(super) fn needs_root(name: &str) -> Self {
        Self::not(Status::Unknown, name, "cannot be tried without root", "run `sudo tenuo-agent preflight`")
    }

    pub(super) fn of(name: &str, trial: Trial<impl Display>, remedy: &str) -> Self {
        match trial {
            Ok(detail) => Self::pass(name, detail),
            Err(problem) => Self::fail(name, problem, remedy),
        }
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pass => "pass",
            Self::Warn => "warn",
            Self::Unknown => "unknown",
            Self::Fail => "FAIL",
        })
    }
}

/// An attempt whose error names the step that failed.
pub(super) type Trial<T = ()> = Result<T, String>;

pub(super) trait Step<T> {
    fn step(self, what: &str) -> Trial<T>;
}

impl<T, E: Display> Step<T> for Result<T, E> {
    fn step(self, what: &str) -> Trial<T> {
        self.map_err(|error| format!("cannot {what}: {error}"))
    }
}

pub(super) fn require(holds: bool, otherwise: &str) -> Trial {
    holds.ok_or_else(|| otherwise.into())
}

/// Runs `trial` on a thread that then ends, and takes its Landlock domain and seccomp filters along.
pub(super) fn on_own_thread<T: Send>(trial: impl FnOnce() -> Trial<T> + Send) -> Trial<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, trial).step("start a thread")?;
        thread.join().unwrap_or_else(|_| Err("the probe crashed".into()))
    })
}
