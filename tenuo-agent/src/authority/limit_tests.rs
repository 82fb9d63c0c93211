//! What one sandbox can make the authority compile and write, and how it may spell a host.

use std::time::{Duration, Instant};

use serde_json::json;
use tenuo::approval::{ApprovalPayload, SignedApproval, compute_request_hash};
use tenuo::constraints::{All, Any, Constraint, ConstraintSet, Exact, Not, RegexConstraint};
use tenuo::{SigningKey, Warrant, meta_envelope};

use super::gate::{Gate, Gating, Passage, Standing};
use super::{Authority, Decision, Evidence, Reason, Request, Settings};
use crate::clock::unix_now;
use crate::keys;

fn key() -> SigningKey {
    SigningKey::from_bytes(&[1; 32])
}

fn on_x(constraint: Constraint) -> ConstraintSet {
    let mut set = ConstraintSet::new();
    set.insert("x", constraint);
    set
}

fn warrant(constraint: Constraint) -> Warrant {
    let builder = Warrant::builder().capability("t", on_x(constraint)).holder(key().public_key());
    builder.ttl(Duration::from_secs(600)).build(&key()).unwrap()
}

fn regex(pattern: &str) -> Constraint {
    RegexConstraint::new(pattern).unwrap().into()
}

fn any(count: usize, part: Constraint) -> Constraint {
    Any::new(vec![part; count]).into()
}

fn settings(dir: &tempfile::TempDir) -> Settings {
    let policy = json!({"max_warrant_lifetime_secs": 600, "sandboxes": {"a": {
        "trusted_roots": [keys::to_hex(&key().public_key())],
        "destinations": [{"host": "mcp", "port": 1, "path": "/", "tools": ["*"]}],
    }}});
    let path = dir.path().join("policy.json");
    std::fs::write(&path, policy.to_string()).unwrap();
    Settings::new(path, dir.path().join("state"))
}

async fn authority(dir: &tempfile::TempDir, gating: Gating) -> Authority {
    Authority::open(Settings { gating, calls_per_sec: 10.try_into().ok(), ..settings(dir) }).await.unwrap()
}

fn request<'a>(host: &'a str, body: &'a [u8]) -> Request<'a> {
    let headers = vec![("content-type", "application/json")];
    Request { sandbox_id: "a", method: "POST", host, port: 1, path: "/", headers, body, ..Request::default() }
}

fn signed(chain: &[Warrant], arguments: &serde_json::Value, approvals: &[SignedApproval]) -> String {
    let meta = meta_envelope::sign_meta(chain, &key(), "t", &arguments.to_string(), unix_now(), approvals);
    let params = json!({"name": "t", "arguments": arguments, "_meta": {"tenuo": meta.unwrap().to_json()}});
    json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).to_string()
}

/// How many requests with this body the rate admits in the instant `at`.
fn admitted(authority: &Authority, body: &[u8], at: Instant) -> usize {
    let (request, policy) = (request("mcp", body), authority.policy.current());
    let sandbox = policy.sandbox(&"a".parse().unwrap());
    let is_admitted = |_: &usize| {
        let mut record = Decision::begin(&request, Passage::Ungated, unix_now());
        let checked = authority.check(&request, &policy, sandbox, at, &mut record, &mut Evidence::default());
        checked.err().is_none_or(|denial| denial.reason != Reason::RateLimited)
    };
    (0..100).take_while(is_admitted).count()
}

