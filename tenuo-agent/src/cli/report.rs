//! `report`

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::events::{Selection, Source};
use super::exit::{OrExit, Outcome, Status};
use super::output::Output;
use crate::audit::{Report, Totals};
use crate::text::Printable;
use crate::userfile;

#[derive(clap::Args)]
pub struct Args {
    /// The page to write
    #[arg(long, short, value_name = "FILE.html")]
    out: PathBuf,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Outcome {
    // A slip of the hand must not replace the log that is being read, or a device.
    let is_page = args
        .out
        .extension()
        .is_some_and(|ending| ["html", "htm"].iter().any(|it| ending.eq_ignore_ascii_case(it)));
    if !is_page {
        return Err(format!("{} does not end in .html, as --out must", args.out.display())).or_usage();
    }
    let mut source = Source::open(args.selection, false)?;
    let mut report = Report::default();
    source.read(true, |line| {
        report.add(&line.event);
        true
    })?;
    let damaged_lines = source.reader.damaged();
    userfile::replace(&args.out, report.html(&source.filter, damaged_lines).as_bytes(), 0o644).or_usage()?;
    args.output.print(&Written {
        out: args.out.display().to_string(),
        totals: report.totals,
        damaged_lines,
    })?;
    Ok(Status::Yes)
}

#[derive(Serialize)]
struct Written {
    out: String,
    #[serde(flatten)]
    totals: Totals,
    damaged_lines: u64,
}

impl fmt::Display for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Totals { fenced, denied, audited, allowed, findings } = self.totals;
        writeln!(f, "Wrote {}", Printable(&self.out))?;
        write!(
            f,
            "stopped by the fence: {fenced}, denied by policy: {denied}, let through in audit mode: {audited}, "
        )?;
        write!(f, "allowed: {allowed}, findings: {findings}")
    }
}
