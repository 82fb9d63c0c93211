//! The cached path against Tenuo's own `Guard`, on generated chains, arguments, clocks and revocations.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::json;
use sha2::{Digest, Sha256};
use tenuo::approval::{ApprovalPayload, SignedApproval, compute_request_hash};
use tenuo::constraints::{ConstraintSet, Pattern, Range, RegexConstraint};
use tenuo::meta_envelope::{self, TenuoMeta};
use tenuo::sdk::{Call, DenialReporting, Guard, ReceivedAuthorization, RevocationMode};
use tenuo::{
    ApprovalGateMap, Authorizer, FixedClock, RevocationTracker, RevocationUpdate, SignedRevocationList,
    SigningKey, ToolApprovalGate, Warrant, WarrantId,
};

use super::chain::{ChainCache, Trust};
use super::decision::Evidence;
use super::policy::Policy;
use super::warrant::Verifier;
use crate::keys;
use crate::mcp::Envelope;

const START: i64 = 1_800_000_000;
const TOOLS: [&str; 3] = ["read", "restart", "drop"];

/// Key 0 issues, key n holds link n - 1, and these two approve.
const APPROVERS: [u8; 2] = [20, 21];
const STRANGER: u8 = 30;

fn key(n: u8) -> SigningKey {
    SigningKey::from_bytes(&[n; 32])
}

/// A link as a change to its parent. Some changes widen it, which no builder would allow.
#[derive(Clone, Debug)]
struct Link {
    issued_later: i64,
    expires_sooner: i64,
    replicas_fewer: i8,
    forged: bool,
}

#[derive(Clone, Debug)]
struct Attempt {
    at: i64,
    proof_skew: i64,
    wrong_key: bool,
    tool: &'static str,
    service: &'static str,
    replicas: i64,
    /// Who approves, and for how many replicas more than are asked.
    approvals: Vec<(u8, i64)>,
    revoked: Option<u8>,
    trusted: bool,
    max_lifetime: u64,
}

fn link() -> impl Strategy<Value = Link> {
    (-2..20i64, -2..60i64, prop_oneof![12 => 0..2i8, 1 => Just(-1)], prop::bool::weighted(0.04)).prop_map(
        |(issued_later, expires_sooner, replicas_fewer, forged)| Link {
            issued_later,
            expires_sooner,
            replicas_fewer,
            forged,
        },
    )
}

fn attempt() -> impl Strategy<Value = Attempt> {
    let rarely = || prop::bool::weighted(0.06);
    let clock =
        prop_oneof![6 => 30..400i64, 2 => -60..700i64, 1 => prop::sample::select(vec![-31, -30, 599, 600])];
    let call = (
        prop::sample::select(vec![TOOLS[0], TOOLS[0], TOOLS[1], TOOLS[1], TOOLS[1], TOOLS[2]]),
        prop::sample::select(vec!["payments", "payments", "payments", "payroll", "identity"]),
        0..7i64,
        prop::collection::vec(
            (prop::sample::select(vec![APPROVERS[0], APPROVERS[1], STRANGER]), 0..5i64),
            0..4,
        ),
    );
    let world =
        (prop::option::weighted(0.15, 0..5u8), rarely(), prop_oneof![12 => Just(600u64), 1 => Just(599)]);
    (clock, prop_oneof![3 => Just(0), 1 => -130..130i64], rarely(), call, world).prop_map(
        |(
            at,
            proof_skew,
            wrong_key,
            (tool, service, replicas, approvals),
            (revoked, untrusted, max_lifetime),
        )| Attempt {
            at: START + at,
            proof_skew,
            wrong_key,
            tool,
            service,
            replicas,
            approvals: approvals.into_iter().map(|(who, more)| (who, more / 4)).collect(),
            revoked,
            trusted: !untrusted,
            max_lifetime,
        },
    )
}

fn constraints(tool: &str, replicas: i8) -> ConstraintSet {
    let mut set = ConstraintSet::new();
    match tool {
        "read" => set.insert("service", RegexConstraint::new("^pay(ments|roll)$").unwrap()),
        _ => set.insert("service", Pattern::new("paym*").unwrap()),
    }
    set.insert("replicas", Range::max(replicas.into()).unwrap());
    set
}

