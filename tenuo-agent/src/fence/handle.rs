//! An open fence: its record, with the namespaces and the cgroup that it names.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use parking_lot::Mutex;

use super::error::{Context, Error, Result};
use super::links::{self, Link, Reach};
use super::record::{FencedLink, Record};
use super::tc::HostEnd;
use super::{Fences, hooks};
use crate::sys::locate;
use crate::sys::netns::NetNs;

/// An open fence. It keeps the sandbox's namespace alive, but dropping it leaves the fence up.
pub struct Fence {
    pub record: Record,
    pub netns: NetNs,
    pub(super) cgroup: Arc<File>,
    /// The namespaces of the links' host ends.
    hosts: Vec<NetNs>,
    /// The links' keys in the `LINKS` map, by host end, as the last full reading found them.
    pub(super) keys: Mutex<HashMap<(u64, u32), u64>>,
}

impl Clone for Fence {
    fn clone(&self) -> Self {
        let Self { record, netns, cgroup, hosts, .. } = self;
        let (record, netns, cgroup, hosts) = (record.clone(), netns.clone(), cgroup.clone(), hosts.clone());
        Self { record, netns, cgroup, hosts, keys: Mutex::default() }
    }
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
}

impl Fence {
    pub(super) fn new(record: Record, netns: NetNs, hosts: Vec<NetNs>) -> Result<Self> {
        let id = *record.cgroup_ids.last().ok_or(Error::NoProcess(record.pid))?;
        Ok(Self {
            cgroup: hooks::open_cgroup(&record.cgroup, id)?.into(),
            record,
            netns,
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
            let held = self.hosts.iter().cloned();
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
    pub(super) fn confirmed_host_end(&self, known: &FencedLink, link: &Link) -> Option<Link> {
        let (Reach::Veth { nsid, index }, end) = (&link.reach, self.host_end(known)?) else { return None };
        let candidate = (*index == end.index).then(|| end.netns.clone());
        links::one(&links::with_nsid(&self.netns, *nsid, candidate.into_iter()).ok()??, end.index).ok()
    }
}
