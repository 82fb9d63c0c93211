//! Reads a fence back from the kernel. Records say only where to look and what to expect.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::fs::File;

use aya::programs::{ProgramInfo, SchedClassifier};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::error::{Context, Error, Result};
use super::hooks::{self, HOOKS};
use super::links::{self, Link, Reach};
use super::record::{FencedLink, Record};
use super::tc::{self, HostEnd, TcKind};
use super::{Fences, locate, lock};

use crate::sys::netns::NetNs;
use crate::text::Printable;

/// An open fence. It keeps the sandbox's namespace alive, but dropping it leaves the fence up.
pub struct Fence {
    pub record: Record,
    pub netns: NetNs,
    cgroup: File,
    /// The namespaces of the links' host ends.
    hosts: Vec<NetNs>,
    /// The links' keys in the `LINKS` map, by host end, as the last full reading found them.
    keys: Mutex<HashMap<(u64, u32), u64>>,
}

/// A way in which the kernel's state falls short of a whole fence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The fence was taken down with `fence remove`.
    Removed,
    Detached {
        link: String,
    },
    NotFirst {
        link: String,
    },
    Xdp {
        link: String,
    },
    /// A link that leads out, with no link program on its host end.
    Uncovered {
        link: String,
        kind: String,
    },
    HookMissing(&'static str),
    PinMissing(String),
    WrongRule,
    Unreadable(String),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Removed => write!(f, "the fence was removed"),
            Self::Detached { link } => write!(f, "the link program is not attached to {}", Printable(link)),
            Self::NotFirst { link } => {
                write!(f, "another tc program runs before ours on {}", Printable(link))
            }
            Self::Xdp { link } => write!(f, "an XDP program runs before ours on {}", Printable(link)),
            Self::Uncovered { link, kind } => {
                write!(f, "link {} ({}) has no fenced host end", Printable(link), Printable(kind))
            }
            Self::HookMissing(name) => write!(f, "{name} does not run for the workload's cgroup"),
            Self::PinMissing(name) => write!(f, "the pin of {} was removed", Printable(name)),
            Self::Unreadable(why) => write!(f, "it cannot be read back: {}", Printable(why)),
            Self::WrongRule => write!(f, "the maps do not hold the sandbox's rule"),
        }
    }
}

/// One of our programs, found running.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attached {
    pub program: String,
    pub id: u32,
    /// The host end's name and how the program is attached there. A cgroup hook has none.
    pub link: Option<(String, TcKind)>,
}

/// What a reading found.
#[derive(Debug, Default)]
pub struct Reading {
    pub attached: Vec<Attached>,
    pub faults: Vec<Fault>,
}

impl Fences {
    /// Opens a recorded fence; `None` if its namespace cannot be found.
    pub fn reopen(&self, record: Record) -> Result<Option<Fence>> {
        let Some(netns) = locate::by_cookie(record.netns, record.netns_inode, record.pid) else {
            return Ok(None);
        };
        let find = |link: &FencedLink| locate::by_cookie(link.host_netns, link.host_netns_inode, record.pid);
        let mut hosts: Vec<_> = record.links.iter().filter_map(find).collect();
        hosts.dedup();
        self.prepare()?;
        Fence::new(record, netns, hosts).map(Some)
    }

