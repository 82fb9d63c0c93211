//! Restricts a whole tree of mounts.

#![expect(unsafe_code, reason = "nix has no mount_setattr")]

use std::io;
use std::path::Path;

use nix::NixPath;
use nix::errno::Errno;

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
