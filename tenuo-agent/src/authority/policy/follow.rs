//! Reloads the policy when its file changes.

use std::io;
use std::path::Path;
use std::sync::Arc;

use futures_util::StreamExt;
use inotify::{EventStream, Inotify, WatchMask};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{LivePolicy, signature_path};
use crate::userfile::folder_of;

impl LivePolicy {
    /// Calls `after_each` after each reading, whether it changed anything or not.
    pub async fn follow(self: &Arc<Self>, mut after_each: impl FnMut()) -> ! {
        let source = self.source();
        let mut watch = watch(folder_of(&source.path))
            .inspect_err(|error| {
                tracing::warn!("cannot watch the policy's folder, so it is only polled: {error}")
            })
            .ok();
        loop {
            let this = self.clone();
            // `reload` logs and counts its own failures.
            let _ = spawn_blocking(move || this.reload()).await;
            after_each();
            let _ = timeout(source.reload, changed(watch.as_mut(), &source.path)).await;
        }
    }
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
