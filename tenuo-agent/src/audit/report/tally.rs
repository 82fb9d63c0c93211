//! Counts events by key, in bounded memory.

use std::collections::BTreeMap;

use crate::audit::Event;

/// A tally that reaches twice this many keys keeps the largest.
const KEPT: usize = 100;

/// How often something happened, and when it last did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Count {
    pub total: u64,
    pub last: i64,
}

impl Count {
    pub fn add(&mut self, event: &Event) {
        self.total = self.total.saturating_add(event.occurrences());
        self.last = self.last.max(event.end_time.unwrap_or(event.time));
    }
}

/// The sum is exact. A key's count is too, unless the key was once folded into `folded`.
pub struct Tally<K> {
    keys: BTreeMap<K, Count>,
    folded: u64,
}

impl<K> Default for Tally<K> {
    fn default() -> Self {
        Self { keys: BTreeMap::new(), folded: 0 }
    }
}

impl<K: Ord> Tally<K> {
    pub fn add(&mut self, key: K, event: &Event) {
        self.keys.entry(key).or_default().add(event);
        if self.keys.len() >= 2 * KEPT {
            let mut all: Vec<_> = std::mem::take(&mut self.keys).into_iter().collect();
            all.sort_by_key(|(_, count)| std::cmp::Reverse(count.total));
            self.folded =
                all.drain(KEPT..).fold(self.folded, |sum, (_, count)| sum.saturating_add(count.total));
            self.keys = all.into_iter().collect();
        }
    }

    /// The `limit` largest keys, and the count of all the rest.
    pub fn top(&self, limit: usize) -> (Vec<(&K, Count)>, u64) {
        let mut all: Vec<_> = self.keys.iter().map(|(key, &count)| (key, count)).collect();
        all.sort_by_key(|(_, count)| std::cmp::Reverse(count.total));
        let rest = all
            .drain(limit.min(all.len())..)
            .fold(self.folded, |sum, (_, count)| sum.saturating_add(count.total));
        (all, rest)
    }
}
