use std::assert_matches;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tenuo::SigningKey;

use super::*;

fn key(n: u8) -> SigningKey {
    SigningKey::from_bytes(&[n; 32])
}

fn root(capabilities: Value) -> Chain {
    let capabilities = capabilities.to_string().parse().unwrap();
    let grant = Grant { capabilities, gate: None, ttl: Duration::from_secs(600), terminal: false };
    grant.mint(&key(1), &key(2).public_key()).unwrap()
}

fn tighten(capabilities: Value) -> Narrowing {
    let tightened = capabilities.to_string().parse().unwrap();
    Narrowing { tools: vec![], tightened, ttl: Duration::from_secs(9000), terminal: false }
}

fn allows(chain: &Chain, tool: &str, arguments: Value) -> bool {
    let arguments = tenuo::meta_envelope::args_from_json(&arguments.to_string()).unwrap();
    chain.leaf().check_constraints(tool, &arguments).is_ok()
}

#[test]
fn each_kind_of_constraint_is_enforced_and_shown_as_written() {
    for (constraint, good, bad) in [
        (json!("a"), json!("a"), json!("A")),
        (json!(3), json!(3.0), json!("3")),
        (json!(null), json!(null), json!(0)),
        (json!({"exact": [1, 2]}), json!([1, 2]), json!([2, 1])),
        (json!({"one_of": ["a", 1]}), json!(1), json!("b")),
        (json!({"not_one_of": ["a"]}), json!("b"), json!("a")),
        (json!({"pattern": "pay-*"}), json!("pay-eu"), json!("id-eu")),
        (json!({"regex": "^a+$"}), json!("aa"), json!("ab")),
        (json!({"range": {"min": 0.5, "max": 5}}), json!(5), json!(6)),
        (json!({"subpath": "/srv"}), json!("/srv/a"), json!("/srv/../etc")),
        (json!({"cidr": "10.0.0.0/8"}), json!("10.1.1.1"), json!("11.1.1.1")),
        (json!({"url_pattern": "https://a.test/*"}), json!("https://a.test/x"), json!("https://b.test/x")),
    ] {
        let chain = Chain::decode(root(json!({"t": {"x": constraint}})).encoded().as_bytes()).unwrap();
        assert!(
            allows(&chain, "t", json!({"x": good})) && !allows(&chain, "t", json!({"x": bad})),
            "{constraint}"
        );
        assert_eq!(allowed_arguments(chain.leaf(), "t"), Some(json!({"x": constraint})));
    }
}

