//! Holds one tool call against its warrant, with the same answers as Tenuo's `Guard`.
//!
//! Every check is the `tenuo` crate's. They are called one by one, in its order, to skip those that
//! the chain has already passed. The proof's signature gets the same strict check from a newer,
//! faster ed25519-dalek than the crate's.

use std::collections::HashMap;

use tenuo::approval::{ApprovalPayload, SignedApproval, compute_request_hash};
use tenuo::constraints::ConstraintSet;
use tenuo::meta_envelope::{self, MAX_APPROVALS};
use tenuo::warrant::{POP_MAX_WINDOWS, POP_TIMESTAMP_WINDOW_SECS as WINDOW_SECS, WarrantType};
use tenuo::{ErrorCode, MAX_WARRANT_TTL_SECS, SIGNATURE_CONTEXT, Signature};

use super::chain::{Chain, ChainCache, Trust};
use super::compiled::Regexes;
use super::decision::Evidence;
use super::replay::Claim;
use super::{Denial, Reason};
use crate::mcp::{self, Arguments, Envelope};
use crate::warrant::check_call;

/// What an authorized call would use up.
#[derive(Debug)]
pub struct Grant {
    pub proof: Claim,
    pub approvals: Vec<Claim>,
}

pub struct Verifier {
    pub chains: ChainCache,
    regexes: Regexes,
}

impl Verifier {
    pub fn new(chains: ChainCache) -> Self {
        Self { chains, regexes: Regexes::new() }
    }

    /// Forgets the chains and regexes that no call has used since the last sweep. Blocks.
    pub fn sweep(&self) {
        self.chains.sweep();
        self.regexes.sweep();
    }

    pub fn authorize(
        &self,
        envelope: &Envelope<'_>,
        tool: &str,
        arguments: &Arguments,
        trust: Trust<'_>,
        evidence: &mut Evidence,
    ) -> Result<Grant, Denial> {
        let signature = meta_envelope::decode_signature(&envelope.signature)
            .map_err(|_| Denial::invalid("the proof is not 64 bytes in base64"))?;
        let approvals = decode_approvals(envelope.approvals.as_deref().unwrap_or_default())?;
        let chain = self.chains.verify(&envelope.warrant, trust, evidence)?;
        let leaf = &chain.leaf;
        if leaf.payload.warrant_type != WarrantType::Execution {
            return Err(ErrorCode::InvalidPayloadStructure.into());
        }
        let constraints = crate::warrant::constraints_on(leaf, tool).ok_or(ErrorCode::ToolNotAuthorized)?;
        let window = signed_window(&chain, tool, arguments, &signature, trust.now)
            .ok_or(ErrorCode::SignatureInvalid)?;
        let request_hash =
            compute_request_hash(&chain.leaf_id, tool, arguments, Some(leaf.authorized_holder()));
        evidence.proof = Some((signature.clone(), request_hash));

        check_call(leaf, chain.gates.as_ref().ok().and_then(Option::as_ref), tool, arguments)?;
        self.regexes.compile_all(constraints).as_ref().unwrap_or(constraints).matches(arguments)?;
        let gates = chain.gates.as_ref().map_err(|code| *code)?.as_ref();
        if constraints.allow_unknown() || (constraints.is_empty() && gates.is_some()) {
            refuse_twins(constraints, arguments)?;
        }
        let approvals = match tenuo::evaluate_approval_gates(gates, tool, arguments)? {
            true => approve(&chain, tool, arguments, &signature, &approvals, trust.now)?,
            false => Vec::new(),
        };
        Ok(Grant { proof: Claim::proof(&signature, window), approvals })
    }
}

fn decode_approvals(tokens: &[String]) -> Result<Vec<SignedApproval>, Denial> {
    let decoded = (tokens.len() <= MAX_APPROVALS)
        .then(|| tokens.iter().map(|token| meta_envelope::decode_approval(token).ok()).collect());
    decoded
        .flatten()
        .ok_or_else(|| Denial::invalid("the approvals are not at most 64 signed approvals in base64"))
}

/// The start of the window that the proof is signed for: the present one, or one of its neighbours.
fn signed_window(
    chain: &Chain,
    tool: &str,
    arguments: &Arguments,
    proof: &Signature,
    now: i64,
) -> Option<i64> {
    let offsets = (0..i64::from(POP_MAX_WINDOWS)).map(|n| if n % 2 == 1 { -(n + 1) / 2 } else { n / 2 });
    let proof = ed25519_dalek::Signature::from_bytes(&proof.to_bytes());
    offsets.map(|offset| (now / WINDOW_SECS + offset) * WINDOW_SECS).find(|&window| {
        let preimage = chain.leaf.pop_preimage(tool, arguments, window, WINDOW_SECS);
        preimage
            .is_ok_and(|it| chain.holder.verify_strict(&[SIGNATURE_CONTEXT, &it].concat(), &proof).is_ok())
    })
}

/// Where a warrant lets unlisted arguments through, `ENV` must not stand in for the `env` that was checked.
fn refuse_twins(constraints: &ConstraintSet, arguments: &Arguments) -> Result<(), Denial> {
    // For each folded name, how many arguments have it, and whether one of them is unlisted.
    let mut names = HashMap::<String, (usize, bool)>::new();
    for name in arguments.keys() {
        let (count, is_unlisted) = names.entry(mcp::folded(name).collect()).or_default();
        (*count, *is_unlisted) = (*count + 1, *is_unlisted || constraints.get(name).is_none());
    }
    if names.values().any(|&(count, is_unlisted)| count > 1 && is_unlisted) {
        let detail = "two arguments differ only in letter case, and a server may take one for the other";
        return Err(Denial::new(Reason::ConstraintDenied, ErrorCode::ConstraintViolation.name(), detail));
    }
    Ok(())
}

/// The claims of the approvals that open the call's gate.
fn approve(
    chain: &Chain,
    tool: &str,
    arguments: &Arguments,
    proof: &Signature,
    approvals: &[SignedApproval],
    now: i64,
) -> Result<Vec<Claim>, Denial> {
    if approvals.is_empty() && chain.leaf.required_approvers().is_some_and(|keys| !keys.is_empty()) {
        return Err(ErrorCode::ApprovalRequired.into());
    }
    // The crate counts approvals only as part of a whole verification.
    let authorizer = chain.authorizer();
    let verified = authorizer.check_chain_with_pop_args_as_of(
        &chain.gated,
        tool,
        arguments,
        arguments,
        Some(proof),
        approvals,
        now,
    )?;
    let claim = |token: Option<&str>| {
        let approval = meta_envelope::decode_approval(token?).ok()?;
        let payload: ApprovalPayload = ciborium::from_reader(&approval.payload[..]).ok()?;
        Some(Claim::approval(&approval.approver_key, &payload))
    };
    let claims = verified.verified_approvals.iter().map(|it| claim(it.signed_approval_cbor_b64.as_deref()));
    let claims: Vec<Claim> = claims.collect::<Option<_>>().ok_or(ErrorCode::ApprovalInvalid)?;
    if claims.iter().any(|claim| claim.usable_until() > now + MAX_WARRANT_TTL_SECS.cast_signed()) {
        let detail = "an approval lasts longer than 90 days, which is as long as a spent one is remembered";
        return Err(Denial::new(Reason::InvalidAuthority, ErrorCode::ApprovalInvalid.name(), detail));
    }
    Ok(claims)
}
