//! The cgroup hooks. Sandboxes in one cgroup share them, so that no call is counted twice.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aya::programs::links::FdLink;
use aya::programs::{
    CgroupAttachMode, CgroupSkb, CgroupSkbAttachType, CgroupSock, CgroupSockAddr,
    CgroupSockAddrAttachType as Call, CgroupSockAttachType, ProgramError,
};

use super::error::{Context, Result};
use super::programs::Programs;
use super::record::Record;
use super::{Fences, pins};
use crate::sys::bpf::{self, Chain};
use crate::sys::cgroup;
use crate::sys::locate;
use crate::sys::netns::NetNs;

pub struct Hook {
    pub program: &'static str,
    kind: Kind,
    /// Its `bpf_attach_type`.
    attach_type: u32,
}

enum Kind {
    Egress,
    Create,
    Call(Call),
}

pub const HOOKS: [Hook; 6] = [
    Hook { program: "tenuo_egress", kind: Kind::Egress, attach_type: 1 },
    Hook { program: "tenuo_socket", kind: Kind::Create, attach_type: 2 },
    Hook { program: "tenuo_connect4", kind: Kind::Call(Call::Connect4), attach_type: 10 },
    Hook { program: "tenuo_connect6", kind: Kind::Call(Call::Connect6), attach_type: 11 },
    Hook { program: "tenuo_send4", kind: Kind::Call(Call::UDPSendMsg4), attach_type: 14 },
    Hook { program: "tenuo_send6", kind: Kind::Call(Call::UDPSendMsg6), attach_type: 15 },
];

impl Hook {
    /// The id of our program that runs at this hook for `cgroup`, if one does.
    pub fn running(&self, cgroup: &File, programs: &Programs) -> Result<Option<u32>> {
        let ids = bpf::programs_at(Chain::Cgroup(cgroup.as_fd(), self.attach_type));
        let ids = ids.context(|| "list a cgroup's programs")?;
        Ok(ids.into_iter().find(|&id| programs.is_ours(self.program, id)))
    }

    fn attach(&self, cgroup: &File, pin: &Path) -> std::result::Result<FdLink, ProgramError> {
        // For a link, aya's `Single` means no flags, and the kernel lets other programs run too.
        const MODE: CgroupAttachMode = CgroupAttachMode::Single;
        let link = match self.kind {
            Kind::Egress => {
                let mut program = CgroupSkb::from_pin(pin, CgroupSkbAttachType::Egress)?;
                let link = program.attach(cgroup, CgroupSkbAttachType::Egress, MODE)?;
                program.take_link(link)?.try_into()
            }
            Kind::Create => {
                let mut program = CgroupSock::from_pin(pin, CgroupSockAttachType::SockCreate)?;
                let link = program.attach(cgroup, MODE)?;
                program.take_link(link)?.try_into()
            }
            Kind::Call(call) => {
                let mut program = CgroupSockAddr::from_pin(pin, call)?;
                let link = program.attach(cgroup, MODE)?;
                program.take_link(link)?.try_into()
            }
        };
        link.map_err(|error| ProgramError::IOError(std::io::Error::other(error)))
    }
}

impl Fences {
    /// Makes this build's hooks run for the sandbox's cgroup, where they do not yet.
    pub(super) fn attach_hooks(&self, record: &Record) -> Result<()> {
        let programs = self.programs()?;
        let depth = self.hooked_depth(record);
        let path: PathBuf = record.cgroup.iter().take(depth + 1).collect();
        let cgroup = open_cgroup(&path, record.cgroup_ids[depth])?;
        for hook in &HOOKS {
            let pin = self.hook_pin(record, hook);
            if pin.exists() && hook.running(&cgroup, programs)? == programs.id(hook.program) {
                continue;
            }
            let link = hook.attach(&cgroup, &programs.pin(hook.program));
            pins::replace(
                link.context(|| format!("attach {} to cgroup /{}", hook.program, path.display()))?,
                &pin,
            )?;
        }
        Ok(())
    }

    pub(super) fn hook_pin(&self, record: &Record, hook: &Hook) -> PathBuf {
        self.hook_dir(record.cgroup_ids[self.hooked_depth(record)]).join(hook.program)
    }

