//! Reads OpenShell's logs where they are: files, folders of them, and pipes.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet, VecDeque};
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};

use super::event::Event;
use super::lines::Lines;
use super::log::Error;
use super::openshell::{self, Parsed};
use super::read::Line;
use crate::text::{Printable, error_chain};

/// How the supervisor's files start: `.DATE.log` or `.DATE.jsonl` follows.
const FILE_PREFIX: &str = "openshell-ocsf";
const HINT: &str =
    "OpenShell writes JSON once its setting `ocsf_json_enabled` is true, and on 0.0.x only to /var/log";

/// Some of OpenShell's logs.
#[derive(Default)]
pub struct Import {
    paths: Vec<PathBuf>,
    follow: bool,
    /// By device and inode, which no other file can get while we hold this one open.
    feeds: BTreeMap<(u64, u64), Feed>,
    seen: Seen,
}

impl Import {
    /// `-` stands for stdin. With `follow`, reading waits for nothing, and later files are picked up.
    pub fn open(paths: Vec<PathBuf>, follow: bool) -> Result<Self, Error> {
        let mut import = Self { follow, ..Self::default() };
        for path in &paths {
            if import.scan(path).map_err(failed(path))? == 0 && !follow {
                return Err(failed(path)(io::Error::other(format!(
                    "it holds no {FILE_PREFIX}.* file in plain UTF-8; unpack any that is compressed. {HINT}"
                ))));
            }
        }
        Ok(Self { paths, ..import })
    }

    pub(super) fn feeds(&mut self) -> Result<(impl Iterator<Item = &mut Feed>, &mut Seen), Error> {
        if self.follow {
            // A file that has left its path is read once more, and then let go.
            self.feeds.retain(|_, feed| std::mem::take(&mut feed.is_listed) || feed.is_pipe());
            for path in self.paths.clone() {
                match self.scan(&path) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    result => drop(result.map_err(failed(&path))?),
                }
            }
        }
        Ok((self.feeds.values_mut(), &mut self.seen))
    }

    /// Opens what is new at `path`, and says how many readable files are there.
    fn scan(&mut self, path: &Path) -> io::Result<usize> {
        if path == "-" {
            let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
            return self.add(path, &stdin.metadata()?, || Ok(stdin)).map(|_| 1);
        }
        let found = fs::metadata(path)?;
        if !found.is_dir() {
            return self.add(path, &found, || File::open(path)).map(|_| 1);
        }
        let mut files = 0;
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            // A sandbox may be able to write here, so its links and pipes are passed over.
            if entry.file_name().to_string_lossy().starts_with(FILE_PREFIX) && entry.file_type()?.is_file() {
                let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
                let open = || OpenOptions::new().read(true).custom_flags(flags).open(entry.path());
                let feed = self.add(&entry.path(), &entry.metadata()?, open)?;
                feed.is_named = false;
                files += usize::from(!feed.starts_unreadably());
            }
        }
        Ok(files)
    }

    fn add(
        &mut self,
        path: &Path,
        found: &fs::Metadata,
        open: impl FnOnce() -> io::Result<File>,
    ) -> io::Result<&mut Feed> {
        match self.feeds.entry((found.dev(), found.ino())) {
            Entry::Occupied(known) => {
                let feed = known.into_mut();
                feed.is_listed = true;
                feed.rewind_if_cut(found.size()).map(|()| feed)
            }
            Entry::Vacant(place) => {
                let lines = Lines::new(BufReader::new(open()?));
                let input = if found.is_file() { Input::File(lines) } else { Input::Pipe(pump(lines)?) };
                let (path, follow) = (path.into(), self.follow);
                Ok(place.insert(Feed {
                    path,
                    input,
                    follow,
                    is_named: true,
                    is_listed: true,
                    has_events: false,
                }))
            }
        }
    }
}

/// One file or pipe.
pub(super) struct Feed {
    path: PathBuf,
    input: Input,
    follow: bool,
    /// By the user, and not found in a folder.
    is_named: bool,
    is_listed: bool,
    has_events: bool,
}

enum Input {
    File(Lines<BufReader<File>>),
    Pipe(Receiver<io::Result<Vec<u8>>>),
}

