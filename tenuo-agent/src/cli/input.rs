//! Values that several commands take on their command line.

use std::io;
use std::path::Path;
use std::time::Duration;

use tenuo::PublicKey;

use crate::agent::status::Status;
use crate::audit::Log;
use crate::sandbox_id::SandboxId;
use crate::text::error_chain;
use crate::userfile::{self, FileError};
use crate::{keys, paths};

/// A public key, or the name of its file.
pub fn public_key(argument: &str) -> Result<PublicKey, String> {
    keys::public_argument(argument).map_err(|error| error_chain(&error).to_string())
}

/// Seconds, or a span with a unit, up to Tenuo's longest lifetime.
pub fn lifetime(argument: &str) -> Result<Duration, String> {
    let argument = argument.trim();
    let span = argument.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(argument));
    span.ok()
        .filter(|span| (1..=tenuo::MAX_WARRANT_TTL_SECS).contains(&span.as_secs()))
        .ok_or_else(|| "give seconds or a span like 15m, from 1 second to 90 days".into())
}

/// An item of a list, without the spaces that people put after commas.
pub fn name(argument: &str) -> Result<String, &'static str> {
    Some(argument.trim().to_owned()).filter(|name| !name.is_empty()).ok_or("the name is empty")
}

/// What an argument stands for: itself if `inline`, stdin for `-`, and otherwise the file `FILE` or `@FILE`.
pub fn bytes(argument: &str, inline: bool, limit: u64) -> Result<Vec<u8>, FileError> {
    if inline {
        return Ok(argument.into());
    }
    if argument != "-" {
        return userfile::read(Path::new(argument.trim_prefix('@')), limit);
    }
    userfile::read_opened(io::stdin(), "stdin".as_ref(), limit)
}

/// An encoded warrant or approval, or where to read it. No token is as short as a usual file name.
pub fn token(argument: &str) -> Result<Vec<u8>, FileError> {
    let inline = argument.len() > 128 && !argument.starts_with(['@', '/']) && !Path::new(argument).exists();
    bytes(argument, inline, crate::warrant::Chain::MAX_INPUT_BYTES)
}

/// What the running agent reports; nothing if there is none.
pub fn agent_status() -> Status {
    Status::of_running_agent(&paths::state_dir()).ok().flatten().unwrap_or_default()
}

/// A sandbox's id, given that or the name that the agent knows it by.
pub fn sandbox(given: SandboxId, status: &Status) -> SandboxId {
    // A running sandbox must not stand in for an ended one by taking its id for a name.
    let is_no_id = |_: &&SandboxId| !Log::open(&paths::state_dir()).sandboxes().contains(&given);
    let id = status.id_named(&given).filter(is_no_id);
    id.inspect(|id| tracing::info!("{given} is the name of sandbox {id}")).cloned().unwrap_or(given)
}
