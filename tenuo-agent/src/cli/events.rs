//! `events`

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use super::exit::{Failure, OrExit, Outcome, Status};
use super::input;
use super::output::{Format, Output};
use super::progress::Progress;
use crate::audit::{self, Filter, Import, Line, Log, Reader};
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
    /// Only this sandbox's events. While it runs under the agent, its name will do
    #[arg(long, value_name = "ID")]
    sandbox: Option<SandboxId>,
    /// Only events of the last DURATION, such as `5m` or `2d`
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// Also read OpenShell's OCSF events: a JSONL file, a folder of them, a supervisor's stderr, or `-`
    #[arg(long, value_name = "PATH", num_args = 1..)]
    openshell_log: Vec<PathBuf>,
}

pub fn run(args: Args) -> Outcome {
    let mut source = Source::open(args.selection, args.follow)?;
    let mut stdout = BufWriter::new(io::stdout().lock());
    // Events on a terminal are their own progress, also when they get there through a pipe.
    let to_file =
        nix::sys::stat::fstat(io::stdout()).is_ok_and(|stat| stat.st_mode & libc::S_IFMT != libc::S_IFIFO);
    let wants_progress = to_file && !io::stdout().is_terminal();
    loop {
        let mut written = Ok(());
        source.read(wants_progress, |line| {
            written = match args.output.format {
                Format::Text => writeln!(stdout, "{}", line.event),
                Format::Json => writeln!(stdout, "{}", crate::text::PrintableJson(&line.json)),
            };
            written.is_ok()
        })?;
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

/// The selected events: those in the log, those still in the kernel, and OpenShell's.
pub struct Source {
    pub filter: Filter,
    pub reader: Reader,
    log: Log,
    kernel: Kernel,
    /// Whether the user has had an event, or been told why not.
    is_explained: bool,
}

impl Source {
    pub fn open(selection: Selection, follow: bool) -> Result<Self, Failure> {
        let now = chrono::Utc::now().timestamp_millis();
        let start = |ago: Duration| now.saturating_sub(ago.as_millis().try_into().unwrap_or(i64::MAX)).max(0);
        let log = Log::open(&paths::state_dir());
        let find = |id| input::sandbox(id, &input::agent_status());
        let filter = Filter { sandbox: selection.sandbox.map(find), since: selection.since.map(start) };
        let import = Import::open(selection.openshell_log, follow).or_usage()?;
        let reader = Reader::new(log.clone(), filter.clone()).with_import(import);
        Ok(Self { filter, reader, log, kernel: Kernel::default(), is_explained: follow })
    }

    /// Hands over each event that is new since the last call, until `each` says to stop.
    pub fn read(&mut self, wants_progress: bool, mut each: impl FnMut(Line) -> bool) -> Result<(), Failure> {
        self.kernel.collect(&self.log)?;
        let (mut progress, damaged) = (Progress::new("events read", wants_progress), self.reader.damaged());
        let result = self.reader.read(|line| {
            self.is_explained = true;
            progress.step();
            each(line)
        });
        drop(progress);
        if self.reader.damaged() > damaged {
            tracing::warn!("damaged lines were skipped: {}", self.reader.damaged() - damaged);
        }
        if result.is_ok() && !std::mem::replace(&mut self.is_explained, true) {
            self.explain_silence();
        }
        let status =
            if matches!(result, Err(audit::Error::Import { .. })) { Status::Usage } else { Status::Unknown };
        result.or_exit(status)
    }

    /// A misspelt id or the wrong state folder must not look like a clean record.
    fn explain_silence(&self) {
        const LISTED: usize = 10;
        let (known, dir) = (self.log.sandboxes(), paths::state_dir());
        match &self.filter.sandbox {
            _ if known.is_empty() => tracing::warn!("no sandbox has any event in {}", dir.display()),
            Some(id) if !known.contains(id) => {
                let some: Vec<_> = known.iter().take(LISTED).map(SandboxId::as_str).collect();
                tracing::warn!(
                    "{id} has no event in {}; check the id. Among those that do: {}",
                    dir.display(),
                    some.join(", ")
                );
            }
            _ => {}
        }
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
