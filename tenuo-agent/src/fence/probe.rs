//! Tries the fence's needs for preflight. It uses throwaway namespaces, and leaves nothing behind.

use std::path::Path;

use nix::sched::{CloneFlags, unshare};

use super::error::{Context, Result};
use super::tc::{self, HostEnd, TcKind};
use super::{Fences, btf};
use crate::sys::mount;
use crate::sys::netns::{LOOPBACK, NetNs};

/// Whether the kernel's BTF names the fields that the programs read. It needs no privilege.
pub fn btf() -> Result<()> {
    btf::offsets().map(drop)
}

/// Loads every program, attaches the link program to a throwaway link, and says how it attached.
pub fn load_and_attach() -> Result<TcKind> {
    let netns = NetNs::create().context(|| "make a network namespace")?;
    let attempt = || {
        // The mount, and with it every pin, goes when this thread does.
        let dir = Path::new("/sys/fs");
        unshare(CloneFlags::CLONE_NEWNS)
            .and_then(|()| mount::make_private())
            .and_then(|()| mount::bpffs(dir))
            .context(|| "mount a private bpffs")?;
        let fences = Fences::open(dir)?;
        let end = HostEnd { netns: &netns, index: LOOPBACK };
        let (kind, _) = end.chain().context(|| "list a link's programs")?;
        end.attach(kind, &fences.programs()?.pin(tc::PROGRAM), &dir.join("link"))?;
        Ok(kind)
    };
    netns.run(attempt).context(|| "enter a network namespace")?
}
