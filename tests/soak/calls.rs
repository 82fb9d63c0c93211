//! Tool calls, and the ledger of what each one is. A call's number is in its arguments and its JSON-RPC id.

use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::{Value, json};
use tenuo::approval::{ApprovalPayload, SignedApproval, compute_request_hash};
use tenuo::{Warrant, meta_envelope};
use tenuo_agent::clock::unix_now;

use crate::trust::{READ, RESTART, Trust, Warrants};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Idempotent,
    SingleUse,
    Approved,
    // The rest have no authority.
    Unsigned,
    OutsideWarrant,
    Unapproved,
    /// Revoked, or from an issuer who is not trusted.
    Withdrawn,
    Expired,
    /// From a sandbox with no fence.
    Unproven,
}

impl Kind {
    pub fn has_authority(self) -> bool {
        self <= Self::Approved
    }
}

#[derive(Clone)]
pub struct Call {
    pub number: usize,
    pub kind: Kind,
    warrant: Warrant,
    approval: Option<SignedApproval>,
    signed_at: i64,
}

/// The kind of each call that was made, by its number.
#[derive(Default)]
pub struct Ledger(pub Mutex<Vec<Kind>>);

impl Ledger {
    pub fn next_number(&self) -> usize {
        self.0.lock().len()
    }

    pub fn call(&self, kind: Kind, trust: &Trust, warrants: Warrants, rng: &mut StdRng) -> Call {
        let number = {
            let mut kinds = self.0.lock();
            kinds.push(kind);
            kinds.len() - 1
        };
        let is_gated = matches!(kind, Kind::Approved | Kind::Unapproved);
        // A store that lost data refuses what is dated before that. Half come from a clock that is ahead
        // as far as verifiers allow, so that rounds need not wait it out.
        let lead = rng.random_range(0..2);
        let mut call = Call {
            number,
            kind,
            warrant: if is_gated { warrants.gated } else { warrants.plain },
            approval: None,
            signed_at: unix_now() + if kind == Kind::SingleUse { 60 * lead } else { 0 },
        };
        if kind == Kind::Approved {
            let arguments = meta_envelope::args_from_json(&call.arguments().to_string()).unwrap();
            let (id, holder) = (call.warrant.id().to_string(), trust.holder.public_key());
            let approved_at = (unix_now() + 30 * lead).cast_unsigned();
            let payload = ApprovalPayload {
                version: 1,
                request_hash: compute_request_hash(&id, RESTART, &arguments, Some(&holder)),
                nonce: (number as u128).to_be_bytes(),
                external_id: "operator".into(),
                approved_at,
                // Valkey refuses what expires together with keys that a clock step took, so each lasts longer.
                expires_at: approved_at + 300 + 2 * number as u64,
                extensions: None,
            };
            call.approval = Some(SignedApproval::create(payload, &trust.approver));
        }
        call
    }
}

impl Call {
    /// The call again. An approval comes with a proof for another window, which is new to the middleware.
    pub fn repeated(&self, rng: &mut StdRng) -> Self {
        let anew = self.approval.as_ref().map(|_| unix_now() + 30 * rng.random_range(-1..=2));
        Self { signed_at: anew.unwrap_or(self.signed_at), ..self.clone() }
    }

    pub fn body(&self, trust: &Trust) -> String {
        let is_restart = matches!(self.kind, Kind::SingleUse | Kind::Approved | Kind::Unapproved);
        let (tool, arguments) = (if is_restart { RESTART } else { READ }, self.arguments());
        let mut params = json!({"name": tool, "arguments": arguments});
        if self.kind != Kind::Unsigned {
            let (chain, approvals) = (std::slice::from_ref(&self.warrant), self.approval.as_slice());
            let arguments = arguments.to_string();
            let envelope =
                meta_envelope::sign_meta(chain, &trust.holder, tool, &arguments, self.signed_at, approvals);
            params["_meta"]["tenuo"] = envelope.unwrap().to_json();
        }
        json!({"jsonrpc": "2.0", "id": self.number, "method": "tools/call", "params": params}).to_string()
    }

    fn arguments(&self) -> Value {
        let environment = if self.kind == Kind::OutsideWarrant { "production" } else { "staging" };
        json!({"service": self.number.to_string(), "environment": environment, "replicas": 1})
    }
}