fn chain(links: &[Link], approvals_needed: u32) -> Vec<Warrant> {
    let mut gates = ApprovalGateMap::new();
    gates.insert(TOOLS[1].into(), ToolApprovalGate::whole_tool());
    let template = Warrant::builder()
        .capability(TOOLS[0], ConstraintSet::new())
        .capability(TOOLS[1], ConstraintSet::new())
        .required_approvers(APPROVERS.map(|n| key(n).public_key()).into())
        .min_approvals(approvals_needed)
        .extension(tenuo::APPROVAL_GATE_EXTENSION_KEY, tenuo::encode_approval_gate_map(&gates).unwrap())
        .holder(key(1).public_key())
        .ttl(Duration::from_secs(600));
    let mut warrant = template.build(&key(0)).unwrap();
    (warrant.payload.issued_at, warrant.payload.expires_at) = (START as u64, START as u64 + 600);
    let root = Link { issued_later: 0, expires_sooner: 0, replicas_fewer: 0, forged: false };
    let (mut chain, mut replicas) = (Vec::<Warrant>::new(), 5);
    for (depth, link) in (0..).zip([&root].into_iter().chain(links)) {
        let signer = key(if link.forged { STRANGER } else { depth });
        replicas -= link.replicas_fewer;
        let payload = &mut warrant.payload;
        (payload.id, payload.depth) = (WarrantId::from_bytes([depth; 16]), depth.into());
        (payload.issuer, payload.holder) = (signer.public_key(), key(depth + 1).public_key());
        payload.issued_at = payload.issued_at.strict_add_signed(link.issued_later);
        payload.expires_at = payload.expires_at.strict_sub_signed(link.expires_sooner);
        payload.parent_hash = chain.last().map(|parent| Sha256::digest(&parent.payload_bytes).into());
        payload.tools.iter_mut().for_each(|(tool, set)| *set = constraints(tool, replicas));
        warrant.payload_bytes.clear();
        ciborium::into_writer(&warrant.payload, &mut warrant.payload_bytes).unwrap();
        warrant.signature = signer.sign_raw(&warrant.signed_message());
        chain.push(warrant.clone());
    }
    chain
}

impl Attempt {
    fn good() -> Self {
        Self {
            at: START + 200,
            proof_skew: 0,
            wrong_key: false,
            tool: TOOLS[0],
            service: "payments",
            replicas: 1,
            approvals: Vec::new(),
            revoked: None,
            trusted: true,
            max_lifetime: 600,
        }
    }

    fn arguments(&self, more: i64) -> String {
        json!({"service": self.service, "replicas": self.replicas + more}).to_string()
    }

    fn sign(&self, chain: &[Warrant]) -> TenuoMeta {
        let leaf = chain.last().unwrap();
        let approve = |&(who, more): &(u8, i64)| {
            let arguments = meta_envelope::args_from_json(&self.arguments(more)).unwrap();
            let payload = ApprovalPayload {
                version: 1,
                request_hash: compute_request_hash(
                    &leaf.id().to_string(),
                    self.tool,
                    &arguments,
                    Some(leaf.authorized_holder()),
                ),
                nonce: [who; 16],
                external_id: "operator".into(),
                approved_at: START as u64,
                expires_at: START as u64 + 350,
                extensions: None,
            };
            SignedApproval::create(payload, &key(who))
        };
        let approvals: Vec<_> = self.approvals.iter().map(approve).collect();
        let holder = key(if self.wrong_key { STRANGER } else { chain.len() as u8 });
        meta_envelope::sign_meta(
            chain,
            &holder,
            self.tool,
            &self.arguments(0),
            self.at + self.proof_skew,
            &approvals,
        )
        .unwrap()
    }

    fn root(&self) -> SigningKey {
        key(if self.trusted { 0 } else { STRANGER })
    }

    fn list(&self) -> SignedRevocationList {
        let ids = self.revoked.map(|link| WarrantId::from_bytes([link; 16]).to_string());
        SignedRevocationList::builder().revoke_all(ids).build(&self.root()).unwrap()
    }

