//! Reads the kernel's counts of denied attempts, each exactly once.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use chrono::{DateTime, Utc};
use nix::time::ClockId;
use sha2::{Digest, Sha256};
use tenuo_ebpf::{Attempt, AttemptKey, Epoch, Hook, Names, Reason};
use uuid::Uuid;

use super::error::{Context, Error, Result};
use super::{Fences, Record, lock, tc};
use crate::sandbox_id::SandboxId;
use crate::sys::bpf;

/// Attempts that were alike in all but their time.
#[derive(Clone, Debug)]
pub struct Attempts {
    /// The same each time that these attempts are read.
    pub uid: Uuid,
    /// `None` if the fence's record was lost.
    pub sandbox: Option<SandboxId>,
    pub count: u64,
    pub first: DateTime<Utc>,
    pub last: DateTime<Utc>,
    /// The fence only watched, and let them through.
    pub audited: bool,
    pub reason: Reason,
    pub hook: Option<Hook>,
    pub destination: Option<IpAddr>,
    pub port: Option<u16>,
    pub protocol: Option<u8>,
    pub ether_type: Option<u16>,
    /// `None` where the kernel cannot tell: packet sockets, and sockets older than the fence.
    pub process: Option<Process>,
}

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: u32,
    pub uid: u32,
    pub name: String,
    /// As the process's mount namespace has it. It starts with `...` if it was too long to keep.
    pub executable: String,
}

impl Fences {
    /// Hands the unread attempts to `store`, and deletes them from the kernel once it has them.
    ///
    /// `store` is also told when an earlier reader died part way, so that it may have some already.
    pub fn drain<E: From<Error>>(
        &self,
        mut store: impl FnMut(Vec<Attempts>, bool) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let _reader = lock(&self.maps.dir)?;
        let keys = self.maps.attempts.keys()?;
        let is_removed = |netns: u64| self.maps.rules.get(&netns).is_ok_and(|rule| rule.is_none());
        let removed = self.maps.records.matching(|key| is_removed(key.netns()))?;
        if keys.is_empty() && removed.is_empty() {
            return Ok(());
        }
        let epoch = self.maps.epoch.lock().get(&0, 0).context(|| "read the epoch")?.number;
        let mut close = |epoch: u64, is_repeat| {
            bpf::wait_for_running_programs().context(|| "wait for running programs")?;
            let mut keys = self.maps.attempts.keys()?;
            keys.retain(|key| key.epoch < epoch);
            store(self.decode(&keys)?, is_repeat)?;
            Ok::<_, E>(keys.iter().try_for_each(|key| self.maps.attempts.remove(key))?)
        };
        if keys.iter().any(|key| key.epoch < epoch) {
            close(epoch, true)?;
        }
        let next = Epoch { number: epoch + 1, shared_entries: 0 };
        self.maps.epoch.lock().set(0, &next, 0).context(|| "start an epoch")?;
        close(next.number, false)?;

        let _lock = lock(&self.dir)?;
        for record in removed {
            if self.maps.records.current(&record)?.is_some_and(|record| record.removed) {
                // Whoever took it down may have failed, or been killed, at this step.
                self.drop_unneeded_hooks(&record)?;
                self.forget(&record)?;
            }
        }
        Ok(())
    }

    /// Opens the programs' diagnostics. Each `flush` of the result passes them to our log.
    pub fn diagnostics(&self) -> Result<aya_log::EbpfLogger<&'static dyn log::Log>> {
        self.prepare()?;
        let id = self.programs()?.id(tc::PROGRAM).unwrap_or_default();
        aya_log::EbpfLogger::init_from_id(id).context(|| "open the programs' log")
    }

    fn decode(&self, keys: &HashSet<AttemptKey>) -> Result<Vec<Attempts>> {
        let mut fences: HashMap<_, _> = keys.iter().map(|key| (key.sandbox, Vec::new())).collect();
        let mut records = self.maps.records.matching(|key| fences.contains_key(&key.netns()))?;
        records.sort_by_key(|record| (!record.removed, record.fenced_at));
        records.into_iter().for_each(|record| fences.entry(record.netns).or_default().push(record));
        let uptime = Duration::from(ClockId::CLOCK_BOOTTIME.now().context(|| "read the clock")?);
        // Without it the uids would differ from those of another reading, and the attempts count twice.
        let boot_id = procfs::sys::kernel::random::boot_id().context(|| "read the boot's id")?;
        let boot = (Utc::now() - uptime, boot_id);
        let mut all = Vec::with_capacity(keys.len());
        for key in keys {
            let attempt = self.maps.attempts.get(key)?;
            all.extend(attempt.map(|attempt| describe(key, &attempt, &fences[&key.sandbox], &boot)));
        }
        all.sort_by_key(|attempts| (attempts.first, attempts.uid));
        Ok(all)
    }
}

/// `fences` are those that the namespace has had, oldest first.
fn describe(
    key: &AttemptKey,
    attempt: &Attempt,
    fences: &[Record],
    boot: &(DateTime<Utc>, String),
) -> Attempts {
    let (flow, actor) = (key.flow, key.actor);
    let digest = Sha256::digest(format!("{} {key:?} {}", boot.1, attempt.first_ns));
    let has_address = flow.is_ip != 0 || flow.destination != tenuo_ebpf::Addr::NONE;
    let last = boot.0 + Duration::from_nanos(attempt.last_ns.max(attempt.first_ns));
    Attempts {
        uid: uuid::Builder::from_custom_bytes(std::array::from_fn(|index| digest[index])).into_uuid(),
        sandbox: fences.iter().rfind(|it| it.fenced_at <= last).or(fences.first()).map(|it| it.id.clone()),
        count: attempt.count,
        first: boot.0 + Duration::from_nanos(attempt.first_ns),
        last,
        audited: attempt.audited != 0,
        reason: Reason::from_code(flow.reason).unwrap_or(Reason::Overflow),
        hook: Hook::from_code(flow.hook),
        destination: has_address.then(|| flow.destination.ip()),
        port: (flow.port != 0).then_some(flow.port),
        protocol: (flow.is_ip != 0).then_some(flow.protocol),
        ether_type: (flow.ether_type != 0).then_some(flow.ether_type),
        process: (actor.pid != 0).then(|| Process {
            pid: actor.pid,
            uid: actor.uid,
            name: parts(&attempt.names.comm).next().unwrap_or_default().into(),
            executable: executable(&attempt.names),
        }),
    }
}

fn executable(names: &Names) -> String {
    let used = names.path.get(..names.path_len as usize).unwrap_or_default();
    let start = if names.path_is_whole == 0 { "..." } else { "" };
    parts(used).rev().filter(|part| !part.is_empty()).fold(start.into(), |path, part| path + "/" + &part)
}

fn parts(bytes: &[u8]) -> impl DoubleEndedIterator<Item = std::borrow::Cow<'_, str>> {
    bytes.split(|&byte| byte == 0).map(String::from_utf8_lossy)
}
