//! Pinning and unpinning links.

use std::fs;
use std::path::Path;

use aya::programs::links::FdLink;

use super::error::{Context, Result};
use super::{make_dir, names_in, remove_dir};
use crate::sys::bpf::PinnedLink;

/// Pins a link that is already attached, and only then detaches the one that had the pin.
pub fn replace(link: FdLink, pin: &Path) -> Result<()> {
    let action = || format!("pin {}", pin.display());
    let dir = pin.parent().unwrap_or(pin);
    make_dir(dir)?;
    let (new, old) = (dir.join("new"), PinnedLink::open(pin).ok());
    let _ = fs::remove_file(&new);
    link.pin(&new).context(action)?;
    fs::rename(new, pin).context(action)?;
    old.map_or(Ok(()), PinnedLink::detach).context(action)
}

/// Detaches a pinned link, if there is one.
pub fn remove(pin: &Path) -> Result<()> {
    let Ok(link) = PinnedLink::open(pin) else { return Ok(()) };
    link.detach().and_then(|()| fs::remove_file(pin)).context(|| format!("detach {}", pin.display()))
}

/// Detaches every link that is pinned in a folder, and removes the folder.
pub fn remove_all(dir: &Path) -> Result<()> {
    names_in(dir).try_for_each(|name| remove(&dir.join(name)))?;
    remove_dir(dir)
}
