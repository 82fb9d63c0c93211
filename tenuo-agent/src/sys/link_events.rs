//! The kernel's notices that a network namespace's links have changed.

use std::io;

use futures_util::FutureExt;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, Socket, SocketAddr, TokioSocket};

use super::netns::NetNs;

/// A subscription. It keeps the namespace alive.
pub struct LinkEvents(TokioSocket);

impl LinkEvents {
    /// It needs a tokio runtime.
    pub fn subscribe(netns: &NetNs) -> io::Result<Self> {
        let socket = netns.visit(|| Socket::new(libc::NETLINK_ROUTE))??;
        socket.bind(&SocketAddr::new(0, libc::RTMGRP_LINK.cast_unsigned()))?;
        TokioSocket::from_socket(socket).map(Self)
    }

    /// Waits for a notice, and discards those that have piled up.
    ///
    /// Notices can be lost or forged, so none is parsed: the caller reads the links afresh.
    pub async fn changed(&self) {
        const MAX_AT_ONCE: usize = 1024;
        let _ = self.0.recv_from_full().await;
        (0..MAX_AT_ONCE).map_while(|_| self.0.recv_from_full().now_or_never()).for_each(drop);
    }
}
