//! Appends events from a thread of its own, so that no request waits for the disk.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::batches::Batches;
use super::event::Event;
use super::log::Log;
use crate::text::error_chain;

/// Dropping it waits until everything that was sent is written.
pub struct Writer {
    batches: Batches,
    lost: Arc<AtomicU64>,
}

impl Writer {
    pub fn start(log: Log) -> io::Result<Self> {
        let (lost, mut lost_now) = (Arc::new(AtomicU64::new(0)), 0u64);
        let all_lost = lost.clone();
        // One notice when a fault starts and one when it ends, however many events it costs.
        let write = move |batch: Vec<Event>| match log.append_all(&batch) {
            Ok(()) if lost_now > 0 && !batch.is_empty() => {
                tracing::warn!("{} events were lost", std::mem::take(&mut lost_now))
            }
            Ok(()) => {}
            Err(error) => {
                if lost_now == 0 {
                    tracing::error!("events are being lost: {}", error_chain(&error));
                }
                let count = batch.iter().map(Event::occurrences).fold(0, u64::saturating_add);
                all_lost.fetch_add(count, Relaxed);
                lost_now = lost_now.saturating_add(count);
            }
        };
        Ok(Self { batches: Batches::start("events", Duration::ZERO, write)?, lost })
    }

    /// How many events could not be written.
    pub fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    /// Waits only if the disk is thousands of events behind.
    pub fn send(&self, event: Event) {
        let admitted = self.batches.budget().admit(event, Instant::now());
        admitted.into_iter().for_each(|event| self.batches.send(event));
    }
}
