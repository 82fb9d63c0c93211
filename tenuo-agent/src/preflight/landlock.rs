//! Does Landlock really allow and deny?

use std::fs;
use std::io::ErrorKind;

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr,
};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::check::{Check, Step, Trial, on_own_thread, require};
use crate::confine::MIN_LANDLOCK_ABI;
use crate::sys::privileges;

pub(super) const NAME: &str = "landlock";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Landlock {
    /// `None` if Landlock is absent or switched off.
    pub abi: Option<u32>,
    pub check: Check,
}

/// Tries Landlock on a thread of its own. It needs no privilege, and leaves the caller as it was.
pub fn probe() -> Landlock {
    let abi = privileges::landlock_abi();
    let newer = "boot Linux 6.2 or later, built with CONFIG_SECURITY_LANDLOCK=y";
    let unblock = "allow the landlock_* system calls in the seccomp profile that this runs under";
    let check = match abi.map(|abi| (abi, on_own_thread(|| allow_and_deny(abi)))) {
        Err(Errno::ENOSYS) => Check::fail(NAME, "absent: not built into this kernel", newer),
        Err(Errno::EOPNOTSUPP) => Check::fail(
            NAME,
            "switched off: built in, but not started at boot",
            "add `landlock` to the kernel's `lsm=` boot parameter (/sys/kernel/security/lsm has today's list)",
        ),
        Err(errno) => Check::fail(NAME, format!("cannot ask for its ABI: {errno}"), unblock),
        Ok((abi, Err(problem))) => Check::fail(NAME, format!("ABI {abi}, but {problem}"), unblock),
        Ok((abi, Ok(()))) if abi < MIN_LANDLOCK_ABI => Check::fail(
            NAME,
            format!("ABI {abi} cannot stop a file from being truncated; ABI {MIN_LANDLOCK_ABI} is needed"),
            newer,
        ),
        Ok((abi, Ok(()))) => Check::pass(NAME, format!("ABI {abi}; allowed one folder and denied another")),
    };
    Landlock { abi: abi.ok(), check }
}

fn allow_and_deny(abi: u32) -> Trial {
    let (allowed, denied) = ("/proc", "/");
    fs::read_dir(denied).step("list / before Landlock is on")?;
    let rights = AccessFs::from_all(ABI::from(abi.min(MIN_LANDLOCK_ABI).cast_signed()));
    let rule = PathBeneath::new(PathFd::new(allowed).step("open /proc")?, AccessFs::ReadDir);
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(rights)
        .and_then(Ruleset::create)
        .and_then(|ruleset| ruleset.add_rule(rule)?.restrict_self())
        .step("enforce a ruleset")?;
    fs::read_dir(allowed).step("list an allowed folder")?;
    let refused = fs::read_dir(denied).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
    require(refused, "a denied folder could still be listed")
}
