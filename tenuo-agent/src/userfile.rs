//! Reads and replaces the files that users keep: policies, keys, warrants and configuration.

use std::borrow::Cow;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, PersistError};

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot read {path}")]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write {path}")]
    Write { path: PathBuf, source: io::Error },
    #[error("{path} is larger than the limit of {limit} bytes; check that it is the right file")]
    TooLarge { path: PathBuf, limit: u64 },
    #[error("{path} is not UTF-8 text; save it as UTF-8")]
    NotText { path: PathBuf },
}

/// Reads a file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>, FileError> {
    read_opened(
        File::open(path).map_err(|source| FileError::Read { path: path.into(), source })?,
        path,
        limit,
    )
}

/// The same, for a file that was opened at `path` earlier.
pub fn read_opened(file: impl Read, path: &Path, limit: u64) -> Result<Vec<u8>, FileError> {
    let mut bytes = Vec::new();
    file.take(limit + 1)
        .read_to_end(&mut bytes)
        .map_err(|source| FileError::Read { path: path.into(), source })?;
    if bytes.len() as u64 > limit {
        return Err(FileError::TooLarge { path: path.into(), limit });
    }
    Ok(bytes)
}

/// Reads a text file of at most `limit` bytes.
pub fn read_text(path: &Path, limit: u64) -> Result<String, FileError> {
    as_text(path, &read(path, limit)?).map(Cow::into_owned)
}

/// The text in `bytes`, which came from `path`: UTF-8, or the UTF-16 that a byte order mark announces.
pub fn as_text<'a>(path: &Path, bytes: &'a [u8]) -> Result<Cow<'a, str>, FileError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // UTF-16 without its mark is mostly valid UTF-8, with every other character a NUL.
    if is_malformed || text.contains('\0') {
        return Err(FileError::NotText { path: path.into() });
    }
    Ok(text)
}

/// A JSON error, with the character at which the syntax went wrong, since a pasted one may be hard to see.
pub fn json_complaint(text: &str, error: &serde_json::Error) -> String {
    let line = text.split('\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
    let found = line[line.floor_char_boundary(error.column().saturating_sub(1))..].chars().next();
    match found.filter(|_| error.is_syntax()) {
        Some(found) => format!("{error}, which has {found:?}"),
        None => error.to_string(),
    }
}

/// Of what is left to read.
pub fn sha256(mut file: &File) -> io::Result<[u8; 32]> {
    let (mut digest, mut buffer) = (Sha256::new(), vec![0; 1 << 16]);
    while let read @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..read]);
    }
    Ok(digest.finalize().into())
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.is_empty()).unwrap_or(Path::new("."))
}

/// Replaces a file so that a reader, also after a crash, sees all of the old or all of the new.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> Result<(), FileError> {
    fs::create_dir_all(folder_of(path))
        .and_then(|()| write(path, bytes, mode, NamedTempFile::persist))
        .map_err(|source| FileError::Write { path: path.into(), source })
}

/// Makes a file, whole or not at all, in a folder that exists. It fails if the name is taken.
pub fn create(path: &Path, content: impl Read, mode: u32) -> io::Result<()> {
    write(path, content, mode, NamedTempFile::persist_noclobber)
}

fn write<'a>(
    path: &'a Path,
    mut content: impl Read,
    mode: u32,
    name: fn(NamedTempFile, &'a Path) -> Result<File, PersistError>,
) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(folder_of(path))?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    io::copy(&mut content, file.as_file_mut())?;
    file.as_file().sync_all()?;
    name(file, path)?;
    File::open(folder_of(path))?.sync_all()
}
