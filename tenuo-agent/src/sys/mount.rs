//! Changes mounts.

#![expect(unsafe_code, reason = "nix has no mount_setattr")]

use std::io;
use std::path::Path;

use nix::NixPath;
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

pub const USUAL_BPFFS: &str = "/sys/fs/bpf";

/// Keeps later mounts from leaving the caller's mount namespace.
pub fn make_private() -> nix::Result<()> {
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)
}

/// Whether `path` is on a bpffs, or would be if it were made.
pub fn is_on_bpffs(path: &Path) -> bool {
    path.ancestors().find_map(|dir| statfs(dir).ok()).is_some_and(|fs| fs.filesystem_type() == BPF_FS_MAGIC)
}

/// Mounts a bpffs that only root can enter.
pub fn bpffs(dir: impl AsRef<Path>) -> nix::Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("bpf"), dir.as_ref(), Some("bpf"), flags, Some("mode=0700"))
}

/// Sets `MOUNT_ATTR_*` flags on the mount at `path` and on every mount below it.
pub fn restrict_tree(path: &Path, attributes: u64) -> io::Result<()> {
    let change = libc::mount_attr { attr_set: attributes, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (call, size) = (libc::SYS_mount_setattr, size_of_val(&change));
    // SAFETY: the kernel only reads the string and the `size` bytes of `change`, which outlive the call.
    let result = path.with_nix_path(|path| unsafe {
        libc::syscall(call, libc::AT_FDCWD, path.as_ptr(), libc::AT_RECURSIVE, &raw const change, size)
    })?;
    Errno::result(result)?;
    Ok(())
}
