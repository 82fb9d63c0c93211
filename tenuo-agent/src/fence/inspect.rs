//! Reads a fence back from the kernel. Records say only where to look and what to expect.

use std::collections::hash_map::Entry;

use aya::programs::{ProgramInfo, SchedClassifier};
use serde::{Deserialize, Serialize};

use super::error::{Context, Result};
use super::hooks::HOOKS;
use super::links::{self, Reach};
use super::record::FencedLink;
use super::tc::{self, HostEnd, TcKind};
use super::{Fault, Fence, Fences, lock};
use crate::sys::netns::NetNs;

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
