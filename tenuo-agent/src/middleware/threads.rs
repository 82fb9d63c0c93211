//! Gives each connection a thread, so that the kernel shares the cores out between sandboxes.
//!
//! A supervisor has one connection. On shared threads, its 32 requests would queue ahead of another's.

use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

/// Each takes four descriptors. Further connections share those that have the fewest.
const MAX_THREADS: usize = 256;

pub struct Threads {
    /// Each lives for as long as a connection holds it.
    running: Mutex<Vec<Weak<Runtime>>>,
    limit: usize,
}

impl Default for Threads {
    fn default() -> Self {
        Self { running: Mutex::default(), limit: MAX_THREADS }
    }
}

impl Threads {
    /// Runs a connection to its end. If no other shares its thread, that ends too, with all its tasks.
    pub async fn run(
        &self,
        connection: impl Future<Output = io::Result<()>> + Send + 'static,
    ) -> io::Result<io::Result<()>> {
        let thread = self.choose()?;
        let ended = thread.spawn(connection).await;
        tokio::task::spawn_blocking(move || drop(thread)).await?;
        Ok(ended?)
    }

    fn choose(&self) -> io::Result<Arc<Runtime>> {
        let mut running = self.running.lock();
        running.retain(|thread| thread.strong_count() > 0);
        if running.len() >= self.limit
            && let Some(thread) = running.iter().min_by_key(|it| it.strong_count()).and_then(Weak::upgrade)
        {
            return Ok(thread);
        }
        // Only this kind of runtime can hand its tasks on, while a slow check keeps its thread.
        let thread =
            Builder::new_multi_thread().worker_threads(1).thread_name("calls").enable_all().build()?;
        let thread = Arc::new(thread);
        running.push(Arc::downgrade(&thread));
        Ok(thread)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use futures_util::future::join_all;
    use tokio::sync::Barrier;

    use super::*;

    /// How many of `count` connections that are open at once each thread has.
    async fn loads(threads: &Threads, count: usize) -> Vec<usize> {
        let (all_open, loads) = (Arc::new(Barrier::new(count)), Arc::new(Mutex::new(HashMap::new())));
        let connect = |_| {
            let (all_open, loads) = (all_open.clone(), loads.clone());
            threads.run(async move {
                *loads.lock().entry(std::thread::current().id()).or_insert(0) += 1;
                all_open.wait().await;
                Ok(())
            })
        };
        join_all((0..count).map(connect)).await.into_iter().for_each(|ended| ended.unwrap().unwrap());
        loads.lock().values().copied().collect()
    }

    #[tokio::test]
    async fn connections_share_threads_only_past_the_limit_and_leave_none_behind() {
        let threads = Threads { limit: 3, ..Threads::default() };
        assert_eq!(loads(&threads, 3).await, [1, 1, 1]);
        assert_eq!(loads(&threads, 12).await, [4, 4, 4]);
        assert!(threads.running.lock().iter().all(|thread| thread.strong_count() == 0));
    }
}
