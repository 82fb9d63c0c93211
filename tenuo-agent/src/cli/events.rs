//! `events`

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use super::exit::{Failure, OrExit, Outcome, Status};
use super::output::{Format, Output};
use crate::audit::{self, Filter, Log, Reader};
use crate::fence::{self, Fences};
use crate::paths;
use crate::sandbox_id::SandboxId;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Keep printing events as they come
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    output: Output,
}

/// Which events a command is about.
#[derive(clap::Args)]
pub struct Selection {
    /// Only this sandbox's events
    #[arg(long, value_name = "ID")]
    sandbox: Option<SandboxId>,
    /// Only events of the last DURATION, such as `5m` or `2d`
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
}

impl Selection {
    pub fn filter(self) -> Filter {
        let now = chrono::Utc::now().timestamp_millis();
        let since =
            self.since.map(|ago| now.saturating_sub(ago.as_millis().try_into().unwrap_or(i64::MAX)).max(0));
        Filter { sandbox: self.sandbox, since }
    }
}

pub fn run(args: Args) -> Outcome {
    let log = Log::open(&paths::state_dir());
    let mut reader = Reader::new(log.clone(), args.selection.filter());
    let mut stdout = BufWriter::new(io::stdout().lock());
    let mut kernel = Kernel::default();
    loop {
        kernel.collect(&log)?;
        let mut written = Ok(());
        let print = |line: audit::Line| {
            written = match args.output.format {
                Format::Text => writeln!(stdout, "{}", line.event),
                Format::Json => writeln!(stdout, "{}", line.json),
            };
            written.is_ok()
        };
        reader.read(print).or_unknown()?;
        match written.and_then(|()| stdout.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(Status::Yes),
            result => result.or_unknown()?,
        }
        if !args.follow {
            return Ok(Status::Yes);
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// The attempts that the kernel has counted and no agent has collected.
#[derive(Default)]
pub enum Kernel {
    #[default]
    Unopened,
    Open(Box<Fences>),
    Forbidden,
}

impl Kernel {
    pub fn collect(&mut self, log: &Log) -> Result<(), Failure> {
        if let Self::Unopened = self {
            match Fences::open_existing(&paths::pin_dir()) {
                Ok(None) => {}
                Ok(Some(fences)) => {
                    fences.diagnostics()?.flush();
                    *self = Self::Open(Box::new(fences));
                }
                Err(fence::Error::Privilege { .. }) => {
                    tracing::warn!("without root, attempts that only the kernel knows of yet are not shown");
                    *self = Self::Forbidden;
                }
                Err(error) => return Err(error.into()),
            }
        }
        if let Self::Open(fences) = self {
            audit::collect(fences, log).or_unknown()?;
        }
        Ok(())
    }
}
