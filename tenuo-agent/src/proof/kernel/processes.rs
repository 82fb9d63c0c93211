//! Reads `/proc` for processes that may be hostile. A process is named by any live thread of it.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;

use procfs::FromRead;
use procfs::process::{Process, Status};

/// Past these a sandbox is not read, so that it cannot keep the prover from the others.
pub const MAX_THREADS: usize = 4096;
pub const MAX_DESCRIPTORS: usize = 100_000;

pub fn too_many(what: &str, limit: usize) -> io::Error {
    io::Error::other(format!("the sandbox has more than {limit} {what}, which is too many to check"))
}

/// The status of each thread of these processes, with the thread's id.
pub fn threads(pids: &[u32]) -> io::Result<Vec<(u32, Status)>> {
    let mut all = Vec::new();
    let ids = pids.iter().map(|&pid| crate::sys::locate::threads(pid));
    for tid in ids.collect::<io::Result<Vec<_>>>()?.concat() {
        if all.len() == MAX_THREADS {
            return Err(too_many("threads", MAX_THREADS));
        }
        // A main thread that has exited lingers with its old capabilities.
        all.extend(status(tid)?.filter(|_| namespace(tid, "net").is_some()).map(|status| (tid, status)));
    }
    Ok(all)
}

/// `None` if it has ended. A process chooses its name, which need not be UTF-8.
pub fn status(pid: u32) -> io::Result<Option<Status>> {
    match fs::read(format!("/proc/{pid}/status")) {
        Err(error) if is_gone(&error) => Ok(None),
        bytes => {
            Status::from_read(String::from_utf8_lossy(&bytes?).as_bytes()).map(Some).map_err(io::Error::other)
        }
    }
}

/// Whether an error from `/proc` says that the process has ended. A mount table says so with `EINVAL`.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH | libc::EINVAL))
}

pub fn namespace(pid: u32, kind: &str) -> Option<u64> {
    Some(fs::metadata(format!("/proc/{pid}/ns/{kind}")).ok()?.ino())
}

pub fn process(pid: u32) -> Option<Process> {
    Process::new(pid.cast_signed()).ok()
}

pub fn name(pid: u32) -> String {
    let comm = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    format!("process {pid} ({})", String::from_utf8_lossy(comm.trim_ascii_end()))
}
