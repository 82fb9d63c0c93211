//! Tells the keeper when a sandbox's links change.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use super::keeper::{Message, Serial};
use crate::sys::link_events::LinkEvents;
use crate::sys::netns::NetNs;

/// A workload that can change its links must not be able to keep the keeper busy.
const PAUSE: Duration = Duration::from_millis(40);

/// Watches until the result is dropped. The first notice comes at once, for what was missed before it.
pub fn watch(
    netns: &NetNs,
    serial: Serial,
    inbox: mpsc::Sender<Message>,
) -> io::Result<AbortOnDropHandle<()>> {
    let events = LinkEvents::subscribe(netns)?;
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        while inbox.send(Message::LinksChanged(serial)).is_ok() {
            tokio::time::sleep(PAUSE).await;
            events.changed().await;
        }
    })))
}
