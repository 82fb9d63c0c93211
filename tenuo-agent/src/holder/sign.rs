//! Checks a `tools/call` against the warrant, and adds the proof to it.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::value::RawValue;
use tenuo::meta_envelope::TenuoMeta;
use tenuo::{ApprovalRequest, Warrant};

use super::approvals::Claim;
use super::refusal::Held;
use super::{Holder, Refusal, WarrantError};
use crate::mcp::{Arguments, Message, ToolCall};
use crate::text::error_chain;
use crate::warrant::Chain;

/// What the holder does before it signs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// Refuse what the warrant does not allow, and attach approvals or hold the call.
    Local,
    /// Sign whatever is asked, with no approvals, and leave the decision to the middleware.
    None,
    /// Sign whatever is asked, with the approvals that were sent last.
    ResendApprovals,
}

/// A `tools/call` with its proof.
#[derive(Debug)]
pub struct Signed {
    pub body: Vec<u8>,
    /// The approvals that were taken from the folder for it.
    pub(super) claimed: Vec<String>,
}

impl Holder {
    /// Signs a JSON-RPC message if it is a `tools/call`. Any other needs no proof, and gives `None`.
    pub fn sign(&self, body: &[u8], check: Check) -> Result<Option<Signed>, Box<Refusal>> {
        match Message::parse(body).map_err(|error| Refusal::local("invalid-request", error))? {
            Message::ToolCall(call) => self.sign_call(&call, check).map(Some),
            Message::Other { .. } | Message::Response { .. } => Ok(None),
        }
    }

    fn sign_call(&self, call: &ToolCall<'_>, check: Check) -> Result<Signed, Box<Refusal>> {
        let arguments = call.arguments().map_err(|error| Refusal::local("arguments-rejected", error))?;
        let chain = self.chain().map_err(|error| {
            let missing = matches!(error, WarrantError::Missing);
            Refusal::local(
                if missing { "authority-missing" } else { "authority-malformed" },
                error_chain(&error),
            )
        })?;
        let signature = self.prove(chain.leaf(), call, &arguments).map_err(denied)?;
        let (approvals, claimed) = match check {
            Check::Local => self.check(&chain, &call.name, &arguments).map(|taken| (taken.clone(), taken))?,
            Check::None => (vec![], vec![]),
            Check::ResendApprovals => {
                let none = |_| Refusal::local("approval-missing", "no call has carried an approval yet");
                (self.approvals.last_sent().map_err(none)?, vec![])
            }
        };
        let envelope = TenuoMeta {
            warrant: chain.encoded().into(),
            signature: BASE64_STANDARD.encode(signature),
            approvals,
        };
        Ok(Signed { body: call.with_envelope(&envelope), claimed })
    }

    /// A proof covers the tool, the arguments and a 30-second window, and is accepted once. So each further
    /// round of one call is signed for a neighbouring window, which verifiers accept to allow for skew.
    fn prove(&self, leaf: &Warrant, call: &ToolCall<'_>, arguments: &Arguments) -> tenuo::Result<[u8; 64]> {
        let (now, mut proof) = (crate::clock::unix_now(), [0; 64]);
        for window in [0, -1, 1, 2] {
            let time = now + window * tenuo::POP_TIMESTAMP_WINDOW_SECS;
            proof = leaf.sign_with_timestamp(&self.key, &call.name, arguments, Some(time))?.to_bytes();
            if !call.is_continuation() || !self.proofs.contains_key(&proof) {
                break;
            }
        }
        self.proofs.insert(proof, ());
        Ok(proof)
    }

    /// Gives the approvals that the call needs, if the warrant allows it now.
    fn check(&self, chain: &Chain, tool: &str, arguments: &Arguments) -> Result<Vec<String>, Box<Refusal>> {
        let leaf = chain.leaf();
        if leaf.is_expired() {
            let message =
                format!("the warrant expired at {}; ask an operator for a new one", leaf.expires_at());
            return Err(Refusal::local("warrant-expired", message).into());
        }
        leaf.check_constraints(tool, arguments).map_err(|error| outside(leaf, tool, error))?;
        let gates = leaf.approval_gate_map().map_err(denied)?;
        if !tenuo::evaluate_approval_gates(gates.as_ref(), tool, arguments).map_err(denied)? {
            return Ok(Vec::new());
        }
        let id = leaf.id().to_string();
        let hash =
            tenuo::approval::compute_request_hash(&id, tool, arguments, Some(leaf.authorized_holder()));
        let (approvers, need) =
            (leaf.required_approvers().cloned().unwrap_or_default(), leaf.approval_threshold());
        let request =
            ApprovalRequest::new(&id, tool, arguments, hash, approvers, need, leaf.payload.expires_at)
                .with_resolved_message(gates.as_ref().and_then(|gates| gates.get(tool)?.message.as_deref()));
        match self.approvals.claim(request, chain) {
            Ok(Claim::Granted(approvals)) => Ok(approvals),
            Ok(Claim::Short { got }) => {
                Err(Refusal::held(Held { request_hash: const_hex::encode(hash), got, need }).into())
            }
            Err(error) => Err(Refusal::local("approval-store-failed", error_chain(&error)).into()),
        }
    }
}

impl Refusal {
    /// The id under which a refusal of this message can be sent, even if the rest of it is unacceptable.
    /// Notifications and responses have none.
    pub fn id_of(body: &[u8]) -> Option<&str> {
        #[derive(Deserialize)]
        struct Request<'a> {
            #[serde(borrow)]
            id: &'a RawValue,
            #[serde(borrow, rename = "method")]
            _method: &'a RawValue,
        }
        let id = serde_json::from_slice::<Request<'_>>(body).ok()?.id.get();
        (body.trim_ascii_start().starts_with(b"{") && id != "null").then_some(id)
    }
}

fn denied(error: tenuo::Error) -> Refusal {
    Refusal::local(error.code().name(), error)
}

/// Says what the warrant does allow, so that an agent can correct its call.
fn outside(leaf: &Warrant, tool: &str, error: tenuo::Error) -> Refusal {
    let allowed = match crate::warrant::allowed_arguments(leaf, tool) {
        Some(arguments) => format!("the warrant allows {tool} with {arguments}"),
        None => format!("the warrant grants {}", leaf.tools().join(", ")),
    };
    Refusal::local(error.code().name(), format!("{error}; {allowed:.1000}"))
}