    /// Takes the hooks off the cgroups on a removed sandbox's path, or below a new one's, that no
    /// sandbox needs them on.
    pub(super) fn drop_unneeded_hooks(&self, changed: &Record) -> Result<()> {
        let has_children = || {
            let dir = cgroup::mount_point().unwrap_or_default().join(&changed.cgroup);
            fs::metadata(dir).is_ok_and(|dir| dir.nlink() > 2)
        };
        // A pin that no record explains is left alone: it may be all that still fences something.
        let mut hooked: Vec<u64> = if changed.removed {
            changed.cgroup_ids.clone()
        } else if has_children() {
            let below = |record: Record| Some(record.cgroup_ids.strip_prefix(&*changed.cgroup_ids)?.to_vec());
            self.list()?.into_iter().filter_map(below).flatten().collect()
        } else {
            Vec::new()
        };
        hooked.retain(|&id| self.hook_dir(id).exists());
        if !hooked.is_empty() {
            let needed: HashSet<_> =
                self.list()?.iter().map(|record| record.cgroup_ids[self.hooked_depth(record)]).collect();
            hooked.retain(|id| !needed.contains(id));
        }
        hooked.into_iter().try_for_each(|id| pins::remove_all(&self.hook_dir(id)))
    }

    /// How far down the sandbox's cgroup path its hooks belong: on the topmost cgroup that has them.
    fn hooked_depth(&self, record: &Record) -> usize {
        let last = record.cgroup_ids.len() - 1;
        record.cgroup_ids[..last].iter().position(|&id| self.hook_dir(id).exists()).unwrap_or(last)
    }

    fn hook_dir(&self, cgroup_id: u64) -> PathBuf {
        self.dir.join("cgroups").join(cgroup_id.to_string())
    }
}

/// Opens a cgroup, unless another has taken its path.
pub fn open_cgroup(path: &Path, id: u64) -> Result<File> {
    let open = || {
        let file = File::open(cgroup::mount_point()?.join(path))?;
        if file.metadata()?.ino() == id { Ok(file) } else { Err(std::io::Error::from(nix::Error::ENOENT)) }
    };
    open().context(|| format!("open cgroup /{}", path.display()))
}

/// The ids of the cgroups on a path, topmost first.
pub fn cgroup_ids(path: &Path) -> Result<Vec<u64>> {
    let action = || format!("read cgroup /{}", path.display());
    let mut dir = cgroup::mount_point().context(action)?;
    let descend = |part| {
        dir.push(part);
        Ok(fs::metadata(&dir).context(action)?.ino())
    };
    path.iter().map(descend).collect()
}

/// The cgroup made for a sandbox that ran in the root cgroup, which is never hooked.
pub fn own_cgroup(netns_cookie: u64) -> PathBuf {
    format!("tenuo-fence-{netns_cookie}").into()
}

/// Moves the sandbox's processes out of the root cgroup. That has no limits, so none are lost.
pub fn move_out_of_root(netns: &NetNs, to: &Path) -> Result<()> {
    let action = || "give the workload a cgroup of its own";
    let dir = cgroup::mount_point().context(action)?.join(to);
    fs::create_dir_all(&dir).context(action)?;
    let in_root =
        |&pid: &u32| locate::is_in(pid, netns) && locate::cgroup_of(pid).is_some_and(|path| path.is_empty());
    move_all(&dir, || locate::pids().into_iter().filter(in_root).collect()).context(action)
}

/// Undoes [`move_out_of_root`].
pub fn move_back_to_root(from: &Path) -> Result<()> {
    let action = || format!("remove cgroup /{}", from.display());
    let root = cgroup::mount_point().context(action)?;
    let dir = root.join(from);
    move_all(&root, || locate::in_cgroup(&dir)).context(action)?;
    if dir.exists() { cgroup::remove(&dir, std::time::Instant::now()).context(action) } else { Ok(()) }
}

/// Moves processes until none is left, since they may fork meanwhile.
fn move_all(to: &Path, left: impl Fn() -> Vec<u32>) -> std::io::Result<()> {
    for pids in std::iter::repeat_with(left).take(20).take_while(|pids| !pids.is_empty()) {
        for pid in pids {
            match fs::write(to.join("cgroup.procs"), pid.to_string()) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                result => result?,
            }
        }
    }
    Ok(())
}
