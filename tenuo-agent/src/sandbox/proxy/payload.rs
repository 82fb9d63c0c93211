//! A request's body, which streams unless a rule or a middleware must see it whole.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body as _, Frame};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::refusal::Refusal;
use super::{Body, PATIENCE};

const ROOM_BYTES: u32 = 64 << 20;

pub(super) enum Payload {
    Streaming(Body),
    Whole(Bytes),
}

/// The memory for all bodies that are held whole. Further ones wait for it.
pub(super) struct Room(Arc<Semaphore>);

impl Room {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(ROOM_BYTES as usize)))
    }

    async fn take(&self, bytes: u64) -> Option<Held> {
        let place = self.0.clone().acquire_many_owned(bytes.min(ROOM_BYTES.into()) as u32).await.ok()?;
        Some(Held { read: Vec::new(), _place: place })
    }
}

struct Held {
    read: Vec<u8>,
    _place: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.read
    }
}

impl Payload {
    /// The whole body, or `None` if it is longer than `limit`. A long or slow one can still be sent on.
    pub async fn gather(&mut self, limit: usize, room: &Room) -> Result<Option<Bytes>, Refusal> {
        let body = match self {
            Self::Whole(bytes) => return Ok((bytes.len() <= limit).then(|| bytes.clone())),
            Self::Streaming(body) if body.size_hint().lower() > limit as u64 => return Ok(None),
            Self::Streaming(body) => body,
        };
        let (deadline, size) = (Instant::now() + PATIENCE, body.size_hint().exact().unwrap_or(limit as u64));
        let mut held = timeout_at(deadline, room.take(size)).await.ok().flatten().ok_or(Refusal::TooSlow)?;
        let unfinished = loop {
            match timeout_at(deadline, body.frame()).await {
                Err(_) => break Err(Refusal::TooSlow),
                Ok(Some(frame)) => held
                    .read
                    .extend_from_slice(&frame.map_err(Refusal::malformed)?.into_data().unwrap_or_default()),
                Ok(None) => {
                    let whole = Bytes::from_owner(held);
                    *self = Self::Whole(whole.clone());
                    return Ok(Some(whole));
                }
            }
            if held.read.len() > limit {
                break Ok(None);
            }
        };
        let (read, rest) = (Frame::data(Bytes::from_owner(held)), BodyStream::new(std::mem::take(body)));
        *body = StreamBody::new(stream::iter([Ok(read)]).chain(rest)).boxed_unsync();
        unfinished
    }
}
