//! Follows the response to an allowed call: holds it to the sandbox's size limit, and signs for it.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::{Authority, Decision, Outcome, Reason};
use crate::clock::unix_now;
use crate::receipts::{BodyMode, Delivery, ResultPayload};
use crate::sandbox_id::SandboxId;

/// The head of a response.
#[derive(Clone, Copy, Debug)]
pub struct ResponseHead<'a> {
    pub sandbox_id: &'a str,
    pub request_id: &'a str,
    pub request_method: &'a str,
    pub status: u32,
    pub content_length: Option<u64>,
    pub compressed: bool,
    /// How the transport can show the body.
    pub mode: BodyMode,
}

pub enum Watching {
    /// The response is not a tool's result, or there is nothing to see of it.
    Skip,
    Blocked(Ending),
    Body(Box<ResultWatch>),
}

/// How a result ended.
#[derive(Clone, Copy, Debug)]
pub struct Ending {
    pub delivery: Delivery,
    pub reason: Option<Reason>,
    /// Its receipt could not be written. The tool has run, so that withholds nothing.
    pub receipt_failed: bool,
}

/// A result whose body is passing.
pub struct ResultWatch {
    authority: Arc<Authority>,
    /// `None` if this replica did not see the request, or has forgotten it.
    call: Option<Decision>,
    limit: Option<u64>,
    status: u32,
    mode: BodyMode,
    bytes: u64,
    hash: Sha256,
}

impl Authority {
    pub fn watch_result(self: &Arc<Self>, head: ResponseHead<'_>) -> Watching {
        let Ok(id) = head.sandbox_id.parse::<SandboxId>() else { return Watching::Skip };
        let limit =
            self.policy.current().sandbox(&id).and_then(|it| it.entry.max_result_bytes).map(u64::from);
        let call = self.awaited.take(&id, head.request_id);
        // An unknown POST may have been a tool call, so the limit holds for it too.
        let is_result = call
            .as_ref()
            .map_or(limit.is_some() && head.request_method == "POST", |it| it.outcome == Outcome::Allowed);
        if !is_result {
            return Watching::Skip;
        }
        let (status, authority) = (head.status, self.clone());
        let mut watch = ResultWatch {
            authority,
            call,
            limit,
            status,
            mode: BodyMode::Headers,
            bytes: 0,
            hash: Sha256::new(),
        };
        let unseen = head.mode == BodyMode::Headers;
        if let Some(limit) = limit.filter(|_| !matches!(status, 204 | 304)) {
            if let Some(length) = head.content_length.filter(|length| *length > limit) {
                watch.bytes = length;
                return Watching::Blocked(watch.end(Delivery::Blocked, Some(Reason::ResultTooLarge)));
            }
            if head.compressed || (unseen && head.content_length.is_none()) {
                return Watching::Blocked(watch.end(Delivery::Blocked, Some(Reason::ResultUnmeasurable)));
            }
        }
        watch.mode = head.mode;
        if unseen { Watching::Skip } else { Watching::Body(Box::new(watch)) }
    }
}

impl ResultWatch {
    /// Takes the next piece of the body, and says how the result ended if it has.
    pub fn feed(&mut self, data: &[u8], last: bool) -> Option<Ending> {
        self.bytes += data.len() as u64;
        if self.limit.is_some_and(|limit| self.bytes > limit) {
            return Some(self.end(Delivery::Blocked, Some(Reason::ResultTooLarge)));
        }
        self.hash.update(data);
        last.then(|| self.end(Delivery::Delivered, None))
    }

    /// The body stopped before its last piece.
    pub fn cut_short(&mut self) -> Ending {
        self.end(Delivery::Incomplete, None)
    }

    fn end(&mut self, delivery: Delivery, reason: Option<Reason>) -> Ending {
        let written = self.call.take().map(|call| {
            self.authority.receipts.write_result(ResultPayload {
                version: 1,
                authorizer_id: String::new(),
                timestamp: unix_now(),
                sandbox_id: call.sandbox.map(|id| id.to_string()).unwrap_or_default(),
                openshell_request_id: call.request_id,
                request_id: call.rpc_id.unwrap_or_default(),
                tool: call.tool.unwrap_or_default(),
                warrant_id: call.warrant_id.unwrap_or_default(),
                request_receipt_hash: call.receipt,
                status_code: self.status,
                body_mode: self.mode,
                outcome: delivery,
                decision_code: reason.map(|reason| reason.to_string()),
                result_bytes: self.bytes,
                result_sha256: (delivery == Delivery::Delivered).then(|| self.hash.clone().finalize().into()),
                prev_receipt_hash: None,
            })
        });
        Ending { delivery, reason, receipt_failed: matches!(written, Some(Err(_))) }
    }
}
