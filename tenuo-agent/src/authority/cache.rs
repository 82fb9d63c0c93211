//! Remembers costly work, within a bound on its memory and only for as long as it is used.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub struct Cache<T>(quick_cache::sync::Cache<String, Arc<Entry<T>>, ByBytes>);

struct Entry<T> {
    value: T,
    bytes: u64,
    /// Since the last sweep.
    is_used: AtomicBool,
}

impl<T: Clone> Cache<T> {
    /// It has at most one shard for 32 expected items, and an entry must fit in its shard.
    pub fn new(expected_items: usize, bytes: u64) -> Self {
        Self(quick_cache::sync::Cache::with_weighter(expected_items, bytes, ByBytes))
    }

    pub fn get(&self, key: &str) -> Option<T> {
        let entry = self.0.get(key)?;
        entry.is_used.store(true, Relaxed);
        Some(entry.value.clone())
    }

    pub fn insert(&self, key: &str, value: T, bytes: u64) {
        self.0.insert(key.into(), Arc::new(Entry { value, bytes, is_used: true.into() }));
    }

    pub fn bytes(&self) -> u64 {
        self.0.weight()
    }

    /// Forgets what was not used since the last sweep. Blocks.
    pub fn sweep(&self) {
        // One at a time, so that no call waits while they are all freed.
        let unused = self.0.iter().filter(|(_, entry)| !entry.is_used.swap(false, Relaxed));
        unused.for_each(|(key, _)| drop(self.0.remove(&key)));
    }
}

#[derive(Clone)]
struct ByBytes;

impl<T> quick_cache::Weighter<String, Arc<Entry<T>>> for ByBytes {
    fn weight(&self, _: &String, entry: &Arc<Entry<T>>) -> u64 {
        entry.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_forgets_only_what_was_not_used_since_the_last() {
        let cache = Cache::new(32, 1000);
        cache.insert("used", 1, 10);
        cache.insert("unused", 2, 100);
        cache.sweep();
        assert_eq!((cache.bytes(), cache.get("used")), (110, Some(1)));
        cache.sweep();
        assert_eq!((cache.bytes(), cache.get("unused")), (10, None));
        cache.sweep();
        assert_eq!(cache.bytes(), 0);
    }
}