    /// Reads the attachments and maps of the links that are on record. It takes microseconds.
    ///
    /// `home` is the calling thread's namespace, which would take a quarter of that time to look up.
    pub fn glance(&self, fence: &Fence, home: &NetNs) -> Result<Reading> {
        let (record, programs) = (&fence.record, self.programs()?);
        let (mut reading, rule) = (Reading::default(), record.rule());
        if self.maps.rules.get(&record.netns)? != Some(rule) {
            if self.maps.records.current(record)?.is_none_or(|record| record.removed) {
                reading.faults.push(Fault::Removed);
                return Ok(reading);
            }
            reading.faults.push(Fault::WrongRule);
        }
        for hook in &HOOKS {
            match hook.running(&fence.cgroup, programs)? {
                Some(id) => reading.attached.push(Attached { program: hook.program.into(), id, link: None }),
                None => reading.faults.push(Fault::HookMissing(hook.program)),
            }
        }
        for link in &record.links {
            // A link that is gone leads nowhere. One that moved is found by `read`.
            let Some(end) = fence.host_end(link) else { continue };
            let (kind, chain) = match end.chain_from(home) {
                Err(_) if end.is_gone() => continue,
                chain => chain.context(|| format!("read the tc programs of {}", link.host_name))?,
            };
            let name = link.host_name.clone();
            match chain.iter().position(|&id| programs.is_ours(tc::PROGRAM, id)) {
                None => reading.faults.push(Fault::Detached { link: name }),
                Some(1..) => reading.faults.push(Fault::NotFirst { link: name }),
                Some(0) => {
                    let key = match fence.keys.lock().entry(link.host_end()) {
                        Entry::Occupied(known) => *known.get(),
                        Entry::Vacant(slot) => *slot.insert(end.key(&self.link_program()?)?),
                    };
                    if self.maps.links.get(&key)? != Some(rule.on_link(link.index)) {
                        reading.faults.push(Fault::WrongRule);
                    }
                    let link = Some((name, kind));
                    reading.attached.push(Attached { program: tc::PROGRAM.into(), id: chain[0], link });
                }
            }
        }
        Ok(reading)
    }

    /// As [`Self::glance`], and checks the pins and every link that the namespace has now.
    pub fn read(&self, fence: &Fence) -> Result<Reading> {
        let links = links::all(&fence.netns).context(|| "list the sandbox's links")?;
        fence.keys.lock().clear();
        let mut reading = self.glance(fence, &NetNs::current().context(|| "open our network namespace")?)?;
        // What has lost its pin is still attached only while some process holds it.
        let lacks_pin = |it: &&Attached| match &it.link {
            None => HOOKS
                .iter()
                .any(|hook| hook.program == it.program && !self.hook_pin(&fence.record, hook).exists()),
            Some((name, kind)) => {
                let mut links = fence.record.links.iter().filter(|link| link.host_name == *name);
                *kind == TcKind::Tcx && links.any(|link| !self.link_pin(&fence.record, link).exists())
            }
        };
        reading.faults.extend(
            reading.attached.iter().filter(lacks_pin).map(|it| Fault::PinMissing(it.program.clone())),
        );
        for link in links.into_iter().filter(|link| link.reach != Reach::Inside) {
            let confirmed = fence
                .record
                .links
                .iter()
                .find_map(|known| Some((known, fence.confirmed_host_end(known, &link)?)));
            let (known, host_end) = confirmed.unzip();
            let is_read = |known: &FencedLink| fence.host_end(known).is_some_and(|end| end.chain().is_ok());
            match (host_end, link.reach) {
                (Some(end), _) if known.is_some_and(is_read) => {
                    reading.faults.extend(end.has_xdp.then_some(Fault::Xdp { link: end.name }));
                }
                (_, Reach::Unfenceable(kind)) => {
                    reading.faults.push(Fault::Uncovered { link: link.name, kind })
                }
                _ => reading.faults.push(Fault::Uncovered { link: link.name, kind: "veth".into() }),
            }
        }
        Ok(reading)
    }

    /// The program that is first on a link, whosever it is.
    pub fn attached_program<'a>(&self, fence: &'a Fence, link: &FencedLink) -> Result<AttachedProgram<'a>> {
        let action = || format!("find the program on {}", link.host_name);
        let end = fence.host_end(link).ok_or(nix::Error::ENODEV).context(action)?;
        let id = end.chain().context(action)?.1.first().copied().ok_or(nix::Error::ENOENT).context(action)?;
        let program = SchedClassifier::from_program_info(program_info(id)?, tc::PROGRAM.into());
        Ok(AttachedProgram { end, program: program.context(action)? })
    }

    /// The tag of a loaded program: the kernel's hash of its instructions.
    pub fn tag(&self, id: u32) -> Result<String> {
        let tag = self.programs()?.tag(id).map_or_else(|| program_info(id).map(|info| info.tag()), Ok)?;
        Ok(format!("{tag:016x}"))
    }

    /// Pins again the maps and programs whose pins were removed, and names them.
    pub fn restore_pins(&self) -> Result<Vec<&'static str>> {
        let _lock = lock(&self.dir)?;
        Ok([self.maps.restore_pins()?, self.programs()?.restore_pins()?].concat())
    }

    pub(super) fn link_program(&self) -> Result<SchedClassifier> {
        SchedClassifier::from_pin(self.programs()?.pin(tc::PROGRAM)).context(|| "open the link program")
    }
}

