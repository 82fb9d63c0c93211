//! The Landlock ruleset.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, Scope,
};
use serde::{Deserialize, Serialize};

use super::ConfineError;
use crate::sys::privileges;

/// Before this ABI, Landlock lets any file be truncated.
pub const MIN_LANDLOCK_ABI: u32 = 3;

/// The newest ABI whose rights have been weighed here.
const NEWEST: ABI = ABI::V9;

/// Access to a file, or to a folder and all below it. The path must exist.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub path: PathBuf,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// See the names in a folder.
    List,
    /// Read and run.
    Read,
    /// Write to a file, and not read it.
    Overwrite,
    /// Read, run, create, change and delete.
    Write,
    /// Also connect to Unix sockets that others listen on. Landlock checks that from ABI 9.
    Connect,
}

impl Grant {
    pub fn new(path: impl Into<PathBuf>, access: Access) -> Self {
        Self { path: path.into(), access }
    }
}

/// Whether this kernel keeps a confined process from signalling others.
pub fn scopes_signals() -> bool {
    !Scope::from_all(abi()).is_empty()
}

/// The ABI to enforce. It is never below the minimum, so an older kernel is an error.
fn abi() -> ABI {
    let kernel = privileges::landlock_abi().unwrap_or(0);
    ABI::from(kernel.max(MIN_LANDLOCK_ABI).cast_signed()).min(NEWEST)
}

pub(super) fn ruleset(grants: &[Grant]) -> Result<RulesetCreated, ConfineError> {
    let abi = abi();
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let mut ruleset = strict.handle_access(AccessFs::from_all(abi))?;
    if scopes_signals() {
        ruleset = ruleset.scope(Scope::from_all(abi))?;
    }
    let mut ruleset = ruleset.create()?;
    for Grant { path, access } in grants {
        let failed = |source| ConfineError::Grant { path: path.clone(), source };
        let file = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path).map_err(failed)?;
        let mut rights = rights(*access, abi);
        if !file.metadata().map_err(failed)?.is_dir() {
            rights &= AccessFs::from_file(abi);
        }
        ruleset = ruleset.add_rule(PathBeneath::new(file, rights))?;
    }
    Ok(ruleset)
}

fn rights(access: Access, abi: ABI) -> BitFlags<AccessFs> {
    let all = AccessFs::from_all(abi) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
    match access {
        Access::List => AccessFs::ReadDir.into(),
        Access::Read => AccessFs::from_read(abi),
        Access::Overwrite => AccessFs::WriteFile | AccessFs::Truncate,
        Access::Write => all & !AccessFs::ResolveUnix,
        Access::Connect => all,
    }
}
