use std::error::Error as StdError;
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;

use crate::sandbox_id::SandboxId;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0} is not on a bpffs; mount one with `mount -t bpf bpf DIR`, and set TENUO_PIN_DIR to a folder in it"
    )]
    NotBpffs(PathBuf),
    #[error(
        "there is no process {0}; pass the pid of a running process of the workload, as the host sees it"
    )]
    NoProcess(u32),
    #[error(
        "process {0} is in the host's own network namespace, which is never fenced; pass a process of the workload"
    )]
    HostNamespace(u32),
    #[error("that network namespace is already fenced as {0}; run `tenuo-agent fence remove {0}` first")]
    NamespaceTaken(SandboxId),
    #[error(
        "{0} already names the fence of another running sandbox; choose another id, or remove that fence"
    )]
    IdTaken(SandboxId),
    #[error("no sandbox {0} is fenced; `tenuo-agent fence list` shows those that are")]
    NotFenced(SandboxId),
    #[error(
        "the sandbox has no veth that leads to {0}; check the address, and the topology \
         (`loopback` is for a sandbox without links)"
    )]
    NoPath(IpAddr),
    #[error("a supervisor has one to four addresses (its pod's and its service's), not {0}")]
    PeerCount(usize),
    #[error(
        "{} sandboxes are fenced, which is the limit; `tenuo-agent fence list` clears ended ones",
        tenuo_ebpf::MAX_SANDBOXES
    )]
    Full,
    #[error("the fence's records have format {0}, from a newer tenuo-agent; upgrade this one")]
    NewerRecord(u64),
    #[error("{0} holds the fences of a newer tenuo-agent; upgrade this one")]
    NewerLayout(PathBuf),
    #[error("this needs root, so run it with sudo (cannot {action})")]
    Privilege { action: String, source: Box<dyn StdError + Send + Sync> },
    #[error("cannot {action}")]
    Kernel { action: String, source: Box<dyn StdError + Send + Sync> },
}

impl Error {
    pub(super) fn failed(action: String, source: Box<dyn StdError + Send + Sync>) -> Self {
        let is_denied = matches!(os_error(&*source), Some(libc::EPERM | libc::EACCES));
        if is_denied && !nix::unistd::geteuid().is_root() {
            Self::Privilege { action, source }
        } else {
            Self::Kernel { action, source }
        }
    }

    /// Whether what was looked for is not there any more.
    pub fn is_gone(&self) -> bool {
        os_error(self) == Some(libc::ENOENT)
    }

    /// Whether the caller asked for something that cannot be, as opposed to the kernel failing.
    pub fn is_usage(&self) -> bool {
        !matches!(self, Self::Privilege { .. } | Self::Kernel { .. } | Self::Full)
    }
}

/// Names the step that failed.
pub trait Context<T> {
    fn context<S: Into<String>>(self, action: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: StdError + Send + Sync + 'static> Context<T> for std::result::Result<T, E> {
    fn context<S: Into<String>>(self, action: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|error| Error::failed(action().into(), Box::new(error)))
    }
}

/// The `errno` at the bottom of an error.
pub fn os_error(error: &(dyn StdError + 'static)) -> Option<i32> {
    std::iter::successors(Some(error), |&error| error.source()).find_map(|error| {
        let from_nix = error.downcast_ref::<nix::Error>().map(|&errno| errno as i32);
        from_nix.or_else(|| error.downcast_ref::<io::Error>()?.raw_os_error())
    })
}
