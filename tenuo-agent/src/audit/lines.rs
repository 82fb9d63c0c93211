//! Splits a growing file into lines, in bounded memory.

use std::io::{self, BufRead, Read};

/// The longest line that can be an event.
pub const MAX_LINE: usize = 256 * 1024;

pub struct Lines<R> {
    reader: R,
    line: Vec<u8>,
    /// The bytes read, and those of them that belong to whole lines.
    read: u64,
    whole: u64,
}

impl<R: BufRead> Lines<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, line: Vec::new(), read: 0, whole: 0 }
    }

    /// The next whole line, cut to the limit. Half a line is kept until the rest has come.
    pub fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            let size = self.reader.by_ref().take(MAX_LINE as u64).read_until(b'\n', &mut self.line)?;
            self.read += size as u64;
            let is_whole = size > 0 && self.line.pop_if(|last| *last == b'\n').is_some();
            self.line.truncate(MAX_LINE);
            if is_whole {
                self.whole = self.read;
                return Ok(self.rest().or(Some(Vec::new())));
            }
            if size == 0 {
                return Ok(None);
            }
        }
    }

    /// What follows the last newline.
    pub fn rest(&mut self) -> Option<Vec<u8>> {
        Some(std::mem::take(&mut self.line)).filter(|line| !line.is_empty())
    }

    /// How many bytes the whole lines so far took.
    pub fn position(&self) -> u64 {
        self.whole
    }

    pub fn reader(&self) -> &R {
        &self.reader
    }
}
