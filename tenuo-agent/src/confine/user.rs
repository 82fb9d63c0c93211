use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::prctl;
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use serde::{Deserialize, Serialize};

use crate::sys::privileges;

/// A user and its one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    /// False only if the path's owner and mode rule it out. With an ACL, the group's bits are the most that
    /// anyone besides the owner is given.
    pub fn may_write(self, path: &Path) -> bool {
        !path.metadata().is_ok_and(|it| it.uid() != self.uid && it.mode() & 0o022 == 0)
    }

    pub const NOBODY: Self = Self { uid: 65534, gid: 65534 };

    /// Becomes this user, with all five capability sets empty and no way to gain privileges.
    ///
    /// Until the process runs another program, others of the same user cannot read its memory.
    pub fn assume(self) -> io::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        privileges::clear_bounding_set()?;
        setgroups(&[])?;
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, uid)?;
        privileges::clear_capabilities()?;
        prctl::set_dumpable(false)?;
        Ok(prctl::set_no_new_privs()?)
    }
}
