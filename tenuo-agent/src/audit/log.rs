//! The event files. Each sandbox has its own, so that space is taken back from whoever uses most.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::fcntl::{Flock, FlockArg};

use super::event::Event;
use crate::sandbox_id::SandboxId;

/// The stream of events that name no sandbox. No sandbox id starts with `_`.
const HOST: &str = "_host";
pub(super) const MAX_FILES: u64 = 20_000;
/// At most this many files are begun between two checks of the budget.
const FILE_SLACK: u64 = 200;
/// The number of the file that is being written.
const LIVE: u64 = u64::MAX;
/// Holds two numbers for all writers: how much of the slack was used since the last check, and the budget.
const UNCHECKED: &str = ".unchecked";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot use the event log at {path}; it needs the user who made it (often root), or another TENUO_STATE_DIR"
    )]
    Denied { path: PathBuf, source: io::Error },
    #[error("cannot use the event log at {path}")]
    Io { path: PathBuf, source: io::Error },
    #[error("cannot read OpenShell's log at {path}")]
    Import { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Fence(#[from] crate::fence::Error),
}

impl Error {
    pub(super) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| match source.kind() {
            io::ErrorKind::PermissionDenied => Self::Denied { path: path.into(), source },
            _ => Self::Io { path: path.into(), source },
        }
    }
}

/// The log of one state folder. Several processes may append at once.
#[derive(Clone, Debug)]
pub struct Log {
    dir: PathBuf,
    /// `None` goes by the budget that the agent last set.
    budget: Option<u64>,
}

/// One file. `ID.jsonl` is the one being written, and `ID@N.jsonl` are the earlier ones.
#[derive(Debug)]
pub(super) struct Segment {
    pub path: PathBuf,
    pub identity: Identity,
    pub size: u64,
    modified_ms: i64,
    number: u64,
}

/// What a file keeps when it is rotated. An inode alone would not do: a deleted file's is soon used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Identity(u64, Option<SystemTime>);

impl Identity {
    fn of(file: &fs::Metadata) -> Self {
        Self(file.ino(), file.created().ok())
    }
}

impl Segment {
    /// Whether it may hold an event of this time or later. File times come from a coarser clock.
    pub fn may_reach(&self, time: i64) -> bool {
        self.modified_ms + 1000 >= time
    }
}

impl Log {
    pub const DEFAULT_BUDGET: u64 = 1 << 30;

    /// Nothing is made until the first event is appended.
    pub fn open(state_dir: &Path) -> Self {
        Self { dir: state_dir.join("events"), budget: None }
    }

    /// Sets how many bytes the files may take together, for every process that writes them.
    pub fn with_budget(self, budget: u64) -> Self {
        let log = Self { budget: Some(budget), ..self };
        // With no folder there is nothing to lose yet. Each append tries again.
        let _ = log.store(&BTreeMap::new());
        log
    }

    /// The sandboxes that have events.
    pub fn sandboxes(&self) -> Vec<SandboxId> {
        self.streams().unwrap_or_default().keys().filter_map(|name| name.parse().ok()).collect()
    }

    pub fn append(&self, event: Event) -> Result<(), Error> {
        self.append_all(&[event])
    }

    pub fn append_all(&self, events: &[Event]) -> Result<(), Error> {
        let mut lines = BTreeMap::<String, Vec<u8>>::new();
        for event in events {
            let lines = lines.entry(stream_of(event)).or_default();
            serde_json::to_writer(&mut *lines, event)
                .map_err(io::Error::from)
                .map_err(Error::at(&self.dir))?;
            lines.push(b'\n');
        }
        if lines.is_empty() {
            return Ok(());
        }
        let made = fs::DirBuilder::new().recursive(true).mode(0o750).create(&self.dir);
        made.and_then(|()| self.store(&lines)).map_err(Error::at(&self.dir))
    }

    /// Appends each stream's lines, and keeps the folder within the budget.
    fn store(&self, lines: &BTreeMap<String, Vec<u8>>) -> io::Result<()> {
        let _lock = self.lock(FlockArg::LockExclusive)?;
        let mut options = OpenOptions::new();
        let shared =
            options.read(true).write(true).create(true).mode(0o640).open(self.dir.join(UNCHECKED))?;
        let number = |at| {
            let mut bytes = [0; 8];
            shared.read_exact_at(&mut bytes, at).ok().map(|()| u64::from_le_bytes(bytes))
        };
        let budget = self.budget.or_else(|| number(8).filter(|&it| it > 0)).unwrap_or(Self::DEFAULT_BUDGET);
        // The room that a check leaves free for what is written before the next.
        let slack = budget / 1024;
        let mut unchecked = number(0).unwrap_or(u64::MAX);
        for (stream, lines) in lines {
            let is_new = self.write(stream, lines, (budget / 256).max(4096))?;
            let used = lines.len() as u64 + 1 + u64::from(is_new) * slack.div_ceil(FILE_SLACK);
            unchecked = unchecked.saturating_add(used);
        }
        if unchecked > slack {
            self.trim(budget - slack)?;
            unchecked = 0;
        }
        shared.write_all_at([unchecked, budget].map(u64::to_le_bytes).as_flattened(), 0)
    }

