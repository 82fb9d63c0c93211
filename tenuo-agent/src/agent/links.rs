//! Tells the keeper when a sandbox's links change.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use futures_util::FutureExt;
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, SocketAddr, TokioSocket};
use tokio_util::task::AbortOnDropHandle;

use super::keeper::{Message, Serial};
use crate::sys::netns::NetNs;

/// A workload that can change its links must not be able to keep the keeper busy.
const PAUSE: Duration = Duration::from_millis(40);

/// Watches until the result is dropped. The first notice comes at once, for what was missed before it.
pub fn watch(
    netns: &NetNs,
    serial: Serial,
    inbox: mpsc::Sender<Message>,
) -> io::Result<AbortOnDropHandle<()>> {
    let mut socket = netns.visit(|| TokioSocket::new(NETLINK_ROUTE))??;
    socket.socket_mut().bind(&SocketAddr::new(0, libc::RTMGRP_LINK as u32))?;
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        while inbox.send(Message::LinksChanged(serial)).is_ok() {
            tokio::time::sleep(PAUSE).await;
            // The keeper reads the links itself, so the notices, and whether some were lost, do not matter.
            let _ = socket.recv_from_full().await;
            while socket.recv_from_full().now_or_never().is_some() {}
        }
    })))
}
