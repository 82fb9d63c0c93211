//! The running sandboxes: a file for each in the state folder, locked for as long as its keeper lives.
//!
//! The first line names the cgroup, so that what a killed keeper leaves can be removed. The second is
//! written once the sandbox is up.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::fcntl::{FcntlArg, fcntl};
use serde::{Deserialize, Serialize};

use super::link::encode;
use crate::confine::{Grant, User};
use crate::sandbox_id::SandboxId;

const VERSION: u32 = 1;

/// An embedded sandbox that is up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Running {
    pub id: SandboxId,
    /// The sandbox's init, which is in the workload's namespaces and cgroup.
    pub pid: u32,
    /// The process that holds the supervisor's network namespace.
    pub keeper_pid: u32,
    /// The file that it was started with. An edit that was refused is in it, and not in force.
    pub policy_file: PathBuf,
    /// A copy of the policy that is in force.
    pub policy_in_force: PathBuf,
    pub(super) cgroup: PathBuf,
    pub(super) user: User,
    pub(super) grants: Vec<Grant>,
    pub(super) workdir: PathBuf,
    pub(super) environment: BTreeMap<String, String>,
}

impl Running {
    /// A command whose further arguments run inside the sandbox.
    pub fn command(&self) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.args(["exec", "--sandbox", self.id.as_str(), "--"]);
        command
    }
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    cgroup: PathBuf,
}

/// Finds a running embedded sandbox. Only root may look.
pub fn find(state_dir: &Path, id: &SandboxId) -> io::Result<Option<Running>> {
    let mut file = match File::open(entry_path(state_dir, id)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    Ok(if is_held(&file)? { read(&mut file)?.1 } else { None })
}

/// The sole right to an id.
pub(super) struct Claim {
    file: File,
    path: PathBuf,
    /// Whether the entry still names what a killed keeper left, which someone must try again to remove.
    has_remains: bool,
}

impl Claim {
    /// Gives `None` if the id is in use.
    pub fn take(state_dir: &Path, id: &SandboxId) -> io::Result<Option<Self>> {
        let path = entry_path(state_dir, id);
        DirBuilder::new().mode(0o700).recursive(true).create(folder(state_dir))?;
        loop {
            let file = OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(&path)?;
            match fcntl(&file, FcntlArg::F_OFD_SETLK(&whole_file())) {
                Err(nix::Error::EAGAIN) => return Ok(None),
                result => result?,
            };
            // The last holder may have removed the file between our open and our lock.
            let about = file.metadata()?;
            if about.nlink() > 0 {
                return Ok(Some(Self { file, path, has_remains: about.len() > 0 }));
            }
        }
    }

    /// The cgroup that a killed keeper wrote here.
    pub fn remains(&mut self) -> io::Result<Option<PathBuf>> {
        Ok(read(&mut self.file)?.0.map(|header| header.cgroup))
    }

    pub fn forget_remains(&mut self) -> io::Result<()> {
        self.file.set_len(0).inspect(|()| self.has_remains = false)
    }

    pub fn note_cgroup(&mut self, cgroup: &Path) -> io::Result<()> {
        self.file.write_all(&encode(&Header { version: VERSION, cgroup: cgroup.into() })?)
    }

    pub fn publish(&mut self, running: &Running) -> io::Result<()> {
        self.file.write_all(&encode(running)?)
    }

    pub fn policy_copy(&self) -> PathBuf {
        self.path.with_extension("yaml")
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.has_remains {
            return;
        }
        // An entry that stays is unlocked, so it counts as gone.
        let _ = fs::remove_file(self.policy_copy());
        let _ = fs::remove_file(&self.path);
    }
}

/// The ids of the entries whose keepers were killed.
pub(super) fn abandoned(state_dir: &Path) -> impl Iterator<Item = SandboxId> {
    fs::read_dir(folder(state_dir)).into_iter().flatten().flatten().filter_map(|entry| {
        let id = entry.file_name().to_str()?.strip_suffix(".jsonl")?.parse().ok()?;
        let file = File::open(entry.path()).ok()?;
        (!is_held(&file).ok()? && file.metadata().ok()?.len() > 0).then_some(id)
    })
}

fn read(file: &mut File) -> io::Result<(Option<Header>, Option<Running>)> {
    let mut text = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut text))?;
    let mut lines = text.lines();
    let header = lines.next().and_then(|line| serde_json::from_str::<Header>(line).ok());
    if header.as_ref().is_some_and(|header| header.version > VERSION) {
        return Err(io::Error::other("a newer tenuo-agent started this sandbox; use that one"));
    }
    Ok((header, lines.next().and_then(|line| serde_json::from_str(line).ok())))
}

/// Asks without locking, so that a look never makes a claim fail.
fn is_held(file: &File) -> io::Result<bool> {
    let mut holder = whole_file();
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut holder))?;
    Ok(i32::from(holder.l_type) != libc::F_UNLCK)
}

fn whole_file() -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}

fn folder(state_dir: &Path) -> PathBuf {
    state_dir.join("sandboxes")
}

fn entry_path(state_dir: &Path, id: &SandboxId) -> PathBuf {
    folder(state_dir).join(format!("{id}.jsonl"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_killed_keepers_entry_stays_until_its_remains_are_forgotten() {
        let (dir, id) = (tempfile::tempdir().unwrap(), "a".parse().unwrap());
        let take = || Claim::take(dir.path(), &id).unwrap().unwrap();
        drop(take());
        fs::write(entry_path(dir.path(), &id), r#"{"version": 1, "cgroup": "/left"}"#).unwrap();
        for _ in 0..2 {
            assert_eq!(take().remains().unwrap(), Some("/left".into()));
        }
        take().forget_remains().unwrap();
        assert!(!entry_path(dir.path(), &id).exists());
    }
}
