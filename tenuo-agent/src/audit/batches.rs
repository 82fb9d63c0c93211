//! A thread that hands events on in batches, and each second those that a budget has merged.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::budget::Budget;
use super::event::Event;

/// A queue sets all its places aside at once, so events wait in boxes.
const QUEUE: usize = 4096;
/// How long an event that is past its sandbox's budget waits for others like it.
const MERGE_WINDOW: Duration = Duration::from_secs(1);

/// Dropping it waits until everything is handed on.
pub struct Batches {
    budget: Arc<Mutex<Budget>>,
    running: Option<(SyncSender<Box<Event>>, JoinHandle<()>)>,
}

impl Batches {
    /// After a batch's first event, more may come for the time `gather`.
    pub fn start(
        name: &str,
        gather: Duration,
        sink: impl FnMut(Vec<Event>) + Send + 'static,
    ) -> io::Result<Self> {
        let (budget, (queue, events)) = (Arc::<Mutex<Budget>>::default(), mpsc::sync_channel(QUEUE));
        let shared = budget.clone();
        let thread = std::thread::Builder::new().name(name.into());
        let thread = thread.spawn(move || hand_on(&events, &shared, gather, sink))?;
        Ok(Self { budget, running: Some((queue, thread)) })
    }

    pub fn budget(&self) -> MutexGuard<'_, Budget> {
        self.budget.lock()
    }

    /// Queues an event that the budget has admitted, and waits if thousands are queued. Let the budget go first.
    pub fn send(&self, event: Event) {
        if let Some((queue, _)) = &self.running {
            // It fails only if the thread has panicked, which has been reported.
            let _ = queue.send(event.into());
        }
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        if let Some((queue, thread)) = self.running.take() {
            drop(queue);
            let _ = thread.join();
        }
    }
}

fn hand_on(
    events: &Receiver<Box<Event>>,
    budget: &Mutex<Budget>,
    gather: Duration,
    mut sink: impl FnMut(Vec<Event>),
) {
    let (mut flushed, mut is_last) = (Instant::now(), false);
    while !is_last {
        // An idle budget admits the next event, which then wakes us.
        let is_idle = budget.lock().is_idle();
        let patience = if is_idle { Duration::MAX } else { MERGE_WINDOW.saturating_sub(flushed.elapsed()) };
        let first = events.recv_timeout(patience);
        is_last = matches!(first, Err(RecvTimeoutError::Disconnected));
        if first.is_ok() {
            std::thread::sleep(gather);
        }
        let mut batch: Vec<_> =
            first.into_iter().chain(events.try_iter().take(QUEUE)).map(|it| *it).collect();
        if is_last || flushed.elapsed() >= MERGE_WINDOW {
            flushed = Instant::now();
            batch.extend(budget.lock().flush(flushed));
        }
        sink(batch);
    }
}
