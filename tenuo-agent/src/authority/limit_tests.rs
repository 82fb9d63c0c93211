//! What one sandbox can make the authority compile and write, and how it may spell a host.

use std::time::{Duration, Instant};

use serde_json::json;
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

async fn authority(dir: &tempfile::TempDir, gating: Gating) -> Authority {
    let policy = json!({"max_warrant_lifetime_secs": 600, "sandboxes": {"a": {
        "trusted_roots": [keys::to_hex(&key().public_key())],
        "destinations": [{"host": "mcp", "port": 1, "path": "/", "tools": ["*"]}],
    }}});
    let path = dir.path().join("policy.json");
    std::fs::write(&path, policy.to_string()).unwrap();
    let settings = Settings::new(path, dir.path().join("state"));
    Authority::open(Settings { gating, calls_per_sec: 10.try_into().ok(), ..settings }).await.unwrap()
}

fn request<'a>(host: &'a str, body: &'a [u8]) -> Request<'a> {
    let headers = vec![("content-type", "application/json")];
    Request { sandbox_id: "a", method: "POST", host, port: 1, path: "/", headers, body, ..Request::default() }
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
    let (now, arguments) = (unix_now(), json!({"x": "a"}));
    let meta = meta_envelope::sign_meta(&chain, &key(), "t", &arguments.to_string(), now, &[]).unwrap();
    let params = json!({"name": "t", "arguments": arguments, "_meta": {"tenuo": meta.to_json()}});
    let body = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).to_string();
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
