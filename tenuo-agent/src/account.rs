//! The host's accounts and groups. A static program crashes in the C library's name services.

use std::fs;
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
    /// `getent` is asked for a directory's accounts.
    pub fn find(name: &str) -> Option<Self> {
        let is_it = |it: &Self| it.name == name.trim();
        Self::local(is_it).or_else(|| {
            let table = Command::new("getent").args(["--", "passwd", name.trim()]).output().ok()?.stdout;
            find_row(&table, |row| Self::parse(row).filter(is_it))
        })
    }

    /// The first such account in `/etc/passwd`.
    pub fn local(is_it: impl Fn(&Self) -> bool) -> Option<Self> {
        find_row(&fs::read("/etc/passwd").ok()?, |row| Self::parse(row).filter(&is_it))
    }

    fn parse(row: &[&str]) -> Option<Self> {
        let [name, _, uid, gid, _, dir, ..] = *row else { return None };
        let (uid, gid) = (Uid::from_raw(uid.parse().ok()?), Gid::from_raw(gid.parse().ok()?));
        Some(Self { name: name.into(), uid, gid, dir: dir.into() })
    }
}

/// The id of a group in `/etc/group`.
pub fn local_group(name: &str) -> Option<u32> {
    find_row(&fs::read("/etc/group").ok()?, |row| row.get(2).filter(|_| row[0] == name)?.parse().ok())
}

fn find_row<T>(table: &[u8], read: impl Fn(&[&str]) -> Option<T>) -> Option<T> {
    String::from_utf8_lossy(table).lines().find_map(|row| read(&row.split(':').collect::<Vec<_>>()))
}
