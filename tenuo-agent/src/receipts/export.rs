//! An entry as JSON, in tenuo-openshell's schema and with what our label adds.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tenuo::payload::WarrantPayload;

use super::{COUNTS, Entry, Label, Payload, Place};
use crate::{clock, keys};

pub fn export(place: Place<'_>, entry: &Entry) -> Value {
    let digits = |hash: Option<[u8; 32]>| hash.map(const_hex::encode);
    let label = entry.label();
    let (timestamp, mut record) = match &entry.payload {
        Payload::Decision(it) => {
            let chain = chain_summary(&it.warrant_chain);
            let counts: BTreeMap<_, _> = label.counts().collect();
            let record = json!({
                "kind": if it.action == COUNTS { "denial_counts" } else { "authorization" },
                "authorizer_id": it.authorizer_id,
                "request_id": it.request_id,
                "tool": it.action.strip_prefix("tool:"),
                "outcome": it.outcome,
                "decision_code": it.decision_code,
                "warrant_id": chain.as_ref().map(|(_, leaf)| leaf),
                "action": it.action,
                "chain_depth": chain.as_ref().map_or(0, |(depth, _)| *depth),
                "root_principal": it.root_principal,
                "request_hash": digits(it.request_hash),
                "pop_signature_present": it.pop_signature.is_some(),
                "trusted_roots_hash": digits(it.trusted_roots_hash),
                "srl_version": it.srl_version,
                "srl_hash": digits(it.srl_hash),
                "policy_definition_hash": digits(it.policy_definition_hash),
                "sandbox_id": label.get(Label::SANDBOX),
                "openshell_request_id": label.get(Label::REQUEST),
                "destination": label.get(Label::DESTINATION),
                "reason_code": label.get(Label::REASON),
                "counts": (!counts.is_empty()).then_some(counts),
            });
            (it.timestamp, record)
        }
        Payload::Result(it) => {
            let record = json!({
                "kind": "result",
                "authorizer_id": it.authorizer_id,
                "request_id": it.request_id,
                "tool": it.tool,
                "outcome": it.outcome,
                "decision_code": it.decision_code,
                "warrant_id": it.warrant_id,
                "sandbox_id": it.sandbox_id,
                "openshell_request_id": it.openshell_request_id,
                "request_receipt_hash": digits(it.request_receipt_hash),
                "status_code": it.status_code,
                "body_mode": it.body_mode,
                "result_bytes": it.result_bytes,
                "result_sha256": digits(it.result_sha256),
            });
            (it.timestamp, record)
        }
    };
    record["schema"] = "tenuo.openshell.receipt.v1".into();
    record["file"] = place.file.file_name().unwrap_or_default().to_string_lossy().into();
    record["line"] = place.line.into();
    record["sequence"] = entry.sequence().into();
    record["receipt_hash"] = const_hex::encode(entry.hash).into();
    record["prev_receipt_hash"] = digits(entry.previous()).into();
    record["signer_key"] = keys::to_hex(&entry.signer).into();
    record["timestamp"] = timestamp.into();
    record["time"] = clock::rfc3339(timestamp).into();
    record
}

/// A chain's length and its leaf's id. The receipt's signature vouches for them, so the links' own
/// signatures are not checked again.
fn chain_summary(stack: &[u8]) -> Option<(usize, String)> {
    let links: Vec<(u8, serde_bytes::ByteBuf, ciborium::Value)> = ciborium::from_reader(stack).ok()?;
    let leaf: WarrantPayload = ciborium::from_reader(&links.last()?.1[..]).ok()?;
    Some((links.len(), leaf.id.to_string()))
}
