//! The writer of one hash chain: it appends, syncs, rotates, and resumes after a crash.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tenuo::SigningKey;

use super::checkpoint::Checkpoint;
use super::entry::{BadEntry, Entry, Hash, MAX_LINE_BYTES, Payload, Signer, is_torn};
use super::{Label, ReceiptError, files};
use crate::keys;
use crate::statefile::{self, open_to_append, write_error};
use crate::userfile::{self, folder_of};

const SEGMENT_BYTES: u64 = 256 << 20;

pub struct Log {
    path: PathBuf,
    signer: Signer,
    pub(super) segment_bytes: u64,
    tail: Mutex<Tail>,
    /// Held while the files are synced, renamed or checkpointed. Appends go on meanwhile.
    upkeep: Mutex<Upkeep>,
    _lock: File,
}

struct Tail {
    file: Arc<File>,
    head: Head,
    /// The last write failed, and may have left part of a line.
    failed: bool,
    /// The file could not be synced or put back under its name, so what is written to it may be lost.
    unsound: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Head {
    sequence: u64,
    hash: Option<Hash>,
}

#[derive(Default)]
struct Upkeep {
    synced: Head,
    checkpointed: Head,
    /// So much of the file is known to be on disk.
    synced_bytes: u64,
    has_sync_failed: bool,
}

impl Log {
    pub fn open(path: &Path, key: &SigningKey) -> Result<Self, ReceiptError> {
        let lock = statefile::lock(&path.with_extension("lock"))?;
        let signer = Signer::new(key)?;
        let file = open_to_append(path).map_err(write_error(path))?;
        let last = match resume(&file, path)? {
            None => last_rotated(path)?,
            last => last,
        };
        if last.as_ref().is_some_and(|entry| entry.signer != signer.public) {
            return Err(ReceiptError::OtherKey(path.into()));
        }
        let head = last.map(|last| Head { sequence: last.sequence().unwrap_or(0), hash: Some(last.hash) });
        let head = head.unwrap_or_default();
        keep_unmet_checkpoint(path, head)?;
        let public = keys::to_hex(&signer.public) + "\n";
        userfile::replace(&files::public_key(path), public.as_bytes(), 0o644)
            .map_err(keys::KeyError::File)?;
        let tail = Mutex::new(Tail { file: Arc::new(file), head, failed: false, unsound: false });
        Ok(Self {
            path: path.into(),
            signer,
            segment_bytes: SEGMENT_BYTES,
            tail,
            upkeep: <_>::default(),
            _lock: lock,
        })
    }

    /// Hands the entry to the kernel, so that it outlives this process, and gives its hash and its bytes.
    pub fn append(&self, payload: Payload, mut label: Label) -> Result<(Hash, u64), ReceiptError> {
        let mut tail = self.tail.lock();
        if tail.unsound {
            return Err(ReceiptError::Unsound(self.path.clone()));
        }
        let sequence = tail.head.sequence + 1;
        label.push(Label::SEQUENCE, &sequence.to_string());
        let (line, hash) = self.signer.seal(payload, label, tail.head.hash).ok_or(ReceiptError::Signing)?;
        let whole = if tail.failed { cut_torn_line(&tail.file) } else { Ok(()) };
        let written = whole.and_then(|()| (&*tail.file).write_all(&line));
        tail.failed = written.is_err();
        written.map_err(write_error(&self.path))?;
        tail.head = Head { sequence, hash: Some(hash) };
        Ok((hash, line.len() as u64))
    }

    pub fn is_healthy(&self) -> bool {
        let tail = self.tail.lock();
        !tail.failed && !tail.unsound
    }

    pub fn sync(&self) -> Result<(), ReceiptError> {
        let mut upkeep = self.upkeep.lock();
        let synced = self.sync_and_rotate(&mut upkeep);
        self.tail.lock().unsound = synced.is_err();
        Ok(synced.map_err(write_error(&self.path))?)
    }

    /// Signs for what is on disk, so that a power cut cannot make the log look cut.
    pub fn checkpoint(&self, now: i64) -> Result<(), ReceiptError> {
        self.sync()?;
        let mut upkeep = self.upkeep.lock();
        let head = upkeep.synced;
        if let Some(hash) = head.hash.filter(|_| head != upkeep.checkpointed) {
            let checkpoint = Checkpoint::new(&self.signer, head.sequence, hash, now);
            statefile::write(&files::checkpoint(&self.path), &checkpoint.ok_or(ReceiptError::Signing)?)?;
            upkeep.checkpointed = head;
        }
        Ok(())
    }

