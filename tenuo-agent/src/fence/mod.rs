//! The eBPF fence: loading, attaching, pinning, reading back and removing it. See `docs/fence.md`.
//!
//! All state is in the kernel, below one folder of a bpffs, so any process can pick it up.

mod add;
mod attempts;
mod btf;
mod error;
mod fault;
mod handle;
mod hooks;
mod inspect;
pub mod links;
mod maps;
mod pins;
pub mod probe;
mod programs;
mod record;
mod remove;
mod tc;
mod unfenced;

use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use add::Plan;
pub use attempts::{Attempts, Process};
pub use error::Error;
use error::{Context, Result};
pub use fault::Fault;
pub use handle::Fence;
pub use inspect::{Attached, AttachedProgram, Reading};
use maps::Maps;
use programs::Programs;
pub use record::{Allowed, FencedLink, Mode, Origin, Record, Topology, Unfenced};
pub use tc::TcKind;
pub use tenuo_ebpf::Counters;

use crate::sandbox_id::SandboxId;
use crate::sys::locate::names_in;
use crate::sys::mount::{self, USUAL_BPFFS};

/// The built programs of `tenuo-ebpf`. The ELF parser needs them aligned.
pub static OBJECT: &[u8] = aya::include_bytes_aligned!("programs.o");

/// The fences below one pin folder.
pub struct Fences {
    dir: PathBuf,
    maps: Maps,
    object: &'static [u8],
    programs: OnceLock<Programs>,
}

impl Fences {
    /// Opens the pin folder, and makes it and the maps if they are missing.
    pub fn open(pin_dir: &Path) -> Result<Self> {
        Self::open_with(pin_dir, OBJECT)
    }

    /// Opens the pin folder if anything was ever fenced there. It changes nothing otherwise.
    pub fn open_existing(pin_dir: &Path) -> Result<Option<Self>> {
        let dir = layout_dir(pin_dir)?;
        let exists = dir.try_exists().context(|| format!("open {}", dir.display()))?;
        exists.then(|| Self::open(pin_dir)).transpose()
    }

    /// As [`Self::open`], with another build of the programs.
    pub fn open_with(pin_dir: &Path, object: &'static [u8]) -> Result<Self> {
        let dir = layout_dir(pin_dir)?;
        require_bpffs(pin_dir)?;
        make_dir(&dir)?;
        let _lock = lock(&dir)?;
        Ok(Self { maps: Maps::open(&dir.join("maps"))?, dir, object, programs: OnceLock::new() })
    }

    /// Every fenced sandbox, oldest first.
    pub fn list(&self) -> Result<Vec<Record>> {
        self.records(|_| true)
    }

    /// Those whose namespace's cookie is `wanted`. The others cost next to nothing.
    pub fn list_where(&self, wanted: impl Fn(u64) -> bool) -> Result<Vec<Record>> {
        self.records(|key| wanted(key.netns()))
    }

    /// The fences of one id. There is more than one only if several live sandboxes claim it.
    pub fn find(&self, id: &SandboxId) -> Result<Vec<Record>> {
        self.records(|key| key.is(id))
    }

    pub fn counters(&self, record: &Record) -> Result<Counters> {
        Ok(self.maps.counters.get(&record.netns)?.unwrap_or_default())
    }

    /// Loads the programs now, so that the first sandbox does not wait for the verifier.
    pub fn prepare(&self) -> Result<()> {
        let _lock = lock(&self.dir)?;
        self.programs().map(drop)
    }

    fn records(&self, wanted: impl Fn(&record::Key) -> bool) -> Result<Vec<Record>> {
        let mut records = self.maps.records.matching(wanted)?;
        records.retain(|record| !record.removed);
        records.sort_by_key(|record| record.fenced_at);
        Ok(records)
    }

    /// This build's programs. The caller holds the lock.
    fn programs(&self) -> Result<&Programs> {
        if let Some(programs) = self.programs.get() {
            return Ok(programs);
        }
        let programs = Programs::open(&self.dir, self.object, &self.maps)?;
        Ok(self.programs.get_or_init(|| programs))
    }
}

/// The folder of this layout. Beside a later one, its fences would seem to be missing.
fn layout_dir(pin_dir: &Path) -> Result<PathBuf> {
    let version = |name: &str| name.strip_prefix('v')?.parse::<u32>().ok();
    match names_in(pin_dir).find(|name| version(name) > version(tenuo_ebpf::LAYOUT)) {
        Some(newer) => Err(Error::NewerLayout(pin_dir.join(newer))),
        None => Ok(pin_dir.join(tenuo_ebpf::LAYOUT)),
    }
}

/// Checks that `pin_dir` will be on a bpffs. Like `bpftool`, it mounts the usual one if need be.
fn require_bpffs(pin_dir: &Path) -> Result<()> {
    if mount::is_on_bpffs(pin_dir) {
        return Ok(());
    }
    if !pin_dir.starts_with(USUAL_BPFFS) {
        return Err(Error::NotBpffs(pin_dir.into()));
    }
    mount::bpffs(USUAL_BPFFS).context(|| format!("mount a bpffs at {USUAL_BPFFS}"))
}

fn make_dir(dir: &Path) -> Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .context(|| format!("make {}", dir.display()))
}

/// Removes a folder of pins, if it is there.
fn remove_dir(dir: &Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        result => result.context(|| format!("remove {}", dir.display())),
    }
}

/// Keeps other threads and processes from changing what `dir` guards, until the result is dropped.
fn lock(dir: &Path) -> Result<nix::fcntl::Flock<File>> {
    make_dir(dir)?;
    let file = File::open(dir).context(|| format!("open {}", dir.display()))?;
    let locked = nix::fcntl::Flock::lock(file, nix::fcntl::FlockArg::LockExclusive);
    locked.map_err(|(_, errno)| errno).context(|| format!("lock {}", dir.display()))
}
