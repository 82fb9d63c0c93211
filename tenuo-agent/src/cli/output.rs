//! Results on stdout, as text or JSON.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use super::exit::{Failure, OrExit};

/// The `--format` flag of every command that reports.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Output {
    /// How to print the result
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub format: Format,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

impl Output {
    /// Prints a result that has both forms. Its text form carries no final newline.
    pub fn print(self, result: &(impl Serialize + Display)) -> Result<(), Failure> {
        match self.format {
            Format::Text => line(result),
            Format::Json => line(serde_json::to_string_pretty(result).or_unknown()?),
        }
    }
}

/// Prints one line. A reader that has gone away, as `head` does, is not an error.
pub fn line(text: impl Display) -> Result<(), Failure> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.or_unknown(),
    }
}
