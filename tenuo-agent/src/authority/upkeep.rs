//! What the authority does between calls: follow the policy file, sync receipts, expire replay state.

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use inotify::{EventStream, Inotify, WatchMask};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::Authority;
use super::policy::signature_path;
use crate::clock::unix_now;
use crate::receipts::ReceiptError;
use crate::text::error_chain;
use crate::userfile::folder_of;

const TICK: Duration = Duration::from_secs(1);
const TICKS_PER_CHECKPOINT: u64 = 10;

impl Authority {
    /// Must run for as long as calls are decided.
    pub async fn upkeep(self: &Arc<Self>) -> Infallible {
        tokio::select! {
            never = self.follow_policy() => never,
            never = self.tend_receipts() => never,
            never = self.tend_replay_store() => never,
        }
    }

    /// Writes the counted denials and a last checkpoint. Blocks.
    pub fn close(&self) -> Result<(), ReceiptError> {
        self.receipts.checkpoint(unix_now())
    }

    async fn follow_policy(self: &Arc<Self>) -> Infallible {
        let source = self.policy.source();
        let mut watch = watch(folder_of(&source.path))
            .inspect_err(|error| {
                tracing::warn!("cannot watch the policy's folder, so it is only polled: {error}")
            })
            .ok();
        loop {
            let this = self.clone();
            // `reload` logs and counts its own failures.
            let _ = spawn_blocking(move || this.policy.reload()).await;
            let _ = timeout(source.reload, changed(watch.as_mut(), &source.path)).await;
        }
    }

    async fn tend_receipts(self: &Arc<Self>) -> Infallible {
        let (mut working, mut tick) = (true, 0);
        loop {
            sleep(TICK).await;
            tick += 1;
            let this = self.clone();
            let tend = move || match tick % TICKS_PER_CHECKPOINT {
                0 => this.receipts.checkpoint(unix_now()),
                _ => this.receipts.sync(),
            };
            if let Ok(result) = spawn_blocking(tend).await {
                working = report("the receipt log", working, result);
            }
        }
    }

    async fn tend_replay_store(&self) -> Infallible {
        loop {
            sleep(TICK).await;
            let result = self.replay.upkeep(unix_now()).await;
            self.replay_works
                .store(report("the replay store", self.replay_works.load(Relaxed), result), Relaxed);
        }
    }
}

/// Logs when something stops or starts working, and says whether it works.
fn report(what: &str, worked: bool, result: Result<(), impl Error + 'static>) -> bool {
    match &result {
        Err(error) if worked => tracing::error!("{what} is failing: {}", error_chain(error)),
        Ok(()) if !worked => tracing::info!("{what} works again"),
        _ => {}
    }
    result.is_ok()
}

type Watch = EventStream<Vec<u8>>;

fn watch(dir: &Path) -> io::Result<Watch> {
    let inotify = Inotify::init()?;
    inotify.watches().add(dir, WatchMask::CLOSE_WRITE | WatchMask::MOVED_TO)?;
    inotify.into_event_stream(vec![0; 4096])
}

/// Waits until the policy or its signature is written, or Kubernetes swaps the volume that holds them.
async fn changed(watch: Option<&mut Watch>, policy: &Path) {
    let signature = signature_path(policy);
    let names = [policy.file_name(), signature.file_name(), Some("..data".as_ref())];
    if let Some(watch) = watch {
        while let Some(Ok(event)) = watch.next().await {
            if names.contains(&event.name.as_deref()) {
                return;
            }
        }
    }
    std::future::pending().await
}
