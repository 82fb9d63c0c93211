//! The event files. Each sandbox has its own, so that space is taken back from whoever uses most.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{Flock, FlockArg};

use super::event::Event;
use crate::sandbox_id::SandboxId;

/// The stream of events that name no sandbox. No sandbox id starts with `_`.
const HOST: &str = "_host";
const MAX_FILES: usize = 20_000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot use the event log at {path}; it needs the user who made it (often root), or another TENUO_STATE_DIR"
    )]
    Denied { path: PathBuf, source: io::Error },
    #[error("cannot use the event log at {path}")]
    Io { path: PathBuf, source: io::Error },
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
    budget: u64,
}

/// One file. `ID.jsonl` is the one being written, and `ID@N.jsonl` are the earlier ones.
#[derive(Debug)]
pub(super) struct Segment {
    pub path: PathBuf,
    pub inode: u64,
    pub size: u64,
    pub modified_ms: i64,
    number: u64,
}

impl Log {
    pub const DEFAULT_BUDGET: u64 = 1 << 30;

    /// Nothing is made until the first event is appended.
    pub fn open(state_dir: &Path) -> Self {
        Self { dir: state_dir.join("events"), budget: Self::DEFAULT_BUDGET }
    }

    /// Sets how many bytes the files may take together.
    pub fn with_budget(self, budget: u64) -> Self {
        Self { budget, ..self }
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
        let write = || {
            fs::DirBuilder::new().recursive(true).mode(0o750).create(&self.dir)?;
            let _lock =
                Flock::lock(File::open(&self.dir)?, FlockArg::LockExclusive).map_err(|(_, errno)| errno)?;
            let mut is_due = false;
            for (stream, lines) in &lines {
                is_due |= self.write(stream, lines)?;
            }
            if is_due { self.trim() } else { Ok(()) }
        };
        write().map_err(Error::at(&self.dir))
    }

    /// Leaves out the events whose uid is in the log.
    pub(super) fn without_known(&self, events: Vec<Event>) -> Result<Vec<Event>, Error> {
        let since = events.iter().map(|event| event.time).min().unwrap_or_default();
        let mut missing: HashMap<_, _> =
            events.iter().map(|event| (&event.metadata.uid, stream_of(event))).collect();
        for (stream, segments) in self.streams().map_err(Error::at(&self.dir))? {
            if !missing.values().any(|wanted| *wanted == stream) {
                continue;
            }
            // File times come from a coarser clock than events' do.
            for segment in segments.iter().filter(|segment| segment.modified_ms + 1000 >= since) {
                let file = File::open(&segment.path).map_err(Error::at(&segment.path))?;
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

    /// The files of each stream, oldest first.
    pub(super) fn streams(&self) -> io::Result<BTreeMap<String, Vec<Segment>>> {
        let mut streams = BTreeMap::<_, Vec<Segment>>::new();
        let entries = match fs::read_dir(&self.dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(streams),
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            let name = entry.file_name();
            let (Some(stem), Ok(file)) =
                (name.to_str().and_then(|name| name.strip_suffix(".jsonl")), entry.metadata())
            else {
                continue;
            };
            let (stream, number) =
                stem.split_once('@').map_or((stem, u64::MAX), |(id, n)| (id, n.parse().unwrap_or(0)));
            let modified_ms = file.mtime() * 1000 + file.mtime_nsec() / 1_000_000;
            let segment =
                Segment { path: entry.path(), inode: file.ino(), size: file.size(), modified_ms, number };
            streams.entry(stream.into()).or_default().push(segment);
        }
        streams.values_mut().for_each(|segments| segments.sort_by_key(|segment| segment.number));
        Ok(streams)
    }

    /// Appends whole lines or nothing. Says whether it is time to check the budget.
    fn write(&self, stream: &str, lines: &[u8]) -> io::Result<bool> {
        let segment_size = (self.budget / 256).max(4096);
        let path = self.dir.join(format!("{stream}.jsonl"));
        let mut file = OpenOptions::new().read(true).append(true).create(true).mode(0o640).open(&path)?;
        let size = file.metadata()?.len();
        let mut last = [b'\n'];
        if size > 0 {
            file.read_exact_at(&mut last, size - 1)?;
        }
        // A crash may have left half a line, which must not spoil the next.
        let start: &[u8] = if last == [b'\n'] { b"" } else { b"\n" };
        if let Err(error) = file.write_all(start).and_then(|()| file.write_all(lines)) {
            file.set_len(size)?;
            return Err(error);
        }
        let new_size = size + lines.len() as u64;
        if new_size >= segment_size {
            let earlier = self.streams()?.remove(stream).unwrap_or_default();
            let number = earlier.iter().rev().nth(1).map_or(1, |segment| segment.number + 1);
            fs::rename(&path, self.dir.join(format!("{stream}@{number}.jsonl")))?;
        }
        let step = segment_size / 16;
        Ok(size == 0 || size / step != new_size / step)
    }

    /// Deletes the oldest files of the largest streams until the rest fit the budget.
    fn trim(&self) -> io::Result<()> {
        let size = |segments: &[Segment]| segments.iter().map(|segment| segment.size).sum::<u64>();
        let mut streams: Vec<_> = self.streams()?.into_values().collect();
        let mut bytes: u64 = streams.iter().map(|segments| size(segments)).sum();
        let mut files: usize = streams.iter().map(Vec::len).sum();
        while bytes > self.budget || files > MAX_FILES {
            let left = streams.iter_mut().filter(|segments| !segments.is_empty());
            let victim = if bytes > self.budget {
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
