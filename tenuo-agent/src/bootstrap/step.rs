//! The changes that bootstrap makes to a host.

use std::fmt;
use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::sys::stat::{Mode, umask};
use nix::unistd::Uid;

use super::{Error, SERVICE};
use crate::agent::Config;
use crate::audit::{self, Log};
use crate::authority::policy::edit::Editor;
use crate::fence::Fences;
use crate::userfile::{self, FileError};
use crate::{keys, paths};

pub enum Step {
    Write {
        path: PathBuf,
        contents: Vec<u8>,
        mode: u32,
        owner: Option<Uid>,
    },
    /// In place, so that a file of the system's keeps its label, its links and any mount on it.
    Edit {
        path: PathBuf,
        contents: Vec<u8>,
        purpose: String,
    },
    Remove(PathBuf),
    StartPolicy {
        path: PathBuf,
        signing_key: PathBuf,
    },
    CheckConfig,
    Systemctl(&'static [&'static str]),
    RemoveFences,
}

impl Step {
    pub(super) fn public(path: PathBuf, contents: impl Into<Vec<u8>>) -> Self {
        Self::Write { path, contents: contents.into(), mode: 0o644, owner: None }
    }

    pub(super) fn secret(path: PathBuf, contents: impl Into<Vec<u8>>, owner: Option<Uid>) -> Self {
        Self::Write { path, contents: contents.into(), mode: 0o600, owner }
    }

    pub fn apply(&self) -> Result<(), Error> {
        // The middleware and the gateway must get into the folders, whatever the caller's mask.
        umask(Mode::from_bits_truncate(0o022));
        let unwritten = |path: &PathBuf, source| FileError::Write { path: path.clone(), source };
        match self {
            Self::Write { path, contents, mode, owner } => {
                userfile::replace(path, contents, *mode)?;
                std::os::unix::fs::chown(path, owner.map(Uid::as_raw), None)
                    .map_err(|it| unwritten(path, it))?;
            }
            Self::Edit { path, contents, .. } => {
                let edit = || {
                    let mut file = fs::File::options().write(true).create(true).truncate(false).open(path)?;
                    file.write_all(contents)?;
                    file.set_len(contents.len() as u64)
                };
                edit().map_err(|error| unwritten(path, error))?;
            }
            Self::Remove(path) => fs::remove_file(path).map_err(|error| unwritten(path, error))?,
            Self::StartPolicy { path, signing_key } => {
                Editor::open_or_start(path)?.save(Some(&keys::read_secret(signing_key)?))?;
            }
            Self::CheckConfig => Config::load(None)?.check(&paths::state_dir())?,
            Self::Systemctl(words) => systemctl(words).map_err(|it| Error::Systemctl(words.join(" "), it))?,
            Self::RemoveFences => {
                let pins = paths::pin_dir();
                if let Some(fences) = Fences::open_existing(&pins)? {
                    while let Some(record) = fences.list()?.first() {
                        fences.remove(&record.id)?;
                    }
                    audit::collect(&fences, &Log::open(&paths::state_dir()))?;
                }
                fs::remove_dir_all(&pins).map_err(|error| unwritten(&pins, error))?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write { path, .. } | Self::StartPolicy { path, .. } => {
                write!(f, "write {}", path.display())
            }
            Self::Edit { path, purpose, .. } => write!(f, "edit {} to {purpose}", path.display()),
            Self::Remove(path) => write!(f, "remove {}", path.display()),
            Self::CheckConfig => f.write_str("check the configuration"),
            Self::Systemctl(words) => write!(f, "systemctl {}", words.join(" ")),
            Self::RemoveFences => f.write_str("remove every fence"),
        }
    }
}

/// Asks systemd `is-active` or `is-enabled`.
pub(super) fn service(question: &str) -> bool {
    systemctl(&[question, SERVICE]).is_ok()
}

fn systemctl(words: &[&str]) -> io::Result<()> {
    let ran = Command::new("systemctl").arg("--no-ask-password").args(words).stdin(Stdio::null()).output()?;
    let complaint = || io::Error::other(String::from_utf8_lossy(&ran.stderr).trim().to_owned());
    ran.status.success().ok_or_else(complaint)
}
