//! PID 1 of a sandbox: builds the root, then reaps orphans. When it ends, the kernel ends the rest.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::symlink;
use std::path::Path;

use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, chdir, pivot_root};

use crate::confine::{Confinement, Profile, User};
use crate::sandbox::error::{Result, Step};
use crate::sandbox::layout::{Layout, Mount};
use crate::sandbox::link::Link;
use crate::sys::locate;
use crate::sys::mount::{make_private, restrict_tree};
use crate::sys::process::Fork;

/// Where the host's root is while the sandbox's is built.
const HOST: &str = "/.host";

const NONE: Option<&str> = None;

/// Starts init in new namespaces. It sends a `Result<()>` once the root is built.
pub(super) fn start(layout: &Layout, user: User, cgroup: BorrowedFd) -> Result<(Pid, Link)> {
    let (ours, theirs) = Link::pair()?;
    let namespaces = CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWIPC;
    let end = theirs.descriptor();
    let init = Fork { namespaces, cgroup: Some(cgroup), keep: Some(&[end.as_fd()]) }.run(|| {
        let confinement = Confinement { user, grants: Vec::new(), profile: Profile::Service };
        let ready = build_root(layout, user).and_then(|()| super::confine_child(&confinement));
        // A send that fails means that the keeper ended before its death could be signalled.
        if theirs.send(&ready).is_err() || ready.is_err() {
            return 1;
        }
        while SigSet::from(Signal::SIGCHLD).wait().is_ok() {
            while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok_and(|it| it != WaitStatus::StillAlive) {}
        }
        1
    });
    Ok((init.step("make the sandbox's namespaces")?, ours))
}

fn build_root(layout: &Layout, user: User) -> Result<()> {
    umask(Mode::from_bits_truncate(0o022));
    leave_host_root().step("give the sandbox a root of its own")?;
    for (path, kind) in &layout.mounts {
        attach(path, kind, user).step(format_args!("mount {path:?} in the sandbox"))?;
    }
    umount2(HOST, MntFlags::MNT_DETACH).step("unmount the host's root")?;
    fs::remove_dir(HOST).step("unmount the host's root")?;
    for (link, target) in layout.links.iter().filter(|(link, _)| !link.exists()) {
        match link.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| symlink(target, link)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            result => result.step(format_args!("link {link:?} in the sandbox"))?,
        }
    }
    Ok(())
}

fn leave_host_root() -> io::Result<()> {
    // Any folder will do, since the pivot uncovers it again.
    let stage = "/proc";
    make_private()?;
    new_mount("tmpfs", stage.as_ref(), "mode=0755")?;
    let host = format!("{stage}{HOST}");
    fs::create_dir(&host)?;
    pivot_root(stage, host.as_str())?;
    chdir("/")?;
    new_mount("proc", "/proc".as_ref(), "hidepid=invisible")
}

fn attach(path: &Path, kind: &Mount, User { uid, gid }: User) -> io::Result<()> {
    let sealed = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NODEV;
    match kind {
        Mount::Host { source, writable } => {
            let read_only = if *writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
            let no_devices = if path.starts_with("/dev") { 0 } else { libc::MOUNT_ATTR_NODEV };
            bind(source, path, read_only | no_devices)
        }
        Mount::Private => new_mount("tmpfs", path, &format!("mode=1777,uid={uid},gid={gid}")),
        Mount::Folder => fs::create_dir_all(path),
        Mount::Terminals => {
            fs::create_dir_all(path)?;
            Ok(mount(
                Some("devpts"),
                path,
                Some("devpts"),
                MsFlags::MS_NOSUID,
                Some("ptmxmode=0666,mode=0600"),
            )?)
        }
        Mount::Hidden if path.is_dir() => new_mount("tmpfs", path, "mode=0"),
        // A device cannot be opened on a mount that allows none.
        Mount::Hidden if path.exists() => bind("/dev/null".as_ref(), path, sealed),
        Mount::Hidden => Ok(()),
    }
}

fn new_mount(kind: &str, path: &Path, options: &str) -> io::Result<()> {
    fs::create_dir_all(path)?;
    Ok(mount(Some(kind), path, Some(kind), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some(options))?)
}

fn bind(source: &Path, path: &Path, attributes: u64) -> io::Result<()> {
    // The path had no link in it when it was planned. One that appeared since is someone's trap.
    let how = OpenHow::new().flags(OFlag::O_PATH).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    let source = Path::new(HOST).join(source.trim_prefix("/"));
    let source = File::from(openat2(AT_FDCWD, &source, how)?);
    if source.metadata()?.is_dir() {
        fs::create_dir_all(path)?;
    } else if !path.exists() {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::create_new(path)?;
    }
    let opened = locate::fd_path(&source);
    mount(Some(&opened), path, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
    restrict_tree(path, attributes | libc::MOUNT_ATTR_NOSUID)
}