    /// Leaves out the events whose uid is in the log.
    pub(super) fn without_known(&self, events: Vec<Event>) -> Result<Vec<Event>, Error> {
        let since = events.iter().map(|event| event.time).min().unwrap_or_default();
        let mut missing: HashMap<_, _> =
            events.iter().map(|event| (&event.metadata.uid, stream_of(event))).collect();
        for (stream, segments) in self.snapshot().map_err(Error::at(&self.dir))? {
            if !missing.values().any(|wanted| *wanted == stream) {
                continue;
            }
            for segment in segments.iter().filter(|segment| segment.may_reach(since)) {
                let Some(file) = self.open_segment(segment).map_err(Error::at(&segment.path))? else {
                    continue;
                };
                for line in BufReader::new(file).split(b'\n') {
                    if let Ok(known) =
                        serde_json::from_slice::<Event>(&line.map_err(Error::at(&segment.path))?)
                    {
                        missing.remove(&known.metadata.uid);
                    }
                }
            }
        }
        Ok(events.iter().filter(|event| missing.contains_key(&event.metadata.uid)).cloned().collect())
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    /// The files of each stream, oldest first, at a moment when none is being rotated.
    pub(super) fn snapshot(&self) -> io::Result<BTreeMap<String, Vec<Segment>>> {
        match self.lock(FlockArg::LockShared) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(BTreeMap::new()),
            lock => lock.and_then(|_lock| self.streams()),
        }
    }

    /// Opens a file that may have been rotated since it was listed; `None` if it was deleted.
    pub(super) fn open_segment(&self, segment: &Segment) -> io::Result<Option<File>> {
        let open = |path: &Path| match File::open(path) {
            Ok(file) => Ok((Identity::of(&file.metadata()?) == segment.identity).then_some(file)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        };
        if let Some(file) = open(&segment.path)? {
            return Ok(Some(file));
        }
        let mut listed = self.snapshot()?.into_values().flatten();
        listed.find(|moved| moved.identity == segment.identity).map_or(Ok(None), |moved| open(&moved.path))
    }

    fn lock(&self, kind: FlockArg) -> io::Result<Flock<File>> {
        Ok(Flock::lock(File::open(&self.dir)?, kind).map_err(|(_, errno)| errno)?)
    }

    /// The caller holds the lock.
    fn streams(&self) -> io::Result<BTreeMap<String, Vec<Segment>>> {
        let mut streams = BTreeMap::<_, Vec<Segment>>::new();
        self.each_file(|stream, segment| streams.entry(stream.into()).or_default().push(segment))?;
        streams.values_mut().for_each(|segments| segments.sort_by_key(|segment| segment.number));
        Ok(streams)
    }

    /// Shows each file with its stream. There is one for each sandbox that there has been.
    fn each_file(&self, mut see: impl FnMut(&str, Segment)) -> io::Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            let name = entry.file_name();
            let (Some(stem), Ok(file)) =
                (name.to_str().and_then(|name| name.strip_suffix(".jsonl")), entry.metadata())
            else {
                continue;
            };
            let (stream, number) =
                stem.split_once('@').map_or((stem, LIVE), |(id, n)| (id, n.parse().unwrap_or(0)));
            let modified_ms = file.mtime() * 1000 + file.mtime_nsec() / 1_000_000;
            let (path, identity) = (entry.path(), Identity::of(&file));
            see(stream, Segment { path, identity, size: file.size(), modified_ms, number });
        }
        Ok(())
    }

    /// Appends whole lines or nothing. Says whether it began a file.
    fn write(&self, stream: &str, lines: &[u8], segment_size: u64) -> io::Result<bool> {
        let path = self.dir.join(format!("{stream}.jsonl"));
        let mut file = OpenOptions::new().read(true).append(true).create(true).mode(0o640).open(&path)?;
        let size = file.metadata()?.len();
        let mut last = *b"\n";
        if size > 0 {
            file.read_exact_at(&mut last, size - 1)?;
        }
        // A crash may have left half a line, which must not spoil the next.
        let start: &[u8] = if last == *b"\n" { b"" } else { b"\n" };
        if let Err(error) = file.write_all(start).and_then(|()| file.write_all(lines)) {
            file.set_len(size)?;
            return Err(error);
        }
        if size + lines.len() as u64 >= segment_size {
            let mut number = 1;
            self.each_file(|name, earlier| {
                if name == stream && earlier.number != LIVE {
                    number = number.max(earlier.number + 1);
                }
            })?;
            fs::rename(&path, self.dir.join(format!("{stream}@{number}.jsonl")))?;
        }
        Ok(size == 0)
    }

    /// Deletes the oldest files of the largest streams until the rest fit in `room` bytes.
    fn trim(&self, room: u64) -> io::Result<()> {
        let size = |segments: &[Segment]| segments.iter().map(|segment| segment.size).sum::<u64>();
        let most_files = MAX_FILES - FILE_SLACK;
        // Counted first, so that a writer within its budget needs no memory for a list.
        let (mut bytes, mut files) = (0, 0);
        self.each_file(|_, segment| (bytes, files) = (bytes + segment.size, files + 1))?;
        if bytes <= room && files <= most_files {
            return Ok(());
        }
        let mut streams: Vec<_> = self.streams()?.into_values().collect();
        while bytes > room || files > most_files {
            let left = streams.iter_mut().filter(|segments| !segments.is_empty());
            let victim = if bytes > room {
                left.max_by_key(|segments| size(segments))
            } else {
                left.min_by_key(|segments| segments[0].modified_ms)
            };
            let Some(oldest) = victim.map(|segments| segments.remove(0)) else { break };
            fs::remove_file(oldest.path)?;
            (bytes, files) = (bytes - oldest.size, files - 1);
        }
        Ok(())
    }
}

/// An event may come from a less trusted process, so its sandbox id is checked before it names a file.
fn stream_of(event: &Event) -> String {
    event.sandbox().and_then(|id| id.parse::<SandboxId>().ok()).map_or(HOST.into(), |id| id.to_string())
}