    fn ours(&self, verifier: &Verifier, meta: &TenuoMeta) -> &'static str {
        let document = json!({"max_warrant_lifetime_secs": self.max_lifetime, "sandboxes": {"a": {
            "trusted_roots": [keys::to_hex(&self.root().public_key())],
            "destinations": [{"host": "mcp", "port": 1, "path": "/", "tools": ["*"]}],
            "revocation": {"signed_list_base64": self.list().to_base64().unwrap()},
        }}});
        let policy =
            Policy::new(serde_json::from_value(document).unwrap(), [0; 32], crate::clock::unix_now())
                .unwrap();
        let sandbox = policy.sandbox(&"a".parse().unwrap()).unwrap();
        let trust = Trust { sandbox, max_lifetime_secs: policy.max_warrant_lifetime_secs, now: self.at };
        let (warrant, signature) = (meta.warrant.as_str().into(), meta.signature.as_str().into());
        let envelope = Envelope { warrant, signature, approvals: Some(meta.approvals.clone()) };
        let arguments = meta_envelope::args_from_json(&self.arguments(0)).unwrap();
        let verdict = verifier.authorize(&envelope, self.tool, &arguments, trust, &mut Evidence::default());
        verdict.map_or_else(|denial| denial.code, |_| "allow")
    }

    /// A `Guard` has either a lifetime ceiling or a revocation list, so one of each is asked.
    fn guards(&self, meta: &TenuoMeta) -> String {
        let Ok(decoded) = meta_envelope::decode_meta(&meta.to_json()) else {
            return "invalid-request".into();
        };
        let received =
            ReceivedAuthorization::new(&decoded.warrants, &decoded.signature, &decoded.approvals).unwrap();
        let arguments = meta_envelope::args_from_json(&self.arguments(0)).unwrap();
        let (now, root, hour) = (
            chrono::DateTime::from_timestamp(self.at, 0).unwrap(),
            self.root().public_key(),
            Duration::from_secs(3600),
        );
        let ask = |guard: tenuo::sdk::GuardBuilder| {
            let guard = guard
                .authorizer(Authorizer::new().with_trusted_root(root.clone()))
                .denial_reporting(DenialReporting::Debug)
                .clock(Arc::new(FixedClock::new(now)));
            let verdict =
                guard.build().unwrap().check_received(&received, &Call::borrowed(self.tool, &arguments));
            verdict.map_or_else(|denial| denial.code().to_owned(), |_| "allow".into())
        };
        let ceiling = RevocationMode::TtlOnly { max_lifetime: Duration::from_secs(self.max_lifetime) };
        let under_ceiling = ask(Guard::builder().revocation(ceiling));
        if under_ceiling == "ttl-exceeded" {
            return under_ceiling;
        }
        let tracker = RevocationTracker::with_in_memory_floors(vec![root.clone()], hour, hour).unwrap();
        tracker.accept(RevocationUpdate { srl: self.list(), fetched_at: now }, now).unwrap();
        ask(Guard::builder().revocation(RevocationMode::SignedSrl).revocation_tracker(Arc::new(tracker)))
    }
}

#[test]
fn the_cached_path_agrees_with_tenuos_guard() {
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(64)
    };
    let cases = (prop::collection::vec(link(), 0..4), 1..3u32, prop::collection::vec(attempt(), 12));
    let met_when_cached = RefCell::new(BTreeSet::new());
    let outcome = TestRunner::new(config).run(&cases, |(links, approvals_needed, attempts)| {
        let (verifier, chain) = (Verifier::new(ChainCache::new()), chain(&links, approvals_needed));
        for attempt in attempts {
            let (meta, cached) = (attempt.sign(&chain), verifier.chains.bytes() > 0);
            let ours = attempt.ours(&verifier, &meta);
            prop_assert_eq!(ours, attempt.guards(&meta), "{:?}", attempt);
            met_when_cached.borrow_mut().extend(cached.then_some(ours));
        }
        Ok(())
    });
    outcome.unwrap();
    let expected = "allow approval-invalid approval-required constraint-violation insufficient-approvals issued-in-future \
                    signature-invalid tool-not-authorized ttl-exceeded untrusted-root warrant-expired warrant-revoked";
    assert_eq!(met_when_cached.into_inner(), expected.split_whitespace().collect());
}

#[test]
fn fresh_chains_cannot_grow_the_cache_past_its_bound() {
    let bound = 256 << 10;
    let verifier = Verifier::new(ChainCache::with_bound(bound));
    let attempt = Attempt::good();
    for issued_later in 0..60 {
        let chain = chain(&[Link { issued_later, expires_sooner: 0, replicas_fewer: 0, forged: false }], 1);
        assert_eq!(attempt.ours(&verifier, &attempt.sign(&chain)), "allow");
        assert!((1..=bound).contains(&verifier.chains.bytes()));
    }
}

#[test]
fn a_proof_that_only_a_lax_verifier_takes_is_refused() {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use curve25519_dalek::{EdwardsPoint, Scalar, traits::Identity};
    use ed25519_dalek::Verifier as _;

    let (attempt, chain, verifier) = (Attempt::good(), chain(&[], 1), Verifier::new(ChainCache::new()));
    let mut meta = attempt.sign(&chain);
    assert_eq!(attempt.ours(&verifier, &meta), "allow");

    // The holder signs with a nonce of zero, whose point has small order.
    let arguments = meta_envelope::args_from_json(&attempt.arguments(0)).unwrap();
    let preimage = chain[0].pop_preimage(attempt.tool, &arguments, attempt.at, 30).unwrap();
    let message = [tenuo::SIGNATURE_CONTEXT, &preimage].concat();
    let holder = ed25519_dalek::SigningKey::from_bytes(&key(1).secret_key_bytes());
    let (point, public) = (EdwardsPoint::identity().compress().0, holder.verifying_key());
    let challenge = sha2::Sha512::digest([&point[..], public.as_bytes(), &message].concat());
    let scalar = Scalar::from_bytes_mod_order_wide(&challenge.into()) * holder.to_scalar();
    let lax = ed25519_dalek::Signature::from_components(point, scalar.to_bytes());
    public.verify(&message, &lax).unwrap();

    meta.signature = BASE64_STANDARD.encode(lax.to_bytes());
    assert_eq!(attempt.ours(&verifier, &meta), "signature-invalid");
    assert_eq!(attempt.guards(&meta), "signature-invalid");
}