pub struct AttachedProgram<'a> {
    end: HostEnd<'a>,
    program: SchedClassifier,
}

impl AttachedProgram<'_> {
    /// Which of `frames` it passes, in test runs that count nothing.
    pub fn passes(&self, frames: impl Iterator<Item = Vec<u8>>) -> Result<Vec<bool>> {
        self.end.passes(&self.program, frames)
    }
}

fn program_info(id: u32) -> Result<ProgramInfo> {
    let found = aya::programs::loaded_programs().flatten().find(|program| program.id() == id);
    found.ok_or(nix::Error::ENOENT).context(|| format!("open program {id}"))
}

impl Fence {
    pub(super) fn new(record: Record, netns: NetNs, hosts: Vec<NetNs>) -> Result<Self> {
        let id = *record.cgroup_ids.last().ok_or(Error::NoProcess(record.pid))?;
        Ok(Self {
            cgroup: hooks::open_cgroup(&record.cgroup, id)?,
            record,
            netns,
            hosts,
            keys: Mutex::default(),
        })
    }

    pub fn try_clone(&self) -> std::io::Result<Self> {
        let hosts = self.hosts.iter().map(NetNs::try_clone).collect::<std::io::Result<_>>()?;
        Ok(Self {
            record: self.record.clone(),
            netns: self.netns.try_clone()?,
            cgroup: self.cgroup.try_clone()?,
            hosts,
            keys: Mutex::default(),
        })
    }

    /// The processes in the workload's cgroup, whichever namespace they are in.
    pub fn neighbours(&self) -> std::io::Result<Vec<u32>> {
        // Not by its path, which a restarted container takes again.
        locate::try_in_cgroup(&locate::fd_path(&self.cgroup))
    }

    /// The processes in both the workload's cgroup and its namespace.
    pub fn processes(&self) -> std::io::Result<Vec<u32>> {
        Ok(self.neighbours()?.into_iter().filter(|&pid| locate::is_in(pid, &self.netns)).collect())
    }

    pub(super) fn host_end(&self, link: &FencedLink) -> Option<HostEnd<'_>> {
        let netns = self.hosts.iter().find(|netns| netns.inode() == link.host_netns_inode)?;
        Some(HostEnd { netns, index: link.host_index })
    }

    /// Finds the host ends of up to `limit` veths, the flow's first.
    pub(super) fn find_host_ends(&mut self, links: &[Link], limit: usize) -> Result<Vec<FencedLink>> {
        let action = || "find the host end of a link";
        let mut links: Vec<_> = links.iter().collect();
        links.sort_by_key(|link| link.index != self.record.allowed.link);
        let veths = links.into_iter().filter_map(|link| match link.reach {
            Reach::Veth { nsid, index } => Some((link.index, nsid, index)),
            _ => None,
        });
        let mut found = Vec::new();
        for (index, nsid, host_index) in veths.take(limit) {
            let held = self.hosts.iter().filter_map(|netns| netns.try_clone().ok());
            let candidates = held.chain(locate::namespaces(self.record.pid));
            let Some(netns) = links::with_nsid(&self.netns, nsid, candidates).context(action)? else {
                continue;
            };
            let Ok(host_name) = (HostEnd { netns: &netns, index: host_index }).name() else { continue };
            let host_netns = netns.cookie().context(action)?;
            found.push(FencedLink {
                index,
                host_name,
                host_index,
                host_netns,
                host_netns_inode: netns.inode(),
            });
            if !self.hosts.contains(&netns) {
                self.hosts.push(netns);
            }
        }
        Ok(found)
    }

    /// The recorded host end of `link`, if that is still where `link` leads.
    fn confirmed_host_end(&self, known: &FencedLink, link: &Link) -> Option<Link> {
        let (Reach::Veth { nsid, index }, end) = (&link.reach, self.host_end(known)?) else { return None };
        let candidate = end.netns.try_clone().ok().filter(|_| *index == end.index);
        links::one(&links::with_nsid(&self.netns, *nsid, candidate.into_iter()).ok()??, end.index).ok()
    }
}
