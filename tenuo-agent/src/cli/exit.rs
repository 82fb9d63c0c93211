//! Exit statuses, and how an error is shown.

use std::error::Error;
use std::io::Write;
use std::process::ExitCode;

use crate::text::Printable;

/// What a command tells its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Yes,
    /// Not ready, open, denied or invalid.
    No,
    /// Bad usage or configuration.
    Usage,
    /// The command could not find out.
    Unknown,
    /// The status of a command that was run for the user.
    Child(u8),
}

impl From<bool> for Status {
    fn from(yes: bool) -> Self {
        if yes { Self::Yes } else { Self::No }
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(match status {
            Status::Yes => 0,
            Status::No => 1,
            Status::Usage => 2,
            Status::Unknown => 3,
            Status::Child(code) => code,
        })
    }
}

/// The result of a command.
pub type Outcome = Result<Status, Failure>;

/// An error that ends a command, with the status that it ends with.
#[derive(Debug)]
pub struct Failure {
    status: Status,
    error: Box<dyn Error + Send + Sync>,
}

impl Failure {
    pub fn new(status: Status, error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self { status, error: error.into() }
    }
}

/// Says which exit status an error stands for.
pub trait OrExit<T>: Sized {
    fn or_exit(self, status: Status) -> Result<T, Failure>;

    fn or_usage(self) -> Result<T, Failure> {
        self.or_exit(Status::Usage)
    }

    fn or_unknown(self) -> Result<T, Failure> {
        self.or_exit(Status::Unknown)
    }
}

impl<T, E: Into<Box<dyn Error + Send + Sync>>> OrExit<T> for Result<T, E> {
    fn or_exit(self, status: Status) -> Result<T, Failure> {
        self.map_err(|error| Failure::new(status, error))
    }
}

/// Prints a failure with its causes, and gives the process's exit code.
pub fn finish(outcome: Outcome) -> ExitCode {
    match outcome {
        Ok(status) => status.into(),
        Err(Failure { status, error }) => {
            let mut stderr = std::io::stderr().lock();
            let mut label = "error:";
            for cause in std::iter::successors(Some(&*error as &dyn Error), |&e| e.source()) {
                for line in cause.to_string().lines() {
                    // With stderr gone, the exit status is all that is left to report with.
                    let _ = writeln!(stderr, "{label} {}", Printable(line));
                    label = "   ";
                }
                label = "  because:";
            }
            status.into()
        }
    }
}
