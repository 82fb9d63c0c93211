//! How much of the disk each sandbox's denials may take.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::sandbox_id::SandboxId;

/// An account holds this many bytes of log, and fills from empty in `REFILL`.
const BYTES: u64 = 1 << 20;
const REFILL: Duration = Duration::from_secs(3600);
/// About what a receipt holds besides its chain and label.
const FIXED_BYTES: usize = 400;

type Account = Option<SandboxId>;
pub type Counts = BTreeMap<&'static str, u64>;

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

    pub fn charge(&self, account: Option<&SandboxId>, variable_bytes: usize) {
        let hex_digits = 2 * (variable_bytes + FIXED_BYTES);
        let now = Instant::now();
        let mut accounts = self.full_at.lock();
        let full = accounts.entry(account.cloned()).or_insert(now);
        *full = now.max(*full) + REFILL.mul_f64(hex_digits as f64 / BYTES as f64);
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
