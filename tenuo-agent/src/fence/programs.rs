//! Loads the programs once for each build, and pins them for every later process.

use std::fs;
use std::path::{Path, PathBuf};

use aya::maps::MapError;
use aya::programs::{Program, ProgramInfo};
use aya::{EbpfError, EbpfLoader, VerifierLogLevel};
use sha2::{Digest, Sha256};

use super::error::{Context, Result};
use super::hooks::HOOKS;
use super::maps::Maps;
use super::{btf, make_dir, names_in, remove_dir, tc};

/// Maps that only the programs use, and can do without. One that another build laid out otherwise is made anew.
const CACHES: [&str; 2] = ["OWNERS", "NAMES"];

/// One build's programs, bound to one set of maps.
pub struct Programs {
    dir: PathBuf,
    /// The descriptors keep the programs loaded, whatever happens to their pins.
    loaded: Vec<(&'static str, ProgramInfo, aya::programs::ProgramFd)>,
}

impl Programs {
    pub fn open(root: &Path, object: &[u8], maps: &Maps) -> Result<Self> {
        let mut digest = Sha256::new_with_prefix(object);
        maps.ids.iter().for_each(|(_, id)| digest.update(id.to_le_bytes()));
        let dir = root.join("programs").join(const_hex::encode(&digest.finalize()[..8]));
        if !names().all(|name| dir.join(name).exists()) {
            load(object, &maps.dir, &dir)?;
        }
        let open = |name| {
            let action = || format!("open {}", dir.join(name).display());
            let info = ProgramInfo::from_pin(dir.join(name)).context(action)?;
            let fd = info.fd().context(action)?;
            Ok((name, info, fd))
        };
        Ok(Self { loaded: names().map(open).collect::<Result<_>>()?, dir })
    }

    pub fn pin(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub fn id(&self, name: &str) -> Option<u32> {
        self.loaded.iter().find(|(known, ..)| *known == name).map(|(_, info, _)| info.id())
    }

    pub fn tag(&self, id: u32) -> Option<u64> {
        self.loaded.iter().find(|(_, info, _)| info.id() == id).map(|(_, info, _)| info.tag())
    }

    /// Whether `id` is the program `name` of this build, or of another that is pinned beside it.
    pub fn is_ours(&self, name: &str, id: u32) -> bool {
        self.id(name) == Some(id) || self.other_builds().any(|dir| pinned_id(&dir.join(name)) == Some(id))
    }

    /// The pin of a second copy of the link program. A tcx chain takes each program only once, so ours
    /// can move to the front without a gap only as its copy.
    pub fn spare_link(&self, object: &[u8], maps: &Maps) -> Result<PathBuf> {
        let dir = self.spare_dir();
        if !dir.join(tc::PROGRAM).exists() {
            load(object, &maps.dir, &dir)?;
        }
        Ok(dir.join(tc::PROGRAM))
    }

    /// Whether `id` is this build's link program or its copy.
    pub fn is_current_link(&self, id: u32) -> bool {
        self.id(tc::PROGRAM) == Some(id) || pinned_id(&self.spare_dir().join(tc::PROGRAM)) == Some(id)
    }

    fn spare_dir(&self) -> PathBuf {
        let mut dir = self.dir.clone().into_os_string();
        dir.push("-spare");
        dir.into()
    }

    /// Pins again each program whose pin was removed, and names those.
    pub fn restore_pins(&self) -> Result<Vec<&'static str>> {
        let mut restored = Vec::new();
        for (name, _, fd) in self.loaded.iter().filter(|(name, ..)| !self.pin(name).exists()) {
            make_dir(&self.dir)?;
            let pinned = crate::sys::bpf::pin(std::os::fd::AsFd::as_fd(fd), &self.pin(name));
            pinned.context(|| format!("pin program {name} again"))?;
            restored.push(*name);
        }
        Ok(restored)
    }

    /// Unpins every other build. What is still attached stays loaded.
    pub fn forget_other_builds(&self) -> Result<()> {
        self.other_builds().filter(|dir| *dir != self.spare_dir()).try_for_each(|dir| remove_dir(&dir))
    }

    fn other_builds(&self) -> impl Iterator<Item = PathBuf> {
        let all = self.dir.parent().unwrap_or(&self.dir);
        names_in(all).map(|name| all.join(name)).filter(|dir| *dir != self.dir)
    }
}

fn pinned_id(pin: &Path) -> Option<u32> {
    ProgramInfo::from_pin(pin).map(|info| info.id()).ok()
}

fn names() -> impl Iterator<Item = &'static str> {
    HOOKS.iter().map(|hook| hook.program).chain([tc::PROGRAM])
}

fn load(object: &[u8], maps: &Path, dir: &Path) -> Result<()> {
    let offsets = btf::offsets()?;
    let mut loader = EbpfLoader::new();
    loader
        .default_map_pin_directory(maps)
        .override_global("OFFSETS", &offsets, true)
        .verifier_log_level(VerifierLogLevel::DEBUG);
    let mut ebpf = loop {
        match loader.load(object) {
            Err(EbpfError::MapError(MapError::IncompatiblePinnedMap { name, .. }))
                if CACHES.contains(&&*name) =>
            {
                fs::remove_file(maps.join(&name)).context(|| format!("replace map {name}"))?;
            }
            loaded => break loaded.context(|| "set up the fence's programs")?,
        }
    };

    remove_dir(dir)?;
    make_dir(dir)?;
    let loaded = ebpf.programs_mut().try_for_each(|(name, program)| {
        let action = || format!("load the eBPF program {name}");
        match program {
            Program::SchedClassifier(program) => program.load(),
            Program::CgroupSkb(program) => program.load(),
            Program::CgroupSock(program) => program.load(),
            Program::CgroupSockAddr(program) => program.load(),
            _ => Err(aya::programs::ProgramError::UnexpectedProgramType),
        }
        .context(action)?;
        program.pin(dir.join(name)).context(action)
    });
    if loaded.is_err() {
        let _ = fs::remove_dir_all(dir);
    }
    loaded
}
