//! The forwarded requests whose responses have not come yet.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Decision;
use crate::sandbox_id::SandboxId;

/// A request is remembered for at least this long, or until this many later ones of its sandbox wait.
const GENERATION: Duration = Duration::from_secs(600);
const GENERATION_SIZE: usize = 4096;

#[derive(Default)]
pub struct Awaited {
    sandboxes: Mutex<HashMap<SandboxId, Generations>>,
    evicted: AtomicU64,
}

/// By request id.
struct Generations {
    new: HashMap<String, Decision>,
    old: HashMap<String, Decision>,
    started: Instant,
}

impl Awaited {
    pub fn insert(&self, decision: &Decision) {
        let Some(sandbox) = decision.sandbox.clone() else { return };
        let mut all = self.sandboxes.lock();
        let empty = || Generations { new: HashMap::new(), old: HashMap::new(), started: Instant::now() };
        let own = all.entry(sandbox).or_insert_with(empty);
        let evicted = (own.new.len() >= GENERATION_SIZE).then(|| own.turn(Instant::now()));
        own.new.insert(decision.request_id.clone(), decision.clone());
        drop(all);
        if let Some(evicted) = evicted {
            self.evicted.fetch_add(evicted.len() as u64, Relaxed);
        }
    }

    pub fn take(&self, sandbox: &SandboxId, request_id: &str) -> Option<Decision> {
        let mut all = self.sandboxes.lock();
        let own = all.get_mut(sandbox)?;
        own.new.remove(request_id).or_else(|| own.old.remove(request_id))
    }

    /// Forgets the requests that have waited too long, and the sandboxes that have none.
    pub fn sweep(&self, now: Instant) {
        let mut expired = Vec::new();
        self.sandboxes.lock().retain(|_, own| {
            if now - own.started > GENERATION {
                expired.push(own.turn(now));
            }
            !own.new.is_empty() || !own.old.is_empty()
        });
    }

    /// How many were forgotten for want of room.
    pub fn evicted(&self) -> u64 {
        self.evicted.load(Relaxed)
    }
}

impl Generations {
    /// Gives up the old generation, to be freed once the lock is let go.
    fn turn(&mut self, now: Instant) -> HashMap<String, Decision> {
        self.started = now;
        std::mem::replace(&mut self.old, std::mem::take(&mut self.new))
    }
}

#[cfg(test)]
mod tests {
    use super::super::Request;
    use super::*;

    #[test]
    fn a_flood_pushes_out_only_its_own_requests_and_time_takes_the_rest() {
        let awaited = Awaited::default();
        let insert = |sandbox_id, request_id: &str| {
            let request = Request { sandbox_id, request_id, ..Request::default() };
            awaited.insert(&Decision::begin(&request, <_>::default(), 0));
        };
        let knows = |sandbox: &str, id| awaited.take(&sandbox.parse().unwrap(), id).is_some();
        ["1", "2", "3"].into_iter().for_each(|id| insert("quiet", id));
        (0..=2 * GENERATION_SIZE).for_each(|id| insert("flood", &id.to_string()));
        assert_eq!((knows("quiet", "1"), knows("flood", "1")), (true, false));
        assert_eq!(awaited.evicted(), GENERATION_SIZE as u64);

        awaited.sweep(Instant::now() + 2 * GENERATION);
        assert!(knows("quiet", "2"));
        awaited.sweep(Instant::now() + 4 * GENERATION);
        assert!(!knows("quiet", "3") && awaited.sandboxes.lock().is_empty());
    }
}
