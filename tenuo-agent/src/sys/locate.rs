//! Finds network namespaces and the processes in them.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::statfs::{NSFS_MAGIC, fstatfs};
use procfs::process::Process;

use super::netns::NetNs;

/// The namespace with this cookie. Its inode number only shortens the search.
pub fn by_cookie(cookie: u64, inode: u64, near: u32) -> Option<NetNs> {
    namespaces(near).find(|netns| netns.inode() == inode && netns.cookie().is_ok_and(|found| found == cookie))
}

/// With too few, a search finds nothing.
pub fn has_descriptors_to_search() -> bool {
    (0..8).map(|_| NetNs::current()).collect::<io::Result<Vec<_>>>().is_ok()
}

/// Whether a process is in the namespace with this cookie. Where a search would miss it, this fails.
pub fn is_inhabited(cookie: u64, inode: u64) -> io::Result<bool> {
    for entry in fs::read_dir("/proc")? {
        let path = entry?.path().join("ns/net");
        if fs::metadata(&path).is_ok_and(|file| file.ino() == inode) && NetNs::open(path)?.cookie()? == cookie
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Every network namespace that a process or a name holds, each once, likeliest first.
pub fn namespaces(near: u32) -> impl Iterator<Item = NetNs> {
    let family = move || {
        let parent = |&pid: &u32| Process::new(pid.cast_signed()).ok()?.stat().ok()?.ppid.try_into().ok();
        std::iter::successors(Some(near), parent).take_while(|&pid| pid != 0)
    };
    let of_process = |pid| NetNs::of_process(pid).ok();
    let named = move |pid| named_by(pid).into_iter();
    let held = |pid: u32| {
        let dir = PathBuf::from(format!("/proc/{pid}"));
        let threads = names_in(&dir.join("task")).map(|thread| format!("task/{thread}/ns/net"));
        let paths = threads.chain(names_in(&dir.join("fd")).map(|fd| format!("fd/{fd}")));
        let is_netns =
            |path: &PathBuf| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().starts_with("net:["));
        paths.map(move |path| dir.join(path)).filter(is_netns).filter_map(open_namespace)
    };
    let later = |list: fn() -> Vec<u32>| std::iter::once_with(list).flatten();
    let mut seen = HashSet::new();
    NetNs::current()
        .into_iter()
        .chain(family().filter_map(of_process))
        .chain([near, std::process::id()].into_iter().flat_map(named))
        .chain(family().flat_map(held))
        .chain(later(pids).filter_map(of_process))
        .chain(later(pids).flat_map(held))
        .filter(move |netns| seen.insert(netns.inode()))
}

/// The namespaces that `ip netns` would list for a process.
///
/// The process may be hostile, so no link leads out of its root, and nothing but a namespace is opened.
pub fn named_by(pid: u32) -> Vec<NetNs> {
    let Ok(root) = fs::File::open(format!("/proc/{pid}/root")) else { return Vec::new() };
    let pin = |path: &str| pin_in(&root, Path::new(path)).ok()?;
    let dirs = ["run/netns", "var/run/netns"].into_iter().filter_map(|dir| Some((dir, pin(dir)?)));
    let files = dirs.flat_map(|(dir, fd)| {
        names_in(&fd_path(&fd))
            .take(4096)
            .filter_map(|name| pin(&format!("{dir}/{name}")))
            .collect::<Vec<_>>()
    });
    files.filter_map(|fd| open_namespace(fd_path(&fd))).collect()
}

/// Holds what is at `path` without opening it. No link on the way leads out of `root`.
/// It fails only if this process is short of something.
pub fn pin_in(root: &fs::File, path: &Path) -> io::Result<Option<std::os::fd::OwnedFd>> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_IN_ROOT);
    match openat2(root, path, how) {
        Err(errno @ (Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM)) => Err(errno.into()),
        result => Ok(result.ok()),
    }
}

/// Opens what `path` leads to only if it is a namespace: opening a FIFO or a device could block or act.
pub fn open_namespace(path: PathBuf) -> Option<NetNs> {
    let fd = nix::fcntl::open(&path, OFlag::O_PATH | OFlag::O_CLOEXEC, nix::sys::stat::Mode::empty()).ok()?;
    (fstatfs(&fd).ok()?.filesystem_type() == NSFS_MAGIC).then(|| NetNs::open(fd_path(&fd)).ok())?
}

pub fn fd_path(fd: &impl std::os::fd::AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

/// The names in a folder; none if it is missing.
pub fn names_in(dir: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}

/// As [`try_pids`], for callers to whom a failure means the same as no process.
pub fn pids() -> Vec<u32> {
    try_pids().unwrap_or_default()
}

pub fn try_pids() -> io::Result<Vec<u32>> {
    ids_in("/proc")
}

/// The numbers in a folder of `/proc`; none if its process has ended.
pub fn ids_in(dir: &str) -> io::Result<Vec<u32>> {
    let id = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    match fs::read_dir(dir).and_then(|all| all.filter_map(|entry| entry.map(id).transpose()).collect()) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(Vec::new()),
        ids => ids,
    }
}

pub fn is_in(pid: u32, netns: &NetNs) -> bool {
    fs::metadata(format!("/proc/{pid}/ns/net")).is_ok_and(|file| file.ino() == netns.inode())
}

pub fn threads(pid: u32) -> io::Result<Vec<u32>> {
    ids_in(&format!("/proc/{pid}/task"))
}

/// A live thread of a process. `/proc` shows little of one whose main thread has exited, but it runs on.
pub fn live(pid: u32) -> io::Result<Option<u32>> {
    let is_live = |id: &u32| Path::new(&format!("/proc/{id}/ns/net")).exists();
    Ok(if is_live(&pid) { Some(pid) } else { threads(pid)?.into_iter().find(is_live) })
}

/// As [`try_in_cgroup`], for callers to whom a failure means the same as no process.
pub fn in_cgroup(dir: &Path) -> Vec<u32> {
    try_in_cgroup(dir).unwrap_or_default()
}

/// A live thread of each process in a cgroup and in those below it. A removed cgroup has none.
pub fn try_in_cgroup(dir: &Path) -> io::Result<Vec<u32>> {
    let read = || {
        let procs = fs::read_to_string(dir.join("cgroup.procs"))?;
        let threads = procs.lines().filter_map(|pid| live(pid.parse().ok()?).transpose());
        let mut all = threads.collect::<io::Result<Vec<_>>>()?;
        // Folders count their subfolders among their links, which spares listing a cgroup's many files.
        if fs::metadata(dir)?.nlink() > 2 {
            for below in
                fs::read_dir(dir)?.flatten().filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()))
            {
                all.extend(try_in_cgroup(&below.path())?);
            }
        }
        Ok(all)
    };
    read().or_else(|error: io::Error| match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENODEV) => Ok(Vec::new()),
        _ => Err(error),
    })
}

/// A process's cgroup, as a path below the root of the v2 tree.
pub fn cgroup_of(pid: u32) -> Option<PathBuf> {
    let cgroups = Process::new(pid.cast_signed()).ok()?.cgroups().ok()?;
    Some(cgroups.into_iter().find(|cgroup| cgroup.hierarchy == 0)?.pathname.trim_start_matches('/').into())
}

/// When a process started, in ticks after the boot.
pub fn started(pid: u32) -> Option<u64> {
    Some(Process::new(pid.cast_signed()).ok()?.stat().ok()?.starttime)
}
