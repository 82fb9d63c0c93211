//! Reads events: all sandboxes and sources merged by time, in memory that does not grow with the log.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::event::Event;
use super::import::{Feed, Import};
use super::log::{Error, Log};
use super::stream::Stream;
use crate::sandbox_id::SandboxId;

/// Past this many open files, a sandbox's file is opened anew for each event.
const MAX_OPEN: usize = 400;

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

/// An event, and all of its JSON.
#[derive(Clone, Debug)]
pub struct Line {
    pub event: Event,
    pub json: String,
}

/// Remembers how far it has read, so that it can follow the log.
pub struct Reader {
    log: Log,
    filter: Filter,
    streams: BTreeMap<String, Stream>,
    import: Import,
    damaged: u64,
}

enum Source<'a> {
    Own(&'a mut Stream),
    OpenShell(&'a mut Feed),
}

impl Reader {
    pub fn new(log: Log, filter: Filter) -> Self {
        Self { log, filter, streams: BTreeMap::new(), import: Import::default(), damaged: 0 }
    }

    /// Reads OpenShell's logs too.
    pub fn with_import(self, import: Import) -> Self {
        Self { import, ..self }
    }

    /// How many lines so far looked like events and could not be read.
    pub fn damaged(&self) -> u64 {
        self.damaged
    }

    /// Hands over each event that was appended since the last call, until `each` says to stop.
    pub fn read(&mut self, mut each: impl FnMut(Line) -> bool) -> Result<(), Error> {
        self.refresh()?;
        let Self { log, filter, streams, import, damaged } = self;
        let (feeds, seen) = import.feeds()?;
        let mut sources: Vec<_> =
            streams.values_mut().map(Source::Own).chain(feeds.map(Source::OpenShell)).collect();
        let mut open = 0;
        let mut advance = |source: &mut Source, keep_open: bool| loop {
            let line = match source {
                Source::OpenShell(feed) => feed.next(damaged)?,
                Source::Own(stream) => {
                    open -= usize::from(stream.is_open());
                    let line = stream.next(log, damaged).map_err(Error::at(log.dir()))?;
                    let is_wanted = line.as_ref().is_some_and(|line| filter.admits(&line.event));
                    if is_wanted && (!keep_open || open >= MAX_OPEN) {
                        stream.close();
                    }
                    open += usize::from(stream.is_open());
                    line
                }
            };
            if line.as_ref().is_none_or(|line| filter.admits(&line.event)) {
                break Ok::<_, Error>(line);
            }
        };

        // Thousands of sandboxes may have come and gone, so a file stays shut until its turn.
        let mut heads: Vec<_> =
            sources.iter_mut().map(|source| advance(source, false)).collect::<Result<_, _>>()?;
        let place = |head: &Option<Line>, index| head.as_ref().map(|line| Reverse((line.event.time, index)));
        let mut next: BinaryHeap<_> =
            heads.iter().enumerate().filter_map(|(index, head)| place(head, index)).collect();
        while let Some(Reverse((_, index))) = next.pop() {
            if !heads[index].take().filter(|line| seen.is_new(&line.event)).is_none_or(&mut each) {
                break;
            }
            heads[index] = advance(&mut sources[index], true)?;
            next.extend(place(&heads[index], index));
        }
        Ok(())
    }

    fn refresh(&mut self) -> Result<(), Error> {
        let mut listed = self.log.snapshot().map_err(Error::at(self.log.dir()))?;
        listed.retain(|name, _| self.filter.sandbox.as_ref().is_none_or(|id| id.as_str() == name));
        self.streams.retain(|name, _| listed.contains_key(name));
        for (name, mut segments) in listed {
            segments.retain(|segment| self.filter.since.is_none_or(|since| segment.may_reach(since)));
            self.streams.entry(name).or_default().refresh(segments);
        }
        Ok(())
    }
}
