//! The host's accounts, by name.

use std::path::PathBuf;
use std::process::Command;

use nix::unistd::{Gid, Uid};

#[derive(Clone, Debug)]
pub struct Account {
    pub name: String,
    pub uid: Uid,
    pub gid: Gid,
    pub dir: PathBuf,
}

impl Account {
    /// A static program crashes in the C library's name services, so `getent` is asked for a directory's accounts.
    pub fn find(name: &str) -> Option<Self> {
        let among = |table: Vec<u8>| {
            String::from_utf8_lossy(&table).lines().filter_map(Self::parse).find(|it| it.name == name.trim())
        };
        let directory = || Command::new("getent").args(["--", "passwd", name.trim()]).output().ok();
        std::fs::read("/etc/passwd").ok().and_then(among).or_else(|| among(directory()?.stdout))
    }

    fn parse(row: &str) -> Option<Self> {
        let [name, _, uid, gid, _, dir, ..] = row.split(':').collect::<Vec<_>>()[..] else { return None };
        let (uid, gid) = (Uid::from_raw(uid.parse().ok()?), Gid::from_raw(gid.parse().ok()?));
        Some(Self { name: name.into(), uid, gid, dir: dir.into() })
    }
}
