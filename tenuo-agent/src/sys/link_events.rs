//! The kernel's notices that a network namespace's links have changed.

use std::io;
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket,
};

use super::netns::NetNs;
use super::readable::Readable;

/// A subscription. It keeps the namespace alive.
pub struct LinkEvents(Readable);

impl LinkEvents {
    /// It needs a tokio runtime.
    pub fn subscribe(netns: &NetNs) -> io::Result<Self> {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let open = || socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkRoute);
        let socket = netns.visit(open)??;
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, libc::RTMGRP_LINK.cast_unsigned()))?;
        Readable::new(socket).map(Self)
    }

    /// Waits for a notice, and discards those that have piled up.
    ///
    /// Notices can be lost or forged, so none is parsed: the caller reads the links afresh.
    pub async fn changed(&self) -> io::Result<()> {
        const MAX_AT_ONCE: usize = 1024;
        let mut ready = self.0.wait().await?;
        let mut discard =
            || ready.try_io(|socket| Ok(recv(socket.as_raw_fd(), &mut [0], MsgFlags::empty())?)).is_ok();
        (0..MAX_AT_ONCE).take_while(|_| discard()).for_each(drop);
        Ok(())
    }
}
