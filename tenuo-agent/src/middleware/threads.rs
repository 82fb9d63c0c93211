//! Gives each connection a thread, so that the kernel shares the cores out between sandboxes.
//!
//! A supervisor has one connection. On shared threads, its 32 requests would queue ahead of another's.

use std::io;
use std::sync::{Arc, Weak};

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

/// Further connections share those that have the fewest.
const MAX_THREADS: u64 = 256;
/// Each takes four descriptors, and together they get a quarter of those that the process may have.
const DESCRIPTORS_PER_THREAD: u64 = 4 * 4;

pub struct Threads {
    /// Each lives for as long as a connection holds it.
    running: Mutex<Vec<Weak<Runtime>>>,
    limit: usize,
}

impl Default for Threads {
    fn default() -> Self {
        let room = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(most, _)| most / DESCRIPTORS_PER_THREAD);
        Self { running: Mutex::default(), limit: room.min(MAX_THREADS) as usize }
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
        let least_busy = || running.iter().min_by_key(|it| it.strong_count()).and_then(Weak::upgrade);
        if let Some(thread) = (running.len() >= self.limit).then(least_busy).flatten() {
            return Ok(thread);
        }
        match start() {
            Ok(thread) => {
                running.push(Arc::downgrade(&thread));
                Ok(thread)
            }
            // A limit of the host has the same effect as ours.
            Err(error) => least_busy().ok_or(error),
        }
    }
}

fn start() -> io::Result<Arc<Runtime>> {
    // Only this kind of runtime can hand its tasks to a second thread, while a long check keeps the first.
    let build = || {
        Builder::new_multi_thread()
            .worker_threads(1)
            .max_blocking_threads(1)
            .thread_name("calls")
            .enable_all()
            .build()
    };
    // It panics if the kernel refuses the thread.
    Ok(std::panic::catch_unwind(build).map_err(|_| io::Error::from_raw_os_error(libc::EAGAIN))??.into())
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
