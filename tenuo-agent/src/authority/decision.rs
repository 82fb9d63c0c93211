//! What the authority is asked, and the one record in which each answer ends.

use std::sync::Arc;
use std::time::Duration;

use tenuo::Signature;
use tenuo::receipt::ReceiptPayload;

use super::Denial;
use super::chain::Chain;
use super::gate::Passage;
use super::policy::{Policy, Sandbox};
use crate::receipts::{self, Hash, Label};
use crate::sandbox_id::SandboxId;

/// The most of an id, host or path that a record keeps, in bytes.
const MAX_TEXT: usize = 256;

/// An HTTP request that a sandbox's supervisor is about to attach credentials to.
#[derive(Clone, Debug, Default)]
pub struct Request<'a> {
    pub sandbox_id: &'a str,
    /// The supervisor's id for the request and its response.
    pub request_id: &'a str,
    pub method: &'a str,
    pub host: &'a str,
    pub port: u32,
    pub path: &'a str,
    pub headers: Vec<(&'a str, &'a str)>,
    pub body: &'a [u8],
    /// Remove the proof even if the policy preserves it.
    pub always_strip: bool,
    /// Set by a transport that has already found fault with the request, to have the denial recorded.
    pub refusal: Option<&'static str>,
}

/// The answer to a request.
#[derive(Debug)]
pub struct Verdict {
    pub decision: Decision,
    /// The body to forward in place of the request's.
    pub body: Option<Vec<u8>>,
    /// The result's size is limited, so it must be asked for without compression.
    pub measure_result: bool,
}

/// The record of one decision. Its text comes from the sandbox; it holds no argument, key or proof.
#[derive(Clone, Debug)]
pub struct Decision {
    /// Seconds since 1970.
    pub time: i64,
    /// `None` if the caller named no valid id.
    pub sandbox: Option<SandboxId>,
    pub host: String,
    pub port: u32,
    pub path: String,
    pub http_method: String,
    /// The JSON-RPC method, if the request got as far as having one.
    pub method: Option<String>,
    pub tool: Option<String>,
    /// The id of the chain's last warrant.
    pub warrant_id: Option<String>,
    /// The supervisor's id for the request.
    pub request_id: String,
    /// The JSON-RPC id.
    pub rpc_id: Option<String>,
    pub outcome: Outcome,
    /// The proof that was in force.
    pub passage: Passage,
    /// The hash of its receipt. Requests that need no warrant have none, nor have counted denials.
    pub receipt: Option<Hash>,
    pub elapsed: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A tool call that its warrant allows.
    Allowed,
    /// A request that needs no warrant, such as `tools/list`.
    Passed,
    Denied(Denial),
}

/// What a receipt needs beyond the record, as far as the checks got.
#[derive(Default)]
pub(super) struct Evidence {
    pub chain: Option<Arc<Chain>>,
    /// The verified proof, and the hash of the call that it signs.
    pub proof: Option<(Signature, [u8; 32])>,
}

impl Decision {
    /// A record that is a denial until something says otherwise.
    pub(crate) fn begin(request: &Request<'_>, passage: Passage, time: i64) -> Self {
        let short = |text: &str| text[..text.floor_char_boundary(MAX_TEXT)].to_owned();
        Self {
            time,
            sandbox: request.sandbox_id.parse().ok(),
            host: short(request.host),
            port: request.port,
            path: short(request.path),
            http_method: short(request.method),
            passage,
            method: None,
            tool: None,
            warrant_id: None,
            request_id: short(request.request_id),
            rpc_id: None,
            outcome: Outcome::Denied(Denial::failed("undecided", "no decision was reached")),
            receipt: None,
            elapsed: Duration::ZERO,
        }
    }

    pub fn denial(&self) -> Option<&Denial> {
        match &self.outcome {
            Outcome::Denied(denial) => Some(denial),
            Outcome::Allowed | Outcome::Passed => None,
        }
    }

    /// `host:port/path`
    pub fn destination(&self) -> String {
        format!("{}:{}{}", self.host, self.port, self.path)
    }

    pub(super) fn to_receipt(
        &self,
        evidence: &Evidence,
        policy: &Policy,
        sandbox: Option<&Sandbox>,
    ) -> (ReceiptPayload, Label) {
        let chain = evidence.chain.as_deref();
        let action = match (&self.tool, &self.method) {
            (Some(tool), _) => format!("tool:{tool}"),
            (None, Some(method)) => format!("method:{method}"),
            (None, None) => "request".into(),
        };
        let lists = sandbox.map_or(&[][..], |sandbox| &sandbox.lists);
        let list =
            lists.iter().find(|list| chain.is_some_and(|it| it.root == *list.issuer())).or(lists.first());
        let payload = ReceiptPayload {
            version: tenuo::receipt::RECEIPT_VERSION,
            authorizer_id: None,
            warrant_chain: chain.map_or(receipts::NO_CHAIN.into(), |chain| chain.encoded.clone()),
            action,
            outcome: self.denial().map_or(tenuo::receipt::Outcome::Allow, |_| tenuo::receipt::Outcome::Deny),
            timestamp: self.time,
            root_principal: chain.map(|chain| const_hex::encode(chain.root.to_bytes())),
            request_hash: evidence.proof.as_ref().map(|(_, hash)| *hash),
            pop_signature: evidence.proof.as_ref().map(|(signature, _)| signature.to_bytes()),
            request_id: self.rpc_id.clone().unwrap_or_default(),
            decision_code: self.denial().map(|denial| denial.code.into()),
            policy_definition_hash: Some(policy.digest),
            srl_version: list.map(|list| list.version()),
            srl_hash: list.map(|list| list.digest()),
            prev_receipt_hash: None,
            trusted_roots_hash: sandbox.map(|sandbox| sandbox.roots_digest),
        };
        (payload, self.label())
    }

    /// What the receipt's `authorizer_id` carries.
    fn label(&self) -> Label {
        let mut label = Label::default();
        if let Some(sandbox) = &self.sandbox {
            label.push(Label::SANDBOX, sandbox.as_str());
        }
        label.push(Label::DESTINATION, &self.destination());
        label.push(Label::REQUEST, &self.request_id);
        if let Some(proof) = self.passage.label() {
            label.push(Label::PROOF, &proof);
        }
        if let Some(denial) = self.denial() {
            label.push(Label::REASON, denial.reason.as_str());
        }
        label
    }
}
