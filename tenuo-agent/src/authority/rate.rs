//! A sandbox's share of the middleware, as a leaky bucket in one atomic number.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub const DEFAULT_CALLS_PER_SEC: u32 = 2000;

/// A sandbox may be this far ahead of its rate.
const BURST: Duration = Duration::from_secs(5);
const FEW_CALLS: u64 = 16;

/// When a sandbox will have paid for its calls so far, in nanoseconds of its `Rate`.
#[derive(Default)]
pub struct Meter(AtomicU64);

pub struct Rate {
    /// Nanoseconds that one call costs, or zero without a limit.
    cost: u64,
    epoch: Instant,
}

impl Rate {
    pub fn new(calls_per_sec: Option<NonZeroU32>) -> Self {
        Self {
            cost: calls_per_sec.map_or(0, |rate| 1_000_000_000 / u64::from(rate.get())),
            epoch: Instant::now(),
        }
    }

    /// Counts one call, unless the sandbox is over its limit.
    pub fn admit(&self, meter: &Meter, at: Instant) -> bool {
        let now = at.saturating_duration_since(self.epoch).as_nanos() as u64;
        let next =
            |paid: u64| Some(paid.max(now) + self.cost).filter(|next| next - now <= BURST.as_nanos() as u64);
        self.cost == 0 || meter.0.try_update(Relaxed, Relaxed, next).is_ok()
    }

    /// Whether the sandbox has all but used its burst up. It then stays so for as long as it floods.
    pub fn is_over(&self, meter: &Meter, at: Instant) -> bool {
        let nearly = at.saturating_duration_since(self.epoch) + BURST - BURST / 50;
        meter.0.load(Relaxed) > nearly.as_nanos() as u64
    }

    /// Whether the sandbox is drawing on its burst, by more than a few calls.
    pub fn is_ahead(&self, meter: &Meter, at: Instant) -> bool {
        meter.0.load(Relaxed)
            > at.saturating_duration_since(self.epoch).as_nanos() as u64 + FEW_CALLS * self.cost
    }

    /// Counts an admitted call that was costly as `calls` more.
    pub fn surcharge(&self, meter: &Meter, calls: u64) {
        if calls > 0 {
            meter.0.fetch_add(self.cost.saturating_mul(calls).min(BURST.as_nanos() as u64), Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_admitted_and_then_only_the_rate() {
        let (rate, meter) = (Rate::new(NonZeroU32::new(10)), Meter::default());
        let admitted =
            |secs| (0..100).filter(|_| rate.admit(&meter, rate.epoch + Duration::from_secs(secs))).count();
        assert_eq!([admitted(0), admitted(0), admitted(2), admitted(60)], [50, 0, 20, 50]);
        let is_over = |secs| rate.is_over(&meter, rate.epoch + Duration::from_secs(secs));
        assert_eq!([is_over(60), is_over(61)], [true, false]);
        let is_ahead = |secs| rate.is_ahead(&meter, rate.epoch + Duration::from_secs(secs));
        assert_eq!([is_ahead(63), is_ahead(64)], [true, false]);
        rate.surcharge(&meter, 15);
        assert_eq!(admitted(62), 5);
    }
}
