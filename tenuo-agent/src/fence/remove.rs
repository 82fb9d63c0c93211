//! Taking fences down.

use super::error::{Error, Result};
use super::handle::Fence;
use super::record::Record;
use super::tc::{HostEnd, TcKind};
use super::{Fences, add, hooks, lock, pins};
use crate::sandbox_id::SandboxId;
use crate::sys::locate;

impl Fences {
    /// Takes down every fence of this id. Their unread attempts stay until [`Self::drain`].
    pub fn remove(&self, id: &SandboxId) -> Result<Vec<Record>> {
        let _lock = lock(&self.dir)?;
        let records = self.find(id)?;
        if records.is_empty() {
            return Err(Error::NotFenced(id.clone()));
        }
        records.iter().try_for_each(|record| self.take_down(record.clone(), None))?;
        Ok(records)
    }

    /// Takes down the fence of a sandbox that has ended, unless it is down already.
    pub fn release(&self, fence: Fence) -> Result<()> {
        let _lock = lock(&self.dir)?;
        match self.maps.records.current(&fence.record)? {
            Some(record) if !record.removed => self.take_down(record, Some(&fence)),
            _ => Ok(()),
        }
    }

    /// Takes down the fences of sandboxes that have ended.
    pub fn sweep(&self) -> Result<()> {
        self.list()?.iter().try_for_each(|record| self.release_if_ended(record).map(drop))
    }

    /// Takes a fence down if its sandbox's namespace is gone, and says whether it was.
    pub fn release_if_ended(&self, record: &Record) -> Result<bool> {
        if !self.has_ended(record)? {
            return Ok(false);
        }
        let _lock = lock(&self.dir)?;
        self.take_down(record.clone(), None).map(|()| true)
    }

    /// Unpins the programs of other builds, once every fence has been moved to this one.
    pub fn forget_other_builds(&self) -> Result<()> {
        let _lock = lock(&self.dir)?;
        self.programs()?.forget_other_builds()
    }

    /// Whether the sandbox's namespace is gone. In doubt it is not.
    pub(super) fn has_ended(&self, record: &Record) -> Result<bool> {
        if record.pid_namespace != add::pid_namespace()?
            || locate::by_cookie(record.netns, record.netns_inode, record.pid).is_some()
        {
            return Ok(false);
        }
        // A mount or a socket can hold a namespace out of sight, and then its links live on.
        let is_alive = |link: &super::FencedLink| {
            let host = locate::by_cookie(link.host_netns, link.host_netns_inode, record.pid);
            host.is_some_and(|netns| HostEnd { netns: &netns, index: link.host_index }.name().is_ok())
        };
        let is_deserted = || locate::is_inhabited(record.netns, record.netns_inode).is_ok_and(|it| !it);
        Ok(!record.links.iter().any(is_alive) && locate::has_descriptors_to_search() && is_deserted())
    }

    /// The caller holds the lock. Each step can be repeated, and the record goes last.
    pub(super) fn take_down(&self, mut record: Record, open: Option<&Fence>) -> Result<()> {
        for link in record.links.iter().filter(|link| !self.link_pin(&record, link).exists()) {
            let found = || locate::by_cookie(link.host_netns, link.host_netns_inode, record.pid);
            let held = open.and_then(|fence| Some(fence.host_end(link)?.netns.clone()));
            let Some(netns) = held.or_else(found) else { continue };
            let end = HostEnd { netns: &netns, index: link.host_index };
            if end.chain().is_ok_and(|(kind, _)| kind == TcKind::Clsact) {
                end.detach_classic()?;
            }
        }
        pins::remove_all(&self.link_pins(&record))?;
        self.forget_links(record.netns, &[])?;
        self.maps.rules.remove(&record.netns)?;
        if record.cgroup == hooks::own_cgroup(record.netns) {
            hooks::move_back_to_root(&record.cgroup)?;
        }
        record.removed = true;
        self.maps.records.write(&record)?;
        self.drop_unneeded_hooks(&record)?;
        if self.counters(&record)?.denied == 0 { self.forget(&record) } else { Ok(()) }
    }

    /// Deletes the last traces of a removed fence.
    pub(super) fn forget(&self, record: &Record) -> Result<()> {
        if self.maps.rules.get(&record.netns)?.is_none() {
            self.maps.counters.remove(&record.netns)?;
        }
        self.maps.records.delete(record)
    }

    /// Deletes a sandbox's entries in the `LINKS` map, but for those in `keep`.
    pub(super) fn forget_links(&self, netns: u64, keep: &[u64]) -> Result<()> {
        for key in self.maps.links.keys()? {
            if !keep.contains(&key) && self.maps.links.get(&key)?.is_some_and(|rule| rule.sandbox == netns) {
                self.maps.links.remove(&key)?;
            }
        }
        Ok(())
    }
}
