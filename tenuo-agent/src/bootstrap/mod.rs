//! Makes the agent a systemd service, and takes it away again. See `docs/production.md`.
//!
//! What there is to do is first worked out as a list of steps, which changes nothing.

mod credentials;
mod hosts;
mod install;
mod step;

use std::io;
use std::path::{Path, PathBuf};

pub use install::{Installation, Request, install};
pub use step::Step;

use crate::agent::config::ConfigError;
use crate::userfile::FileError;
use crate::{audit, authority, fence, keys, paths};

const SERVICE: &str = "tenuo-agent.service";
const UNIT: &str = "/etc/systemd/system/tenuo-agent.service";
/// The name by which OpenShell's containers reach their host.
pub const HOST_NAME: &str = "host.openshell.internal";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    NotReady(String),
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Key(#[from] keys::KeyError),
    #[error(transparent)]
    Policy(#[from] authority::policy::PolicyError),
    #[error(transparent)]
    Fence(#[from] fence::Error),
    #[error(transparent)]
    Events(#[from] audit::Error),
    #[error("cannot make keys")]
    Generate(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("`systemctl {0}` failed; `journalctl --unit tenuo-agent` says why")]
    Systemctl(String, #[source] io::Error),
}

/// Keys, configuration, receipts, events and the program itself stay.
pub fn uninstall() -> Result<Vec<Step>, Error> {
    require_default_places()?;
    let mut steps = Vec::new();
    if Path::new(UNIT).exists() {
        steps.push(Step::Systemctl(&["disable", "--now", SERVICE]));
        steps.extend([Step::Remove(UNIT.into()), Step::Systemctl(&["daemon-reload"])]);
    }
    // In doubt, as without root, the step is tried and says what is wrong.
    if paths::pin_dir().try_exists().unwrap_or(true) {
        steps.push(Step::RemoveFences);
    }
    steps.extend(hosts::forget()?);
    Ok(steps)
}

fn require_default_places() -> Result<(), Error> {
    let is_set = |name: &&str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    match ["TENUO_STATE_DIR", "TENUO_PIN_DIR"].into_iter().find(is_set) {
        Some(name) => Err(Error::Usage(format!("the service uses the default folders; unset {name}"))),
        None => Ok(()),
    }
}

/// A path in the configuration's folder.
fn etc(name: &str) -> PathBuf {
    Path::new(crate::agent::config::DEFAULT_PATH).with_file_name(name)
}
