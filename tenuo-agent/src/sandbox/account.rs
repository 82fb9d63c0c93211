//! Chooses the user that a workload runs as.

use std::{env, fs};

use super::error::{Result, SandboxError};
use crate::confine::User;
use crate::openshell::policy::Process;

/// The name that OpenShell's images give their user. Few hosts have it.
const OPENSHELL_ACCOUNT: &str = "sandbox";

/// The policy's user and group; else those that ran `sudo`; else nobody's. Never root's.
pub(super) fn choose(process: &Process) -> Result<User> {
    let sudo = |name| env::var(name).ok()?.parse().ok().filter(|&id| id != 0);
    let usual = sudo("SUDO_UID").zip(sudo("SUDO_GID")).map_or(User::NOBODY, |(uid, gid)| User { uid, gid });
    let uid = id("run_as_user", &process.run_as_user, "/etc/passwd")?;
    let own_group =
        |uid: u32| field("/etc/passwd", 2, &uid.to_string(), 3).filter(|&gid| gid != 0).unwrap_or(uid);
    let gid = id("run_as_group", &process.run_as_group, "/etc/group")?.or(uid.map(own_group));
    Ok(User { uid: uid.unwrap_or(usual.uid), gid: gid.unwrap_or(usual.gid) })
}

pub(super) fn name(user: User) -> String {
    text_field("/etc/passwd", 2, &user.uid.to_string(), 0).unwrap_or_else(|| OPENSHELL_ACCOUNT.into())
}

fn id(key: &str, value: &str, table: &str) -> Result<Option<u32>> {
    let id = match value {
        "" => return Ok(None),
        OPENSHELL_ACCOUNT => return Ok(field(table, 0, value, 2).filter(|&id| id != 0)),
        number => number.parse().ok().filter(|id| (1..u32::MAX).contains(id)),
    };
    id.map(Some).ok_or_else(|| {
        SandboxError::Config(format!(
            "`process.{key}` is {value:?}; as in OpenShell, it must be `sandbox` or a numeric id other than 0"
        ))
    })
}

fn field(table: &str, by: usize, key: &str, column: usize) -> Option<u32> {
    text_field(table, by, key, column)?.parse().ok()
}

/// A static program cannot load the C library's name services, so this reads the file.
fn text_field(table: &str, by: usize, key: &str, column: usize) -> Option<String> {
    let text = fs::read_to_string(table).ok()?;
    let row = text.lines().find(|row| row.split(':').nth(by) == Some(key))?;
    row.split(':').nth(column).map(String::from)
}
