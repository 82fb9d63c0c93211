//! Reads one sandbox's files of our own log, across their rotation.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom};
use std::sync::Once;

use super::event::FORMAT;
use super::lines::Lines;
use super::log::{Identity, Log, Segment};
use super::read::Line;

#[derive(Default)]
pub struct Stream {
    /// How far each file has been read.
    offsets: HashMap<Identity, u64>,
    unread: VecDeque<Segment>,
    /// The first unread file, and the offset at which it was opened.
    open: Option<(Lines<BufReader<File>>, u64)>,
}

impl Stream {
    /// Takes note of the files that there are now.
    pub fn refresh(&mut self, mut segments: Vec<Segment>) {
        let offset = |segment: &Segment| self.offsets.get(&segment.identity).copied().unwrap_or(0);
        self.offsets = segments.iter().map(|segment| (segment.identity, offset(segment))).collect();
        segments.retain(|segment| self.offsets[&segment.identity] < segment.size);
        (self.unread, self.open) = (segments.into(), None);
    }

    /// The next event. A line that is not one adds to `damaged`.
    pub fn next(&mut self, log: &Log, damaged: &mut u64) -> io::Result<Option<Line>> {
        while let Some(segment) = self.unread.front() {
            let offset = self.offsets.entry(segment.identity).or_default();
            if self.open.is_none() {
                self.open = open_at(log, segment, *offset)?.map(|lines| (lines, *offset));
            }
            while let Some((lines, start)) = &mut self.open
                && let Some(bytes) = lines.next()?
            {
                *offset = *start + lines.position();
                let parse = |json: String| Some(Line { event: serde_json::from_str(&json).ok()?, json });
                match String::from_utf8(bytes).ok().and_then(parse) {
                    Some(line) if line.event.metadata.log_version.as_ref().is_some_and(|it| it != FORMAT) => {
                        static WARNED: Once = Once::new();
                        WARNED.call_once(|| {
                            tracing::warn!("events of a newer tenuo-agent are left out; upgrade this one")
                        });
                        *damaged += 1;
                    }
                    Some(line) => return Ok(Some(line)),
                    None => *damaged += 1,
                }
            }
            self.open = None;
            self.unread.pop_front();
        }
        Ok(None)
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn close(&mut self) {
        self.open = None;
    }
}

fn open_at(log: &Log, segment: &Segment, offset: u64) -> io::Result<Option<Lines<BufReader<File>>>> {
    let Some(mut file) = log.open_segment(segment)? else { return Ok(None) };
    file.seek(SeekFrom::Start(offset))?;
    Ok(Some(Lines::new(BufReader::new(file))))
}
