//! Moves a log's full segments to another folder, while the log is in use. Both parts still verify.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::checkpoint::Checkpoint;
use super::{ReceiptError, files};
use crate::statefile::{self, open_to_append, write_error};
use crate::userfile::{self, folder_of};

pub struct Archive {
    /// Names the archive to `receipts verify`. It is empty, with the segments beside it.
    pub log: PathBuf,
    /// Those that are to be moved, oldest first.
    pub segments: Vec<PathBuf>,
}

impl Archive {
    /// Makes the archive of `log` in `dir` if there is none, and finds what can go there.
    pub fn open(log: &Path, dir: &Path) -> Result<Self, ReceiptError> {
        let name = log.file_name().filter(|_| log.exists()).ok_or_else(|| ReceiptError::NoLog(log.into()))?;
        // The writer resumes from the last entry, and the checkpoint must find its own, so those stay.
        let reached = statefile::read::<Checkpoint>(&files::checkpoint(log))?.map_or(0, |it| it.sequence);
        let mut segments = files::segments(log)?;
        segments.retain(|segment| *segment < files::segment(log, reached));
        let archive = Self { log: dir.join(name), segments };
        Self::copy(&files::public_key(log), &files::public_key(&archive.log))?;
        let live = open_to_append(&archive.log).and_then(|file| file.metadata());
        if live.map_err(write_error(&archive.log))?.len() > 0 {
            return Err(ReceiptError::Occupied(archive.log));
        }
        Ok(archive)
    }

    /// Moves the segments, and gives their bytes and when the newest was last written.
    pub fn take(&self) -> Result<(u64, Option<SystemTime>), ReceiptError> {
        let (mut bytes, mut newest) = (0, None);
        for segment in &self.segments {
            let about = fs::metadata(segment).map_err(files::read_error(segment))?;
            Self::copy(segment, &self.log.with_file_name(segment.file_name().unwrap_or_default()))?;
            fs::remove_file(segment).map_err(write_error(segment))?;
            (bytes, newest) = (bytes + about.len(), about.modified().ok());
        }
        Ok((bytes, newest))
    }

    /// Copies a file durably. Only an equal copy may be there already, as after a run that was cut short.
    pub fn copy(from: &Path, to: &Path) -> Result<(), ReceiptError> {
        // The middleware's user can write the log's folder, and must not have root read anything else.
        let source = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(from);
        let source = source.map_err(files::read_error(from))?;
        let copy = || {
            if let Ok(old) = File::open(to) {
                return is_copy(old, &source);
            }
            fs::create_dir_all(folder_of(to))?;
            userfile::create(to, &source, 0o640).map(|()| true)
        };
        copy().map_err(write_error(to))?.ok_or_else(|| ReceiptError::Occupied(to.into()))
    }
}

/// Whether these are two files with one content.
fn is_copy(copy: File, source: &File) -> io::Result<bool> {
    let identity = |file: &File| file.metadata().map(|it| (it.dev(), it.ino()));
    Ok(identity(&copy)? != identity(source)? && userfile::sha256(&copy)? == userfile::sha256(source)?)
}
