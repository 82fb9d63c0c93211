//! Results on stdout, as text or JSON.

use std::fmt::{self, Display};
use std::fs;
use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;

use super::exit::{Failure, OrExit};
use crate::text::{Printable, PrintableJson};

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
            Format::Json => line(PrintableJson(&serde_json::to_string_pretty(result).or_unknown()?)),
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

/// Refuses an `--out` that names anything but a new or empty file, or an earlier `what`. A link is refused too,
/// since it would be replaced itself, and may be `/dev/stdout`.
pub fn check_replaceable(path: &Path, what: &str, is_one: impl FnOnce() -> bool) -> Result<(), Failure> {
    match fs::symlink_metadata(path) {
        Ok(found) if !found.is_file() || (found.len() > 0 && !is_one()) => {
            Err(format!("{} exists and is not a plain file with {what}; choose another name", path.display()))
                .or_usage()
        }
        _ => Ok(()),
    }
}

/// Aligned columns of text that may come from a sandbox.
pub struct Table<const N: usize>(Vec<[String; N]>);

impl<const N: usize> Table<N> {
    pub fn new(headings: [&str; N]) -> Self {
        Self(vec![headings.map(String::from)])
    }

    pub fn row(&mut self, cells: [&dyn Display; N]) {
        self.0.push(cells.map(|cell| Printable(cell).to_string()));
    }
}

impl<const N: usize> Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widest = |column: usize| self.0.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: [usize; N] = std::array::from_fn(widest);
        let lines = self.0.iter().map(|row| {
            let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
            cells.collect::<String>().trim_end().to_owned()
        });
        f.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}
