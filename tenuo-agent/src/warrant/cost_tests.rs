//! Ordinary constraints are within the limits, and costly ones are refused before they run.

use std::assert_matches;
use std::time::Duration;

use tenuo::approval_gate::ArgApprovalGate;
use tenuo::constraints::{
    Any, CelConstraint, Constraint, ConstraintSet, Exact, Not, OneOf, Pattern, Shlex, UrlPattern,
};
use tenuo::{ApprovalGateMap, ConstraintValue, SigningKey, ToolApprovalGate, Warrant, meta_envelope, wire};

use super::TooCostly::{self, Call, Chain};
use super::{ChainError, check_call, check_chain, decode_links};

const LONG: usize = 64 << 10;

fn warrant(constraint: impl Into<Constraint>) -> Warrant {
    let (key, mut set) = (SigningKey::from_bytes(&[1; 32]), ConstraintSet::new());
    set.insert("x", constraint);
    let builder = Warrant::builder().capability("t", set).holder(key.public_key());
    builder.ttl(Duration::from_secs(600)).build(&key).unwrap()
}

fn gated(constraint: Constraint) -> Warrant {
    let (mut gates, mut warrant) = (ApprovalGateMap::new(), warrant(Exact::new("a")));
    let arguments = [("x".into(), ArgApprovalGate::Constraint(constraint))];
    gates.insert("t".into(), ToolApprovalGate::with_args(arguments.into()));
    let encoded = tenuo::encode_approval_gate_map(&gates).unwrap();
    warrant.payload.extensions.insert(tenuo::APPROVAL_GATE_EXTENSION_KEY.into(), encoded);
    warrant
}

/// As it is decoded: not yet compiled.
fn regex(pattern: &str) -> Constraint {
    Constraint::Regex(serde_json::from_value(serde_json::json!({ "pattern": pattern })).unwrap())
}

fn glob(pattern: &str) -> Constraint {
    Pattern::new(pattern).unwrap().into()
}

fn any(count: usize, part: impl Into<Constraint>) -> Constraint {
    Any::new(vec![part.into(); count]).into()
}

fn call(leaf: Warrant, bytes: usize) -> Result<(), TooCostly> {
    check_chain(std::slice::from_ref(&leaf))?;
    let arguments = [("x".into(), ConstraintValue::String("a".repeat(bytes)))].into();
    check_call(&leaf, leaf.approval_gate_map().unwrap().as_ref(), "t", &arguments)
}

#[test]
fn a_costly_chain_is_refused_before_its_links_are_verified() {
    let verified = |pattern: &str| super::Chain::new(vec![warrant(regex(pattern))]).unwrap().verify_links();
    assert!(verified("a").is_ok());
    assert_matches!(verified(&"a".repeat(5000)), Err(super::InvalidChain::Cost(_)));
}

#[test]
fn ordinary_patterns_pass_with_the_longest_argument_and_down_a_chain() {
    let regexes = [
        r"\w{1,64}",
        r"^\w{1,128}$",
        r"^[\w.+-]{1,64}@[\w-]{1,63}\.\w{2,10}$",
        r"(?s)^.{0,4096}$",
        r"^[a-zA-Z0-9_]{1,255}$",
        r"(?i)^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
        r"(?i)\b(password|secret|api[_-]?key|token|private key|пароль)\b",
        r"^\p{L}[\p{L}\p{N} ]{0,99}$",
    ];
    let others = [glob("/data/**/*.csv"), UrlPattern::new("https://*.example.com/api/*").unwrap().into()];
    for constraint in regexes.map(regex).into_iter().chain(others) {
        let parent = warrant(constraint.clone());
        assert_eq!(call(parent.clone(), LONG), Ok(()), "{constraint:?}");
        let chain = [vec![parent; 63], vec![warrant(Exact::new("value"))]].concat();
        assert_eq!(check_chain(&chain), Ok(()), "{constraint:?}");
    }
    let hosts = OneOf::new((0..1000).map(|number| format!("host-{number}.example")));
    assert_eq!(check_chain(&vec![warrant(hosts); 2]), Ok(()));
    let domains = (0..500).map(|number| format!("host-{number}.example")).collect();
    let urls = tenuo::constraints::UrlSafe { allow_domains: Some(domains), ..Default::default() };
    assert_eq!(check_chain(&vec![warrant(urls); 4]), Ok(()));
}

