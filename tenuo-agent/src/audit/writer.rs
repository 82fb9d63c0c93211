//! Appends events from a thread of its own, so that no request waits for the disk.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::budget::Budget;
use super::event::Event;
use super::log::Log;
use crate::text::error_chain;

/// A queue sets all its places aside at once, so events wait in boxes.
pub(super) const QUEUE: usize = 4096;
/// How long an event that is past its sandbox's budget waits for others like it.
pub(super) const MERGE_WINDOW: Duration = Duration::from_secs(1);

/// Dropping it waits until everything that was sent is written.
pub struct Writer {
    queue: Option<SyncSender<Box<Event>>>,
    thread: Option<JoinHandle<()>>,
    lost: Arc<AtomicU64>,
}

impl Writer {
    pub fn start(log: Log) -> io::Result<Self> {
        let (queue, events) = mpsc::sync_channel(QUEUE);
        let lost = Arc::new(AtomicU64::new(0));
        let counter = lost.clone();
        let thread = std::thread::Builder::new()
            .name("events".into())
            .spawn(move || write(&log, &events, &counter))?;
        Ok(Self { queue: Some(queue), thread: Some(thread), lost })
    }

    /// How many events could not be written.
    pub fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    /// Waits only if the disk is thousands of events behind.
    pub fn send(&self, event: Event) {
        if let Some(queue) = &self.queue {
            // It fails only if the thread has panicked, which has been reported.
            let _ = queue.send(event.into());
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.queue = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn write(log: &Log, events: &Receiver<Box<Event>>, all_lost: &AtomicU64) {
    let (mut budget, mut flushed, mut lost) = (Budget::default(), Instant::now(), 0u64);
    let mut is_last = false;
    while !is_last {
        let patience =
            if budget.is_idle() { Duration::MAX } else { MERGE_WINDOW.saturating_sub(flushed.elapsed()) };
        let first = events.recv_timeout(patience);
        is_last = matches!(first, Err(RecvTimeoutError::Disconnected));
        let now = Instant::now();
        let arrived = first.into_iter().chain(events.try_iter().take(QUEUE));
        let mut batch: Vec<_> = arrived.filter_map(|event| budget.admit(*event, now)).collect();
        if is_last || now - flushed >= MERGE_WINDOW {
            batch.extend(budget.flush(now));
            flushed = now;
        }
        // One notice when a fault starts and one when it ends, however many events it costs.
        match log.append_all(&batch) {
            Ok(()) if lost > 0 && !batch.is_empty() => {
                tracing::warn!("{} events were lost", std::mem::take(&mut lost))
            }
            Ok(()) => {}
            Err(error) => {
                if lost == 0 {
                    tracing::error!("events are being lost: {}", error_chain(&error));
                }
                let count = batch.iter().map(Event::occurrences).fold(0, u64::saturating_add);
                all_lost.fetch_add(count, Relaxed);
                lost = lost.saturating_add(count);
            }
        }
    }
}
