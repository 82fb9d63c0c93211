//! Keeps a sandbox's slow checks, and its floods, off the threads that answer the others.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::SLOW_CALL;

/// A slow check keeps its sandbox aside for this many times as long as it took, so the shared threads
/// lose at most that share of their time to it.
const PENALTY: u32 = 1000;
/// A sandbox that is over its rate gets one answer in this time.
const PACE: Duration = Duration::from_millis(1);

/// While a sandbox is aside, its requests are checked one at a time, on a thread of their own.
#[derive(Default)]
pub struct Lane {
    aside_until: AtomicU64,
    turn: Arc<Mutex<()>>,
}

/// The right to run one check aside.
pub struct Turn {
    _held: OwnedMutexGuard<()>,
    is_paced: bool,
}

impl Lane {
    /// `None` if the request need not wait.
    pub fn queue(&self, is_over_rate: bool, at: Instant) -> Option<impl Future<Output = Turn> + use<>> {
        let turn =
            (is_over_rate || micros(at) < self.aside_until.load(Relaxed)).then(|| self.turn.clone())?;
        Some(async move {
            let held = turn.lock_owned().await;
            if is_over_rate {
                tokio::time::sleep(PACE).await;
            }
            Turn { _held: held, is_paced: is_over_rate }
        })
    }

    /// Runs a check, and gives the CPU time that it took too. Waiting for a core is not the sandbox's doing.
    pub fn run<T>(&self, turn: Option<Turn>, check: impl FnOnce() -> T) -> (T, Duration) {
        let timed = || {
            let cpu = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Into::into);
            let (started, before) = (Instant::now(), cpu());
            let result = check();
            let elapsed = started.elapsed();
            (result, if elapsed < SLOW_CALL { elapsed } else { cpu().saturating_sub(before) })
        };
        let has_threads = || Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread;
        let is_slow = |turn: &Turn| !turn.is_paced || micros(Instant::now()) < self.aside_until.load(Relaxed);
        let is_aside = turn.as_ref().is_some_and(is_slow) && has_threads();
        let (result, took) = if is_aside { tokio::task::block_in_place(timed) } else { timed() };
        if took >= SLOW_CALL {
            self.aside_until.fetch_max(micros(Instant::now() + took * PENALTY), Relaxed);
        }
        (result, took)
    }
}

fn micros(at: Instant) -> u64 {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    at.saturating_duration_since(*EPOCH).as_micros() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn after_a_slow_check_the_next_leaves_the_only_worker_to_others() {
        let (lane, start) = (Lane::default(), Instant::now());
        assert!(lane.queue(false, start).is_none());
        let burn = || (0..100_000).for_each(|it| drop(std::hint::black_box(vec![it])));
        while lane.run(None, burn).1 < SLOW_CALL {}
        let turn = lane.queue(false, start).unwrap().await;
        assert!(lane.turn.try_lock().is_err());

        let wait_for_another_task = || {
            let (done, is_done) = std::sync::mpsc::channel();
            tokio::spawn(async move { done.send(()) });
            is_done.recv_timeout(Duration::from_secs(60))
        };
        let check = tokio::spawn(async move { lane.run(Some(turn), wait_for_another_task).0 });
        assert_eq!(check.await.unwrap(), Ok(()));
    }
}
