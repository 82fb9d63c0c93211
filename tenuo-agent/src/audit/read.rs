//! Reads the log: all sandboxes merged by time, in memory that does not grow with the log.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;

use super::event::Event;
use super::log::{Error, Log, Segment};
use crate::sandbox_id::SandboxId;

#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub sandbox: Option<SandboxId>,
    /// Milliseconds since 1970.
    pub since: Option<i64>,
}

impl Filter {
    pub fn admits(&self, event: &Event) -> bool {
        self.sandbox.as_ref().is_none_or(|id| event.sandbox() == Some(id.as_str()))
            && self.since.is_none_or(|since| event.end_time.unwrap_or(event.time) >= since)
    }
}

/// An event, and its JSON as it is stored.
#[derive(Clone, Debug)]
pub struct Line {
    pub event: Event,
    pub json: String,
}

/// Remembers how far it has read, so that it can follow the log.
pub struct Reader {
    log: Log,
    filter: Filter,
    /// By stream and inode, which a file keeps when it is rotated.
    offsets: HashMap<(String, u64), u64>,
}

impl Reader {
    pub fn new(log: Log, filter: Filter) -> Self {
        Self { log, filter, offsets: HashMap::new() }
    }

    /// Hands over each event that was appended since the last call, until `each` says to stop.
    pub fn read(&mut self, mut each: impl FnMut(Line) -> bool) -> Result<(), Error> {
        let dir = self.log.dir().to_owned();
        self.merge(&mut each).map_err(Error::at(&dir))
    }

    fn merge(&mut self, each: &mut dyn FnMut(Line) -> bool) -> io::Result<()> {
        let mut streams = self.log.streams()?;
        streams.retain(|name, _| self.filter.sandbox.as_ref().is_none_or(|id| id.as_str() == name));
        let exists = |(name, inode): &(String, u64)| {
            streams.get(name).is_some_and(|all| all.iter().any(|s| s.inode == *inode))
        };
        self.offsets.retain(|key, _| exists(key));

        let mut cursors = Vec::new();
        let mut next = BinaryHeap::new();
        for (name, mut segments) in streams {
            segments
                .retain(|segment| self.filter.since.is_none_or(|since| segment.modified_ms + 1000 >= since));
            let mut cursor = Cursor { name, segments: segments.into(), file: None, head: None };
            if let Some(time) = self.advance(&mut cursor)? {
                // Thousands of sandboxes may have come and gone, so a file stays shut until its turn.
                cursor.file = None;
                next.push(Reverse((time, cursors.len())));
                cursors.push(cursor);
            }
        }
        while let Some(Reverse((_, index))) = next.pop() {
            if !cursors[index].head.take().is_none_or(&mut *each) {
                break;
            }
            next.extend(self.advance(&mut cursors[index])?.map(|time| Reverse((time, index))));
        }
        Ok(())
    }

    /// Moves a cursor to its next admitted event, and gives that event's time.
    fn advance(&mut self, cursor: &mut Cursor) -> io::Result<Option<i64>> {
        while let Some(segment) = cursor.segments.front() {
            let offset = self.offsets.entry((cursor.name.clone(), segment.inode)).or_default();
            if cursor.file.is_none() && *offset < segment.size {
                cursor.file = open_at(&self.log, &cursor.name, segment, *offset)?;
            }
            while let Some(file) = &mut cursor.file {
                let mut bytes = Vec::new();
                file.read_until(b'\n', &mut bytes)?;
                // The end of the file, or a line that is still being written.
                if bytes.pop() != Some(b'\n') {
                    break;
                }
                *offset += bytes.len() as u64 + 1;
                match (serde_json::from_slice::<Event>(&bytes), String::from_utf8(bytes)) {
                    (Ok(event), Ok(json)) if self.filter.admits(&event) => {
                        return Ok(Some(cursor.head.insert(Line { event, json }).event.time));
                    }
                    (Ok(_), Ok(_)) => {}
                    _ => tracing::warn!(
                        "skipped a damaged line before byte {offset} of {}",
                        segment.path.display()
                    ),
                }
            }
            cursor.file = None;
            cursor.segments.pop_front();
        }
        Ok(None)
    }
}

struct Cursor {
    name: String,
    segments: VecDeque<Segment>,
    file: Option<BufReader<File>>,
    head: Option<Line>,
}

/// Opens a segment, which may have been rotated or deleted since it was listed.
fn open_at(log: &Log, stream: &str, segment: &Segment, offset: u64) -> io::Result<Option<BufReader<File>>> {
    let mut file = match File::open(&segment.path) {
        Ok(file) if file.metadata()?.ino() == segment.inode => file,
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {
            let listed = log.streams()?.remove(stream).unwrap_or_default();
            let Some(moved) = listed.iter().find(|moved| moved.inode == segment.inode) else {
                return Ok(None);
            };
            File::open(&moved.path)?
        }
    };
    file.seek(SeekFrom::Start(offset))?;
    Ok(Some(BufReader::new(file)))
}
