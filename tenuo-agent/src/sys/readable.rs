//! Waiting in tokio for a descriptor to become readable.

#![expect(unsafe_code, reason = "tokio cannot tell that an OwnedFd keeps its descriptor")]

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::{AsyncFd, AsyncFdReadyGuard};

pub struct Readable(AsyncFd<OwnedFd>);

impl Readable {
    /// It needs a tokio runtime.
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        // SAFETY: `fd` stays open and the same until it is dropped, since this type never lends it mutably.
        Ok(Self(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?))
    }

    pub fn fd(&self) -> &OwnedFd {
        self.0.get_ref()
    }

    pub async fn wait(&self) -> io::Result<AsyncFdReadyGuard<'_, OwnedFd>> {
        self.0.readable().await
    }
}
