//! The files that belong to a log `X.jsonl`, all beside it.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::statefile::StateError;
use crate::userfile::{FileError, folder_of};

pub fn public_key(log: &Path) -> PathBuf {
    log.with_extension("pub")
}

pub fn checkpoint(log: &Path) -> PathBuf {
    log.with_extension("checkpoint.json")
}

/// Where a checkpoint is kept once the log no longer reaches it.
pub fn unmet_checkpoint(log: &Path, sequence: u64) -> PathBuf {
    log.with_extension(format!("{sequence:012}.checkpoint.json"))
}

/// The name of a full segment whose last entry has this number.
pub fn segment(log: &Path, sequence: u64) -> PathBuf {
    log.with_extension(format!("{sequence:012}.jsonl"))
}

/// The full segments, oldest first.
pub fn segments(log: &Path) -> Result<Vec<PathBuf>, StateError> {
    numbered(log, ".jsonl")
}

pub fn unmet_checkpoints(log: &Path) -> Result<Vec<PathBuf>, StateError> {
    numbered(log, ".checkpoint.json")
}

pub fn read_error(path: &Path) -> impl FnOnce(io::Error) -> StateError {
    move |source| FileError::Read { path: path.into(), source }.into()
}

fn numbered(log: &Path, suffix: &str) -> Result<Vec<PathBuf>, StateError> {
    let prefix = format!("{}.", log.file_stem().unwrap_or_default().to_string_lossy());
    let dir = folder_of(log);
    let mut found = Vec::new();
    for file in fs::read_dir(dir).map_err(read_error(dir))? {
        let name = file.map_err(read_error(dir))?.file_name();
        let number = name.to_str().and_then(|name| name.strip_circumfix(&prefix, suffix));
        if number.is_some_and(|digits| digits.len() == 12 && digits.bytes().all(|b| b.is_ascii_digit())) {
            found.push(log.with_file_name(name));
        }
    }
    found.sort();
    Ok(found)
}
