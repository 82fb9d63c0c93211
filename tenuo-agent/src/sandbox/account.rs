//! Chooses the user that a workload runs as.

use std::env;

use super::error::{Result, SandboxError};
use crate::account::{Account, local_group};
use crate::confine::User;
use crate::openshell::policy::Process;

/// The name that OpenShell's images give their user. Few hosts have it.
const OPENSHELL_ACCOUNT: &str = "sandbox";

/// The policy's user and group; else those that ran `sudo`; else nobody's. Never root's.
pub(super) fn choose(process: &Process) -> Result<User> {
    let sudo = |name| env::var(name).ok()?.parse().ok().filter(|&id| id != 0);
    let usual = sudo("SUDO_UID").zip(sudo("SUDO_GID")).map_or(User::NOBODY, |(uid, gid)| User { uid, gid });
    let uid = id("run_as_user", &process.run_as_user, |name| {
        Some(Account::local(|it| it.name == name)?.uid.as_raw())
    })?;
    let own_group = |uid: u32| of_uid(uid).map(|it| it.gid.as_raw()).filter(|&gid| gid != 0).unwrap_or(uid);
    let gid = id("run_as_group", &process.run_as_group, local_group)?.or(uid.map(own_group));
    Ok(User { uid: uid.unwrap_or(usual.uid), gid: gid.unwrap_or(usual.gid) })
}

pub(super) fn name(user: User) -> String {
    of_uid(user.uid).map_or(OPENSHELL_ACCOUNT.into(), |it| it.name)
}

fn id(key: &str, value: &str, look_up: fn(&str) -> Option<u32>) -> Result<Option<u32>> {
    let id = match value {
        "" => return Ok(None),
        OPENSHELL_ACCOUNT => return Ok(look_up(value).filter(|&id| id != 0)),
        number => number.parse().ok().filter(|id| (1..u32::MAX).contains(id)),
    };
    id.map(Some).ok_or_else(|| {
        SandboxError::Config(format!(
            "`process.{key}` is {value:?}; as in OpenShell, it must be `sandbox` or a numeric id other than 0"
        ))
    })
}

fn of_uid(uid: u32) -> Option<Account> {
    Account::local(|it| it.uid.as_raw() == uid)
}
