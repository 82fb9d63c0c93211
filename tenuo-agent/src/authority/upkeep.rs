//! What the authority does between calls: follow the policy file, sync receipts, expire replay state and caches.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::Authority;
use crate::clock::unix_now;
use crate::receipts::ReceiptError;
use crate::trouble::Trouble;

const TICK: Duration = Duration::from_secs(1);
const TICKS_PER_CHECKPOINT: u64 = 10;
const SWEEP: Duration = Duration::from_secs(120);

impl Authority {
    /// Must run for as long as calls are decided.
    pub async fn upkeep(self: &Arc<Self>) -> ! {
        tokio::select! {
            never = self.policy.follow(|| ()) => never,
            never = self.tend_receipts() => never,
            never = self.tend_replay_store() => never,
            never = self.tend_caches() => never,
        }
    }

    /// Writes the counted denials and a last checkpoint. Blocks.
    pub fn close(&self) -> Result<(), ReceiptError> {
        self.receipts.checkpoint(unix_now())
    }

    async fn tend_receipts(self: &Arc<Self>) -> ! {
        let (mut trouble, mut tick) = (Trouble::new("the receipt log"), 0);
        loop {
            sleep(TICK).await;
            tick += 1;
            let this = self.clone();
            let tend = move || match tick % TICKS_PER_CHECKPOINT {
                0 => this.receipts.checkpoint(unix_now()),
                _ => this.receipts.sync(),
            };
            if let Ok(result) = spawn_blocking(tend).await {
                trouble.report(&result);
            }
        }
    }

    async fn tend_caches(self: &Arc<Self>) -> ! {
        loop {
            sleep(SWEEP).await;
            let this = self.clone();
            let sweep = move || {
                this.verifier.sweep();
                this.awaited.sweep(Instant::now());
                crate::sys::heap::release_free_pages();
            };
            let _ = spawn_blocking(sweep).await;
        }
    }

    async fn tend_replay_store(&self) -> ! {
        let mut trouble = Trouble::new("the replay store");
        loop {
            sleep(TICK).await;
            trouble.report(&self.replay.upkeep(unix_now()).await);
            self.replay_works.store(!trouble.is_failing(), Relaxed);
        }
    }
}
