//! `tenuo-agent receipts`

use std::fmt;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::exit::{Failure, OrExit, Outcome, Status};
use super::output::{Format, Output};
use super::progress::Progress;
use crate::proof::store::Store;
use crate::receipts::{self, Archive, ReceiptError, Report, Verification};
use crate::text::{Printable, PrintableJson};
use crate::{keys, paths};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check every signature, link and checkpoint, and name the first bad entry
    Verify {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        output: Output,
    },
    /// Print each entry as it is verified; stop with status 1 at the first bad one
    Export {
        #[command(flatten)]
        source: Source,
        /// How to print each entry
        #[arg(long, value_enum, default_value = "json", ignore_case = true)]
        format: Format,
    },
    /// Move the full segments, and their proofs, to another folder; the log may be in use
    Archive {
        /// The log [default: the one in the state folder]
        #[arg(long, value_name = "FILE")]
        log: Option<PathBuf>,
        /// The archive's folder, usually on another disk; give the same one each time
        #[arg(long, value_name = "DIR")]
        to: PathBuf,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(clap::Args)]
struct Source {
    /// The log; its rotated segments are found beside it [default: the one in the state folder]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// The public key, or its file, that must have signed every entry
    #[arg(long, value_name = "KEY", visible_alias = "key")]
    verify_with: Option<String>,
    /// A copy of a checkpoint, which the log must reach; repeatable
    #[arg(long, value_name = "FILE")]
    checkpoint: Vec<PathBuf>,
    /// Accept a log whose earlier entries were archived, or in which an SDK started new chains
    #[arg(long)]
    partial: bool,
    /// The public key, or its file, of a node that may have signed the proofs; repeatable [default: any]
    #[arg(long, value_name = "KEY")]
    node_key: Vec<String>,
}

impl Source {
    fn verification(self) -> Result<Verification, Failure> {
        let log = self.log.unwrap_or_else(|| receipts::default_log(&paths::state_dir()));
        let (proofs, nodes) = (Store::beside(&log), keys::public_arguments(&self.node_key).or_usage()?);
        Ok(Verification {
            voucher: Some(Arc::new(move |hash| {
                proofs.vouch(hash, Some(&nodes[..]).filter(|it| !it.is_empty()))
            })),
            log,
            signer: self.verify_with.as_deref().map(keys::public_argument).transpose().or_usage()?,
            checkpoints: self.checkpoint,
            partial: self.partial,
        })
    }
}

pub fn run(args: Args) -> Outcome {
    match args.command {
        Command::Verify { source, output } => {
            let mut progress = Progress::new("entries verified", true);
            let report = source.verification()?.run(
                |_, _| (),
                |()| {
                    progress.step();
                    ControlFlow::Continue(())
                },
            );
            drop(progress);
            let report = Shown(report.or_usage()?);
            output.print(&report)?;
            Ok(report.0.valid.into())
        }
        Command::Export { source, format } => export(&source.verification()?, format),
        Command::Archive { log, to, output } => {
            let log = log.unwrap_or_else(|| receipts::default_log(&paths::state_dir()));
            output.print(&archive(&log, &to).or_usage()?)?;
            Ok(Status::Yes)
        }
    }
}

/// Proofs are copied first and deleted last, so that both parts verify wherever this stops.
fn archive(log: &Path, to: &Path) -> Result<Archived, ReceiptError> {
    let archive = Archive::open(log, to)?;
    let (proofs, copies) = (Store::beside(log), Store::beside(&archive.log));
    proofs.copy_to(&copies)?;
    let (bytes, until) = archive.take()?;
    // A log of results lies beside the one whose receipts name the proofs.
    let until = until.filter(|_| !log.to_string_lossy().ends_with(".results.jsonl"));
    let proofs = until.map_or(Ok(0), |until| proofs.prune(&copies, until))?;
    Ok(Archived { segments: archive.segments.len(), bytes, proofs, log: archive.log })
}

#[derive(serde::Serialize)]
struct Archived {
    segments: usize,
    bytes: u64,
    proofs: usize,
    log: PathBuf,
}

impl fmt::Display for Archived {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { segments, bytes, proofs, log } = self;
        if *segments == 0 {
            return write!(f, "The log has no full segment to move.");
        }
        writeln!(f, "Segments moved: {segments} ({} MiB). Proofs moved: {proofs}.", bytes >> 20)?;
        write!(f, "Verify them with --log {}, and what is left with --partial.", Printable(log.display()))
    }
}

fn export(verification: &Verification, format: Format) -> Outcome {
    let mut progress = Progress::new("entries verified", !io::stdout().is_terminal());
    let mut out = BufWriter::new(io::stdout().lock());
    let mut written = Ok(());
    let show = |record: Value| {
        if format == Format::Json { PrintableJson(&record.to_string()).to_string() } else { row(&record) }
    };
    let report = verification.run(
        |place, entry| show(receipts::export(place, entry)),
        |line| {
            written = writeln!(out, "{line}");
            progress.step();
            if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        },
    );
    match written.and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error).or_unknown(),
        _ => {}
    }
    report.or_usage()?.fault.map_or(Ok(Status::Yes), |fault| Err(fault.to_string()).or_exit(Status::No))
}

fn row(record: &Value) -> String {
    let text = |keys: &[&str]| Printable(keys.iter().find_map(|key| record[key].as_str()).unwrap_or("-"));
    let why = match &record["counts"] {
        Value::Null => text(&["reason_code", "decision_code"]).to_string(),
        counts => Printable(counts).to_string(),
    };
    let (time, outcome, sandbox) = (text(&["time"]), text(&["outcome"]), text(&["sandbox_id"]));
    format!("{time}  {outcome:5}  {sandbox}  {}  {}  {why}", text(&["tool", "action"]), text(&["warrant_id"]))
}

#[derive(serde::Serialize)]
struct Shown(Report);

impl fmt::Display for Shown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { entries, allowed, denied, counted_denials, results, checkpoints, .. } = self.0;
        if let Some(fault) = &self.0.fault {
            return write!(f, "invalid: {}\ngood entries before that: {entries}", Printable(fault));
        }
        write!(f, "valid: {entries} entries ({allowed} allowed, {denied} denied, {results} results)")?;
        if counted_denials > 0 {
            write!(f, ", and {counted_denials} more denials in signed counts")?;
        }
        if let Report { proven, unproven, .. } = self.0
            && proven + unproven > 0
        {
            write!(f, "\nallowed under a verified proof: {proven}; exempt or in audit mode: {unproven}")?;
        }
        if let Some(key) = &self.0.signer_key {
            let caveat =
                if self.0.signer_pinned { "" } else { " (the log's own word; pin it with --verify-with)" };
            write!(f, "\nsigned by {key}{caveat}")?;
        }
        if self.0.chain_restarts > 0 {
            write!(f, "\nplaces where a new chain starts: {}", self.0.chain_restarts)?;
        }
        if self.0.torn_tail {
            write!(f, "\nthe last line is unfinished, and was left out")?;
        }
        match checkpoints {
            0 => write!(f, "\nno checkpoint, so a cut tail would not show"),
            _ => write!(f, "\ncheckpoints reached: {checkpoints}"),
        }
    }
}