impl Feed {
    /// The next event. A line that should be one and is not adds to `damaged`.
    pub fn next(&mut self, damaged: &mut u64) -> Result<Option<Line>, Error> {
        while let Some(bytes) = self.line().map_err(failed(&self.path))? {
            if !self.has_events && is_unreadable(&bytes) {
                let remedy = "it is compressed or in UTF-16; pipe it through `zcat` or `iconv` and give `-` as its path";
                let error = failed(&self.path)(io::Error::other(remedy));
                if self.is_named {
                    return Err(error);
                }
                // It must not hide the other files of its folder, nor its own later lines.
                tracing::warn!("{}", error_chain(&error));
                self.has_events = true;
                *damaged += 1;
            }
            match openshell::parse(&String::from_utf8_lossy(&bytes)) {
                Parsed::Event(line) => {
                    self.has_events = true;
                    return Ok(Some(*line));
                }
                Parsed::Other => {}
                Parsed::Damaged => *damaged += 1,
            }
        }
        if !self.follow && !self.has_events {
            tracing::warn!(
                "{} has no OCSF event on a line of its own; {HINT}",
                Printable(self.path.display())
            );
        }
        Ok(None)
    }

    fn line(&mut self) -> io::Result<Option<Vec<u8>>> {
        match &mut self.input {
            Input::File(lines) if self.follow => lines.next(),
            Input::File(lines) => Ok(lines.next()?.or_else(|| lines.rest())),
            Input::Pipe(lines) if self.follow => lines.try_recv().ok().transpose(),
            Input::Pipe(lines) => lines.recv().ok().transpose(),
        }
    }

    fn starts_unreadably(&self) -> bool {
        let (Input::File(lines), mut start) = (&self.input, [0; 2]) else { return false };
        lines.reader().get_ref().read_exact_at(&mut start, 0).is_ok() && is_unreadable(&start)
    }

    fn is_pipe(&self) -> bool {
        matches!(self.input, Input::Pipe(_))
    }

    /// Starts again on a file that was rotated by copying and truncating it.
    fn rewind_if_cut(&mut self, size: u64) -> io::Result<()> {
        if let Input::File(lines) = &mut self.input
            && size < lines.position()
        {
            let mut file = lines.reader().get_ref().try_clone()?;
            file.rewind()?;
            *lines = Lines::new(BufReader::new(file));
        }
        Ok(())
    }
}

/// Whether a file that starts so is compressed or in UTF-16.
fn is_unreadable(start: &[u8]) -> bool {
    matches!(start, [0x1f, 0x8b, ..] | [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
}

/// Reads a pipe on a thread of its own, so that a quiet one holds up nothing.
fn pump(mut lines: Lines<BufReader<File>>) -> io::Result<Receiver<io::Result<Vec<u8>>>> {
    let (sender, receiver) = mpsc::sync_channel(1024);
    std::thread::Builder::new().name("pipe".into()).spawn(move || {
        while let Some(line) = lines.next().transpose().or_else(|| lines.rest().map(Ok)) {
            let is_last = line.is_err();
            if sender.send(line).is_err() || is_last {
                break;
            }
        }
    })?;
    Ok(receiver)
}

fn failed(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Import { path: path.into(), source }
}

/// The latest events. OpenShell writes each to its file and to stderr, and both may be read.
#[derive(Default)]
pub(super) struct Seen {
    keys: HashSet<(String, i64)>,
    order: VecDeque<(String, i64)>,
}

impl Seen {
    const KEPT: usize = 4096;

    pub fn is_new(&mut self, event: &Event) -> bool {
        // On 0.0.x `metadata.uid` is the sandbox's id, and each event is written once.
        let uid =
            event.metadata.uid.as_deref().filter(|&uid| uid.len() <= 64 && Some(uid) != event.sandbox());
        let Some(uid) = uid.filter(|_| event.is_imported()) else { return true };
        let key = (uid.to_owned(), event.time);
        if !self.keys.insert(key.clone()) {
            return false;
        }
        self.order.push_back(key);
        if self.order.len() > Self::KEPT {
            self.order.pop_front().map(|oldest| self.keys.remove(&oldest));
        }
        true
    }
}
