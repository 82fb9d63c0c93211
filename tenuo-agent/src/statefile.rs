//! Small JSON files that the agent keeps for itself, each marked with its format's version.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::userfile::{self, FileError, folder_of};

const MAX_BYTES: u64 = 64 << 20;

/// What a state file holds.
pub trait Stored: Serialize + DeserializeOwned {
    /// The file's `format` member, such as `tenuo-agent.checkpoint.v1`.
    const FORMAT: &str;
}

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{path} is damaged, or is not a {format} file; restore it from a backup")]
    Content { path: PathBuf, format: &'static str, source: Option<serde_json::Error> },
    #[error("{path} has the format {format:?}, from a newer tenuo-agent; upgrade this one")]
    Newer { path: PathBuf, format: String },
    #[error("{0} is held by another running agent; give each its own TENUO_STATE_DIR and folder of receipts")]
    Locked(PathBuf),
}

#[derive(Serialize, Deserialize)]
struct Marked<T> {
    format: String,
    #[serde(flatten)]
    content: T,
}

/// Reads a state file, or gives `None` if there is none.
pub fn read<T: Stored>(path: &Path) -> Result<Option<T>, StateError> {
    let damaged = |source| StateError::Content { path: path.into(), format: T::FORMAT, source };
    let text = match userfile::read_text(path, MAX_BYTES) {
        Err(FileError::NotText { .. }) => return Err(damaged(None)),
        Err(FileError::Read { source, .. }) if source.kind() == io::ErrorKind::NotFound => return Ok(None),
        text => text?,
    };
    match serde_json::from_str::<Marked<T>>(&text) {
        Ok(file) if file.format == T::FORMAT => Ok(Some(file.content)),
        other => Err(match newer_format(&text, T::FORMAT) {
            Some(format) => StateError::Newer { path: path.into(), format },
            None => damaged(other.err()),
        }),
    }
}

/// The `format` member of `json`, if it names a later version of `known`.
pub fn newer_format(json: &str, known: &str) -> Option<String> {
    fn parts(format: &str) -> Option<(&str, u32)> {
        format.rsplit_once(".v").and_then(|(name, version)| Some((name, version.parse().ok()?)))
    }
    let Marked { format, content: IgnoredAny } = serde_json::from_str(json).ok()?;
    let ((name, version), (known_name, known_version)) = (parts(&format)?, parts(known)?);
    (name == known_name && version > known_version).then_some(format)
}

/// A state file's text.
pub fn to_json<T: Stored>(content: &T) -> io::Result<String> {
    Ok(serde_json::to_string(&Marked { format: T::FORMAT.into(), content })? + "\n")
}

/// Replaces a state file, durably and all at once.
pub fn write<T: Stored>(path: &Path, content: &T) -> Result<(), StateError> {
    Ok(userfile::replace(path, to_json(content).map_err(write_error(path))?.as_bytes(), 0o644)?)
}

/// Takes a lock file, in a folder that is made if need be. The lock lasts as long as the result.
pub fn lock(path: &Path) -> Result<File, StateError> {
    hold(folder_of(path), path, open_to_append)
}

/// The same, with a folder in the place of the lock file.
pub fn lock_folder(dir: &Path) -> Result<File, StateError> {
    hold(dir, dir, |dir| File::open(dir))
}

fn hold(dir: &Path, path: &Path, open: fn(&Path) -> io::Result<File>) -> Result<File, StateError> {
    DirBuilder::new().recursive(true).mode(0o750).create(dir).map_err(write_error(dir))?;
    let file = open(path).map_err(write_error(path))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(StateError::Locked(path.into())),
        Err(TryLockError::Error(error)) => Err(write_error(path)(error)),
    }
}

/// Opens or makes a journal that others than its owner and group cannot read.
pub fn open_to_append(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).append(true).create(true).mode(0o640).open(path)
}

pub fn write_error(path: &Path) -> impl FnOnce(io::Error) -> StateError {
    move |source| FileError::Write { path: path.into(), source }.into()
}
