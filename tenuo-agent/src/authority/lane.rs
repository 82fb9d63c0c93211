//! Holds back a sandbox that is slow to check or over its rate.
//!
//! Each connection has a thread, but several sandboxes may come to share one.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::SLOW_CALL;

/// A slow check counts against its sandbox for this many times as long as it took.
const PENALTY: u32 = 1000;
/// Shorter checks stay on their thread. Beside it they would let one sandbox keep two cores busy.
const LONG_CHECK: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Lane {
    /// Until then its requests are checked one at a time, and the thread's other work goes between them.
    slow_until: AtomicU64,
    /// Until then each check has the thread hand its other work on.
    long_until: AtomicU64,
    turn: Arc<Mutex<()>>,
}

/// The right to run one check.
pub type Turn = OwnedMutexGuard<()>;

impl Lane {
    /// `None` if the request need not wait. One that has a `pause` holds its turn for that long first.
    pub fn queue(&self, pause: Option<Duration>, at: Instant) -> Option<impl Future<Output = Turn> + use<>> {
        let turn =
            (pause.is_some() || micros(at) < self.slow_until.load(Relaxed)).then(|| self.turn.clone())?;
        Some(async move {
            let turn = turn.lock_owned().await;
            match pause {
                Some(pause) => tokio::time::sleep(pause).await,
                None => tokio::task::yield_now().await,
            }
            turn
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
        let is_long = turn.is_some()
            && micros(Instant::now()) < self.long_until.load(Relaxed)
            && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread;
        let (result, took) = if is_long { tokio::task::block_in_place(timed) } else { timed() };
        for (least, until) in [(SLOW_CALL, &self.slow_until), (LONG_CHECK, &self.long_until)] {
            if took >= least {
                until.fetch_max(micros(Instant::now() + took * PENALTY), Relaxed);
            }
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

    /// A lane whose last check took at least this long.
    fn after_a_check_of(least: Duration) -> Lane {
        let (lane, mut rounds) = (Lane::default(), 1000);
        assert!(lane.queue(None, Instant::now()).is_none());
        while lane.run(None, || (0..rounds).for_each(|it| drop(std::hint::black_box(vec![it])))).1 < least {
            rounds *= 2;
        }
        lane
    }

    #[tokio::test]
    async fn after_a_slow_check_other_work_goes_between_the_next_ones() {
        let start = Instant::now();
        let (lane, order) = (after_a_check_of(SLOW_CALL), Arc::new(parking_lot::Mutex::new(String::new())));
        let check = async || {
            let (turn, other) = (lane.queue(None, start).unwrap().await, order.clone());
            lane.run(Some(turn), || order.lock().push('c'));
            tokio::spawn(async move { other.lock().push('o') });
        };
        tokio::join!(check(), check(), check());
        assert_eq!(*order.lock(), "cococ");
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn after_a_long_check_the_next_leaves_the_only_worker_to_others() {
        let start = Instant::now();
        let lane = after_a_check_of(LONG_CHECK);
        let turn = lane.queue(None, start).unwrap().await;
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
