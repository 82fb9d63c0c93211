use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tenuo::meta_envelope::TenuoMeta;

use super::*;

fn body(params: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#)
}

fn call(body: &[u8]) -> ToolCall<'_> {
    match Message::parse(body).unwrap() {
        Message::ToolCall(call) => call,
        other => panic!("{other:?}"),
    }
}

fn envelope() -> TenuoMeta {
    TenuoMeta { warrant: "w".into(), signature: "s".into(), approvals: vec![] }
}

#[test]
fn refuses_what_parsers_disagree_on() {
    let cases = [
        (format!("[{}]", body(r#"{"name":"a"}"#)), Malformed::Batch),
        (body(r#"{"name":"a"}"#) + "{}", Malformed::NotJson),
        (format!("\u{feff}{}", body(r#"{"name":"a"}"#)), Malformed::NotJson),
        (body(r#"{"name":"a","x":"\ud800"}"#), Malformed::NotJson),
        (body(&format!(r#"{{"name":"a","x":{}{}}}"#, "[".repeat(200), "]".repeat(200))), Malformed::NotJson),
        (body(r#"{"name":"a","n\u0061me":"b"}"#), Malformed::DuplicateKey),
        (body(r#"{"name":"a","arguments":{"x":[{"k":1,"k":2}]}}"#), Malformed::DuplicateKey),
        (body(r#"{"name":"a","Name":"b"}"#), Malformed::Lookalike("name")),
        (body(r#"{"name":"a","name\u0000":"b"}"#), Malformed::Lookalike("name")),
        (body(r#"{"name":"a","argumentſ":{}}"#), Malformed::Lookalike("arguments")),
        (r#"{"jsonrpc":"2.0","method":"ping","METHOD":"tools/call"}"#.into(), Malformed::Lookalike("method")),
        (r#"{"jsonrpc":"2.0","result":{},"Params":{}}"#.into(), Malformed::Lookalike("params")),
        (body(r#"{"name":"a","arguments":[1]}"#), Malformed::Member("params.arguments", "an object")),
    ];
    for (text, expected) in cases {
        assert_eq!(Message::parse(text.as_bytes()).unwrap_err(), expected, "{text}");
    }
}

#[test]
fn accepts_only_numbers_that_the_proof_pins_down() {
    let check = |number: &str| {
        let text = body(&format!(r#"{{"name":"a","arguments":{{"s":"\"1e999","n":[true,{number}]}}}}"#));
        call(text.as_bytes()).arguments().map(drop)
    };
    for exact in "9223372036854775807 -9223372036854775808 -0.0 3.0 0.1 0.10 1E-7 2.5e+300 120e-1".split(' ')
    {
        assert_eq!(check(exact), Ok(()), "{exact}");
    }
    let rounded = "9223372036854775808 18446744073709551617 9007199254740993.0 5.0000000000000001 1e-999";
    for rounded in rounded.split(' ') {
        assert_eq!(check(rounded), Err(Malformed::ImpreciseNumber), "{rounded}");
    }
}

#[test]
fn stripping_changes_no_other_byte() {
    let cases = [
        (r#"{ "_meta" : {"tenuo":1} , "name":"a" }"#, r#"{ "name":"a" }"#),
        (r#"{"name":"\u0061", "_meta":{"tenuo":1} }"#, r#"{"name":"\u0061" }"#),
        (r#"{"name":"a","_meta":{"t\u0065nuo":1, "x":1.50}}"#, r#"{"name":"a","_meta":{"x":1.50}}"#),
        (r#"{"name":"a","_meta":{"x":1, "tenuo":1, "y":2}}"#, r#"{"name":"a","_meta":{"x":1, "y":2}}"#),
        (r#"{"name":"a","_meta":{"x":1}}"#, r#"{"name":"a","_meta":{"x":1}}"#),
    ];
    for (before, after) in cases {
        assert_eq!(call(body(before).as_bytes()).without_envelope(), body(after).as_bytes());
    }
}

#[test]
fn signing_fills_any_form_of_meta() {
    for meta in ["", r#","_meta":null"#, r#","_meta":{ }"#, r#","_meta":{"tenuo":"old"}"#] {
        let signed = call(body(&format!(r#"{{"name":"a"{meta}}}"#)).as_bytes()).with_envelope(&envelope());
        assert_eq!(call(&signed).envelope().unwrap().unwrap().warrant, "w");
    }
}

#[test]
fn mirrored_headers_must_agree() {
    let text = body(r#"{"name":"é"}"#);
    let message = Message::parse(text.as_bytes()).unwrap();
    assert_eq!(message.check_header("mcp-method", "tools/call"), Ok(()));
    assert_eq!(message.check_header("Mcp-Name", "=?base64?w6k=?="), Ok(()));
    assert_eq!(message.check_header("mcp-method", "ping"), Err(Malformed::Header("Mcp-Method")));
    assert_eq!(message.check_header("mcp-name", "e"), Err(Malformed::Header("Mcp-Name")));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..<_>::default() })]

    #[test]
    fn stripping_undoes_signing(text: String, integer: i64, pretty: bool, meta in proptest::option::of(".*")) {
        let mut params = json!({"name": "a", "arguments": {&text: [&text, integer, null]}});
        if let Some(meta) = meta {
            params["_meta"] = json!({"other": meta});
        }
        let body = body(&if pretty { format!("{params:#}") } else { params.to_string() });
        let signed = call(body.as_bytes()).with_envelope(&envelope());
        prop_assert!(call(&signed).arguments().is_ok());
        prop_assert_eq!(call(&signed).without_envelope(), body.as_bytes());
    }

    #[test]
    fn a_float_in_its_shortest_form_is_pinned(value: f64) {
        prop_assume!(!(9e15..1e19).contains(&value.abs()));
        prop_assert!(number::is_pinned(&Value::from(value).to_string()));
    }
}