    fn sync_and_rotate(&self, upkeep: &mut Upkeep) -> io::Result<()> {
        let (file, head) = {
            let mut tail = self.tail.lock();
            if tail.failed {
                // An agent that is not ready gets no calls, so it must find out by itself that there is room.
                cut_torn_line(&tail.file)?;
                tempfile::tempfile_in(folder_of(&self.path))?.write_all(&[0; 8192])?;
                tail.failed = false;
            }
            (tail.file.clone(), tail.head)
        };
        let open = file.metadata()?;
        let in_place = fs::metadata(&self.path).is_ok_and(|named| named.ino() == open.ino());
        let mut sync = |head: Head, bytes: u64| {
            if head != upkeep.synced {
                if std::mem::replace(&mut upkeep.has_sync_failed, true) && in_place {
                    write_again(&self.path, upkeep.synced_bytes)?;
                }
                file.sync_data()?;
                (upkeep.synced, upkeep.synced_bytes, upkeep.has_sync_failed) = (head, bytes, false);
            }
            io::Result::Ok(())
        };
        sync(head, open.len())?;
        if in_place && open.len() < self.segment_bytes {
            return Ok(());
        }
        {
            let mut tail = self.tail.lock();
            if in_place {
                cut_torn_line(&file)?;
            }
            // What came meanwhile, while a failure can still be mended.
            sync(tail.head, file.metadata()?.len())?;
            if in_place {
                fs::rename(&self.path, files::segment(&self.path, tail.head.sequence))?;
            }
            tail.file = Arc::new(open_to_append(&self.path)?);
            upkeep.synced_bytes = 0;
        }
        File::open(folder_of(&self.path))?.sync_all()
    }
}

/// Linux reports a failure to write a page once, and then counts the page as written.
fn write_again(path: &Path, from: u64) -> io::Result<()> {
    let (mut reader, mut writer) = (File::open(path)?, File::options().write(true).open(path)?);
    reader.seek(SeekFrom::Start(from))?;
    writer.seek(SeekFrom::Start(from))?;
    let mut block = vec![0; 1 << 16];
    while let read @ 1.. = reader.read(&mut block)? {
        writer.write_all(&block[..read])?;
    }
    Ok(())
}

/// Mends the end of the log, and gives its last entry.
fn resume(mut file: &File, path: &Path) -> Result<Option<Entry>, ReceiptError> {
    let (_, end) = read_end(file).map_err(files::read_error(path))?;
    let torn = end.rsplit(|&b| b == b'\n').next().unwrap_or_default();
    if Entry::read(torn.trim_ascii()).is_ok() {
        file.write_all(b"\n").map_err(write_error(path))?;
    } else if !is_torn(torn) {
        return Err(ReceiptError::BadTail(path.into()));
    } else if !torn.is_empty() {
        tracing::warn!("dropping the unfinished last line of {}", path.display());
        cut_torn_line(file).map_err(write_error(path))?;
    }
    last_entry(file, path)
}

fn last_rotated(log: &Path) -> Result<Option<Entry>, ReceiptError> {
    let Some(path) = files::segments(log)?.pop() else { return Ok(None) };
    last_entry(&File::open(&path).map_err(files::read_error(&path))?, &path)
}

fn last_entry(file: &File, path: &Path) -> Result<Option<Entry>, ReceiptError> {
    let (_, end) = read_end(file).map_err(files::read_error(path))?;
    let line = end.trim_ascii().rsplit(|&b| b == b'\n').next().filter(|line| !line.is_empty());
    line.map(Entry::read).transpose().map_err(|bad| match bad {
        BadEntry::Newer => ReceiptError::Newer(path.into()),
        _ => ReceiptError::BadTail(path.into()),
    })
}

/// Removes whatever follows the last newline.
fn cut_torn_line(file: &File) -> io::Result<()> {
    loop {
        let (start, end) = read_end(file)?;
        match end.iter().rposition(|&b| b == b'\n') {
            Some(newline) => return file.set_len(start + newline as u64 + 1),
            None if start == 0 => return file.set_len(0),
            None => file.set_len(start)?,
        }
    }
}

/// Enough of the file's end to hold a line, and where that starts.
fn read_end(file: &File) -> io::Result<(u64, Vec<u8>)> {
    let len = file.metadata()?.len();
    let start = len.saturating_sub(MAX_LINE_BYTES);
    let mut end = vec![0; (len - start) as usize];
    file.read_exact_at(&mut end, start)?;
    Ok((start, end))
}

/// A checkpoint beyond the log's end is the evidence of a cut, so the next one must not replace it.
fn keep_unmet_checkpoint(log: &Path, head: Head) -> Result<(), ReceiptError> {
    let path = files::checkpoint(log);
    if let Some(old) = statefile::read::<Checkpoint>(&path)?.filter(|old| old.sequence > head.sequence) {
        let kept = files::unmet_checkpoint(log, old.sequence);
        tracing::error!(
            "{} ends at entry {} but once reached {}; `receipts verify` fails while {} is there",
            log.display(),
            head.sequence,
            old.sequence,
            kept.display()
        );
        fs::rename(&path, &kept).map_err(write_error(&kept))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use tenuo::receipt::ReceiptPayload;

    use super::*;

    #[test]
    fn what_a_failed_sync_may_have_lost_is_written_again_unchanged() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("x.jsonl");
        let log = Log::open(&path, &SigningKey::generate()).unwrap();
        for has_failed in [false, true, false] {
            let payload = ReceiptPayload::allow(vec![0x80], "tool:a", 0, "1", [0; 64]);
            log.append(Payload::Decision(payload), Label::default()).unwrap();
            log.upkeep.lock().has_sync_failed |= has_failed;
            let (file, before) = (File::open(&path).unwrap(), fs::read(&path).unwrap());
            file.set_modified(UNIX_EPOCH).unwrap();
            log.sync().unwrap();
            assert_eq!(file.metadata().unwrap().modified().unwrap() > UNIX_EPOCH, has_failed);
            assert_eq!(fs::read(&path).unwrap(), before);
        }
    }
}