#[tokio::test]
async fn large_bodies_use_up_the_rate_limit_sooner_and_a_new_policy_gives_none_of_it_back() {
    let dir = tempfile::tempdir().unwrap();
    let (authority, at) = (authority(&dir, Gating::Off).await, Instant::now() + Duration::from_secs(3600));
    assert_eq!(admitted(&authority, &[b' '; 36 << 10], at), 5);

    let path = dir.path().join("policy.json");
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replacen('{', r#"{"version":2,"#, 1))
        .unwrap();
    authority.policy.reload().unwrap();
    assert_eq!((authority.gauges().policy_version, admitted(&authority, b" ", at)), (2, 0));
    assert_eq!(admitted(&authority, b" ", at + Duration::from_secs(60)), 50);
}

/// How many calls with `x` = "a" are cleared in one instant, and why the next is not.
async fn burst(constraint: Constraint) -> (usize, Reason) {
    let dir = tempfile::tempdir().unwrap();
    let (authority, chain) = (authority(&dir, Gating::Off).await, [warrant(constraint)]);
    let (now, body) = (unix_now(), signed(&chain, &json!({"x": "a"}), &[]));
    let (request, policy) = (request("mcp", body.as_bytes()), authority.policy.current());
    // No time passes since an instant that is yet to come, so a slow machine is charged nothing.
    let at = Instant::now() + Duration::from_secs(3600);
    let sandbox = policy.sandbox(&"a".parse().unwrap());
    let denial = |cleared| {
        let mut record = Decision::begin(&request, Passage::Ungated, now);
        let checked = authority.check(&request, &policy, sandbox, at, &mut record, &mut Evidence::default());
        checked.err().map(|denial| (cleared, denial.reason))
    };
    (0..100).find_map(denial).unwrap()
}

#[tokio::test]
async fn a_padded_chain_uses_up_the_rate_limit_sooner() {
    let padded = |bytes| Any::new([Exact::new("a").into(), Exact::new("b".repeat(bytes)).into()]).into();
    assert_eq!(burst(padded(1)).await, (50, Reason::RateLimited));
    assert_eq!(burst(padded(24 << 10)).await, (2, Reason::RateLimited));
}

#[tokio::test]
async fn nested_regexes_are_matched_unless_they_cost_too_much() {
    let none_of = |count, pattern| All::new([Not::new(any(count, regex(pattern))).into()]).into();
    assert_eq!(burst(none_of(2, "b")).await, (50, Reason::RateLimited));
    assert_eq!(burst(none_of(2, "a")).await, (0, Reason::ConstraintDenied));
    assert_eq!(burst(none_of(1100, "b")).await, (0, Reason::InvalidRequest));
}

#[tokio::test]
async fn a_proof_covers_each_spelling_that_the_destination_matches() {
    let (dir, gate) = (tempfile::tempdir().unwrap(), Gate::new());
    let source = gate.source();
    let audited = Some([("mcp".to_owned(), Some(1))].into());
    source.set([(
        "a".parse().unwrap(),
        Standing { proof: [7; 32], admits: true, audited, is_cited: <_>::default() },
    )]);
    let authority = authority(&dir, Gating::On(gate)).await;
    let proven = Passage::Proven([7; 32]);
    for (host, expected) in [("mcp", proven), ("MCP.", proven), ("mcp.other", Passage::Unproven)] {
        source.renew();
        assert_eq!(authority.passage(&request(host, b"")).await, expected, "{host}");
    }
}

/// How many of ten calls are allowed in 1 MiB, if each has an approval by its own holder for these days.
async fn self_approved(days: u64) -> usize {
    let (dir, mut gates, now) = (tempfile::tempdir().unwrap(), tenuo::ApprovalGateMap::new(), unix_now());
    let limits =
        Settings { calls_per_sec: None, receipt_bytes_per_day: (1 << 20).try_into().ok(), ..settings(&dir) };
    let authority = Authority::open(limits).await.unwrap();
    gates.insert("t".into(), tenuo::ToolApprovalGate::whole_tool());
    let gated = Warrant::builder()
        .capability("t", ConstraintSet::new())
        .required_approvers(vec![key().public_key()])
        .extension(tenuo::APPROVAL_GATE_EXTENSION_KEY, tenuo::encode_approval_gate_map(&gates).unwrap());
    let chain = [gated.holder(key().public_key()).ttl(Duration::from_secs(600)).build(&key()).unwrap()];
    let mut allowed = 0;
    for number in 0..10 {
        let arguments = json!({ "x": number });
        let decoded = meta_envelope::args_from_json(&arguments.to_string()).unwrap();
        let payload = ApprovalPayload {
            version: 1,
            request_hash: compute_request_hash(
                &chain[0].id().to_string(),
                "t",
                &decoded,
                Some(&key().public_key()),
            ),
            nonce: [number; 16],
            external_id: "itself".into(),
            approved_at: now.cast_unsigned(),
            expires_at: now.cast_unsigned() + days * 24 * 3600 - 60,
            extensions: None,
        };
        let body = signed(&chain, &arguments, &[SignedApproval::create(payload, &key())]);
        let decision = authority.decide(&request("mcp", body.as_bytes())).await.decision;
        assert!(decision.denial().is_none_or(|denial| denial.reason == Reason::RateLimited), "{decision:?}");
        allowed += usize::from(decision.denial().is_none());
    }
    allowed
}

#[tokio::test]
async fn approvals_that_must_be_kept_long_use_up_the_allowance_sooner() {
    assert_eq!([self_approved(1).await, self_approved(90).await], [10, 3]);
}