#[test]
fn what_is_slow_on_a_long_argument_is_refused_only_with_one() {
    let tail = "a".repeat(2000);
    for constraint in [
        regex("[ab]*a[ab]{2000}c"),
        regex("^(a|aa){1,400}$"),
        regex("^a?[ab]*a[ab]{2000}c"),
        glob(&format!("*{tail}b")),
        UrlPattern::new(&format!("https://a.example/*{tail}b")).unwrap().into(),
        any(100, Shlex::new(vec!["ls"])),
    ] {
        for leaf in [warrant(constraint.clone()), gated(Not::new(constraint.clone()).into())] {
            assert_eq!([call(leaf.clone(), 100), call(leaf, LONG)], [Ok(()), Err(Call)], "{constraint:?}");
        }
    }
}

#[test]
fn what_is_slow_to_compile_or_to_compare_is_refused_with_its_chain() {
    let (wide, values) = (|| regex(r"\w{64}"), |count| any(count, Exact::new("a")));
    let not = |constraint| Constraint::from(Not::new(constraint));
    let numbers = |count| OneOf::from_values((0..count).map(|number| number as i64 % 24));
    for (n, expected) in [(2, Ok(())), (20, Err(Chain))] {
        for (index, chain) in [
            vec![warrant(any(n, wide()))],
            vec![gated(any(n, wide()))],
            vec![warrant(any(1, wide())), warrant(values(n))],
            vec![gated(any(1, wide())), gated(values(n))],
            vec![warrant(not(values(n))), warrant(not(any(1, wide())))],
            vec![warrant(regex(&format!("(?i){}", r"[\s\S]".repeat(4 * n))))],
            vec![warrant(regex(&format!("((a{{100}}){{100}}){{{}}}", n * n)))],
            vec![warrant(values(100 * n)); 2],
            vec![warrant(numbers(2000 * n)); 2],
            vec![warrant(glob(&format!("*{}b", "a".repeat(500 * n)))), warrant(Exact::new("a".repeat(9000)))],
        ]
        .iter()
        .enumerate()
        {
            assert_eq!(check_chain(chain), expected, "chain {index}, n = {n}");
        }
    }
    let endless = regex("(((a{4294967295}){4294967295}){4294967295})*");
    assert_eq!(call(warrant(endless), 1), Err(Chain));
    assert_eq!(call(warrant(glob(&"*a".repeat(64))), 100), Ok(()));
    assert_eq!(call(warrant(glob(&"*a".repeat(65))), 100), Err(TooCostly::Pattern));
    assert_eq!(call(warrant(regex(&"a".repeat(4097))), 100), Err(TooCostly::Pattern));
}

/// Nothing here bounds it, so it must stay out of the build.
#[test]
fn cel_is_never_evaluated() {
    assert!(CelConstraint::new("true").matches(&ConstraintValue::Null).is_err());
}

#[test]
fn a_large_warrant_may_not_be_deep_in_any_encoding() {
    let nested = |levels, items| {
        let list = ConstraintValue::List(vec![ConstraintValue::Integer(1); items]);
        warrant(Exact::new((0..levels).fold(list, |inner, _| ConstraintValue::List(vec![inner]))))
    };
    let forms = |link: Warrant| {
        let stack = wire::WarrantStack(vec![link.clone()]);
        [
            meta_envelope::encode_warrant_chain(&stack.0).unwrap(),
            wire::encode_base64(&link).unwrap(),
            format!("a comment\n{}", wire::encode_pem(&link).unwrap()),
            wire::encode_pem_stack(&stack).unwrap(),
        ]
    };
    for text in [nested(100, 10), nested(8, 20_000)].into_iter().flat_map(forms) {
        assert_eq!(decode_links(&text).unwrap().len(), 1);
    }
    for text in forms(nested(100, 20_000)) {
        assert_matches!(decode_links(&text), Err(ChainError::TooDeep));
    }
}
