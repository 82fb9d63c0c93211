//! Makes kernel parts on a thread of its own, so that a slow one delays no fence.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use super::keeper::{Message, Serial};
use crate::fence::{Fence, Fences};
use crate::proof::kernel::Prover;

pub struct Job {
    pub serial: Serial,
    pub round: u64,
    pub fence: Fence,
    /// Whether the last reading was not closed.
    pub is_hasty: bool,
}

pub fn start(fences: Arc<Fences>, inbox: mpsc::Sender<Message>) -> io::Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel();
    std::thread::Builder::new().name("prover".into()).spawn(move || {
        let mut prover = Prover::default();
        for Job { serial, round, fence, is_hasty } in jobs {
            prover.is_hasty = is_hasty;
            let began = Instant::now();
            let part = Box::new(prover.prove(&fences, &fence));
            let _ = inbox.send(Message::Proved { serial, round, began, part });
        }
    })?;
    Ok(sender)
}