#[test]
fn a_slip_in_the_capabilities_never_widens_them() {
    for (text, cause) in [
        (r#"{"t": {"x": {"range": {"maximum": 5}}}}"#, "maximum"),
        (r#"{"t": {"x": {"range": {}}}}"#, "needs `min`"),
        (r#"{"t": {"x": {"oneof": ["a"]}}}"#, "one_of"),
        (r#"{"t": {"x": {"wildcard": false}}}"#, "only be true"),
        (r#"{"t": {"x": ["a", "b"]}}"#, "for a choice"),
        (r#"{"t": {"x": "a"}, "t": {}}"#, "uplicate"),
        (r#"{"t ": {}}"#, "spaces"),
        (r#"{"t": null}"#, "object of tools"),
    ] {
        let error = text.parse::<Capabilities>().unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn a_gate_that_could_hold_no_call_is_refused() {
    let mint = |granted: &str, gated: &str| {
        let gate = Gate { tools: [gated.into()].into(), approvers: vec![key(9).public_key()], threshold: 1 };
        let capabilities = json!({granted: {}}).to_string().parse().unwrap();
        let grant = Grant { capabilities, gate: Some(gate), ttl: Duration::from_secs(600), terminal: false };
        grant.mint(&key(1), &key(2).public_key())
    };
    for gated in ["*", "drop_*", "drop "] {
        assert_matches!(mint("*", gated), Err(MintError::GateNotExact(_)), "{gated}");
    }
    assert_matches!(mint("read", "drop"), Err(MintError::GateWithoutTool(_)));

    let root = mint("*", "drop").unwrap();
    let child = tighten(json!({"*": {}})).mint(&root, &key(2), &key(3).public_key()).unwrap();
    for chain in [root, child] {
        let gates = chain.leaf().approval_gate_map().unwrap();
        let is_held =
            |tool| tenuo::evaluate_approval_gates(gates.as_ref(), tool, &Default::default()).unwrap();
        assert!(is_held("drop") && !is_held("read"));
    }
}

#[test]
fn a_regex_that_the_middleware_would_refuse_is_not_minted() {
    let parent = root(json!({"t": {}}));
    let mint =
        |regex| tighten(json!({"t": {"x": {"regex": regex}}})).mint(&parent, &key(2), &key(3).public_key());
    assert!(mint(r"\w{1,64}").is_ok());
    assert_matches!(mint(&"a".repeat(5000)), Err(MintError::Cost(_)));
}

#[test]
fn a_chain_is_read_in_each_form_that_it_is_saved_in() {
    let chain = root(json!({"t": {}}));
    let raw = BASE64_STANDARD.decode(chain.encoded()).unwrap();
    let pem = tenuo::wire::encode_pem(chain.leaf()).unwrap();
    let text = [
        format!("\u{feff} {} \r\n", chain.encoded()),
        BASE64_URL_SAFE_NO_PAD.encode(&raw),
        pem.replace('\n', " \r\n  "),
        pem,
    ];
    for form in text.map(String::into_bytes).into_iter().chain([raw]) {
        assert_eq!(Chain::decode(&form).unwrap().encoded(), chain.encoded());
    }
    assert_matches!(Chain::decode(&chain.encoded().as_bytes()[..100]), Err(ChainError::Malformed));
}

#[test]
fn a_delegation_drops_tools_tightens_arguments_shortens_life_and_ends_the_chain() {
    let parent = root(json!({"read": {"service": "pay", "env": {"one_of": ["a", "b"]}}, "write": {}}));
    let narrowing = Narrowing { terminal: true, ..tighten(json!({"read": {"env": "a"}})) };
    let child = narrowing.mint(&parent, &key(2), &key(3).public_key()).unwrap();
    assert!(allows(&child, "read", json!({"service": "pay", "env": "a"})));
    assert!(!allows(&child, "read", json!({"service": "pay", "env": "b"})));
    assert!(!allows(&child, "read", json!({"service": "other", "env": "a"})));
    assert!(!allows(&child, "write", json!({})));
    assert_eq!(child.leaf().expires_at(), parent.leaf().expires_at());
    assert_matches!(narrowing.mint(&child, &key(3), &key(4).public_key()), Err(MintError::Terminal));
    assert_matches!(narrowing.mint(&parent, &key(3), &key(4).public_key()), Err(MintError::NotHolder(_)));
}

#[test]
fn a_link_other_than_the_one_asked_for_is_noticed() {
    let (parent, child) = (root(json!({"t": {"n": {"range": {"max": 5}}}, "u": {}})), key(3).public_key());
    let asked = Narrowing { ttl: Duration::from_secs(60), terminal: true, ..tighten(json!({"t": {"n": 1}})) };
    let minted = |narrowing: &Narrowing| narrowing.mint(&parent, &key(2), &child).unwrap();
    assert!(asked.describes(&minted(&asked), &child));
    assert!(!asked.describes(&minted(&asked), &key(4).public_key()));
    for other in [
        Narrowing { terminal: false, ..asked.clone() },
        Narrowing { ttl: Duration::from_secs(300), ..asked.clone() },
        Narrowing { tools: vec!["u".into()], ..asked.clone() },
        Narrowing { tools: vec!["t".into()], tightened: Capabilities::default(), ..asked.clone() },
    ] {
        assert!(!asked.describes(&minted(&other), &child), "{other:?}");
    }
}

fn constraint() -> impl Strategy<Value = Value> {
    prop_oneof![
        (0..8).prop_map(|n| json!(n)),
        prop::collection::vec(0..8, 1..5).prop_map(|list| json!({"one_of": list})),
        prop::collection::vec(0..8, 1..5).prop_map(|list| json!({"not_one_of": list})),
        (0..8, 0..8).prop_map(|(min, more)| json!({"range": {"min": min, "max": min + more}})),
        Just(json!({"wildcard": true})),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

    #[test]
    fn a_child_never_allows_what_its_parent_does_not(held in constraint(), asked in constraint()) {
        let parent = root(json!({"t": {"n": held}}));
        if let Ok(child) = tighten(json!({"t": {"n": asked}})).mint(&parent, &key(2), &key(3).public_key()) {
            for n in -1..17 {
let call = json!({"n": n}); prop_assert!(!allows(&child, "t", call.clone()) || allows(&parent, "t", call));
            }
        }
    }
}
