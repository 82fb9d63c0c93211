//! Where the agent keeps what outlives a process.

use std::env;
use std::path::PathBuf;

/// The folder for events, receipts, keys and replay state.
///
/// `TENUO_STATE_DIR` if set; else `/var/lib/tenuo-agent` for root, and the XDG state folder for others.
pub fn state_dir() -> PathBuf {
    if let Some(dir) = variable("TENUO_STATE_DIR") {
        return dir;
    }
    let user_dir = variable("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
    match user_dir {
        Some(dir) if !nix::unistd::geteuid().is_root() => dir.join("tenuo-agent"),
        _ => "/var/lib/tenuo-agent".into(),
    }
}

/// The folder, on a bpffs, that holds the fence's pins: `TENUO_PIN_DIR` if set.
pub fn pin_dir() -> PathBuf {
    variable("TENUO_PIN_DIR").unwrap_or_else(|| "/sys/fs/bpf/tenuo-agent".into())
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
