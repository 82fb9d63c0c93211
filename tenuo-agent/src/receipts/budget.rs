//! How much of the disk each sandbox's receipts may take.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::sandbox_id::SandboxId;

/// An account holds this many bytes of log, and fills from empty in `REFILL`.
const BYTES: u64 = 1 << 20;
const REFILL: Duration = Duration::from_secs(3600);

pub const DEFAULT_MIB_PER_DAY: u64 = 1024;
const DAY: Duration = Duration::from_secs(24 * 3600);

type Account = Option<SandboxId>;
pub type Counts = BTreeMap<&'static str, u64>;

/// For denials. Past its budget, an account's are only counted.
#[derive(Default)]
pub struct Budgets {
    /// When each account will be full again.
    full_at: Mutex<HashMap<Account, Instant>>,
    counts: Mutex<HashMap<Account, Counts>>,
}

impl Budgets {
    pub fn has_room(&self, account: Option<&SandboxId>) -> bool {
        self.full_at.lock().get(&account.cloned()).is_none_or(|full| *full < Instant::now() + REFILL)
    }

    pub fn charge(&self, account: Option<&SandboxId>, bytes: u64) {
        let now = Instant::now();
        let mut accounts = self.full_at.lock();
        let full = accounts.entry(account.cloned()).or_insert(now);
        *full = now.max(*full) + REFILL.mul_f64(bytes as f64 / BYTES as f64);
    }

    pub fn count(&self, account: Option<&SandboxId>, reason: &'static str, denials: u64) {
        *self.counts.lock().entry(account.cloned()).or_default().entry(reason).or_default() += denials;
    }

    /// Hands over what was counted, and forgets the accounts that are full again.
    pub fn take_counts(&self) -> HashMap<Account, Counts> {
        let now = Instant::now();
        self.full_at.lock().retain(|_, full| *full > now);
        std::mem::take(&mut self.counts.lock())
    }
}

/// For allowed calls, each of which must have its receipt. Past its allowance, a sandbox is denied.
pub struct Allowances {
    /// What a sandbox may write at once, and again in each day.
    bytes: NonZeroU64,
    /// The same, in view of the room on the disk.
    limit: AtomicU64,
    /// What each has written and not been forgiven, and when they last were.
    used: Mutex<(HashMap<SandboxId, u64>, Instant)>,
}

impl Allowances {
    pub fn new(bytes: NonZeroU64) -> Self {
        Self { bytes, limit: bytes.get().into(), used: Mutex::new((HashMap::new(), Instant::now())) }
    }

    pub fn has_room(&self, sandbox: &SandboxId) -> bool {
        self.used.lock().0.get(sandbox).is_none_or(|used| *used < self.limit.load(Relaxed))
    }

    pub fn charge(&self, sandbox: &SandboxId, bytes: u64) {
        let (used, _) = &mut *self.used.lock();
        match used.get_mut(sandbox) {
            Some(used) => *used += bytes,
            None => drop(used.insert(sandbox.clone(), bytes)),
        }
    }

    /// No allowance is more than a quarter of the `free` bytes, so no sandbox takes the last of them.
    pub fn refill(&self, free: u64, now: Instant) {
        let limit = self.bytes.get().min(BYTES.max(free / 4));
        self.limit.store(limit, Relaxed);
        let (used, since) = &mut *self.used.lock();
        let forgiven = (limit as f64 * (now - std::mem::replace(since, now)).div_duration_f64(DAY)) as u64;
        used.retain(|_, used| {
            *used = used.saturating_sub(forgiven);
            *used > 0
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_its_allowance_each_day_and_never_the_last_of_the_disk() {
        let (allowances, start) = (Allowances::new((8 << 20).try_into().unwrap()), Instant::now());
        let (flood, other) = ("flood".parse().unwrap(), "other".parse().unwrap());
        let kib_written = |free: u64, days| {
            allowances.refill(free << 20, start + DAY.mul_f64(days));
            let write = || allowances.has_room(&flood).then(|| allowances.charge(&flood, 1024));
            std::iter::from_fn(write).count()
        };
        assert_eq!(
            [kib_written(1000, 0.0), kib_written(1000, 0.5), kib_written(1000, 9.0)],
            [8192, 4096, 8192]
        );
        assert_eq!([kib_written(8, 10.0), kib_written(8, 20.0)], [0, 2048]);
        assert!(allowances.has_room(&other));
    }
}
