//! An MCP message, then perhaps a NUL and header lines. The oracle is Tenuo's own JSON reader.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Value, json};
use tenuo::meta_envelope::{TenuoMeta, args_from_json};
use tenuo_agent::authority::{Outcome, Verdict};
use tenuo_agent::holder::Refusal;
use tenuo_agent::mcp::{Malformed, Message, ToolCall};

use super::bench::{ARGUMENTS, Bench};
use super::{Check, Target};

pub const TARGET: Target = Target {
    name: "mcp",
    words: r#""id": "method": "params": "name": "arguments": "_meta": "tenuo": "approvals":[], "result": "error":
        "uri": "tools/call" "ping" "write" null {} \u0065 \u0000 \ud800 e-400 e18 .0 ſ 9223372036854775808
        $serde_json::private::RawValue mcp-name: mcp-method: content-type: content-encoding: =?base64?"#,
    seeds,
    start,
};

fn seeds() -> Vec<Vec<u8>> {
    let call = Bench::call();
    let seeds = [
        format!("{call}\0mcp-name:=?base64?cmVhZA==?=\ncontent-type:application/json; charset=\"utf-8\""),
        format!("{:#}", serde_json::from_str::<Value>(&call).unwrap()),
        call.replace("1.5", r#"{"$serde_json::private::RawValue":"1.5"}"#),
        call.replace("1.5", "[15e-1,-0.0,1e18,0.1,1E+300]").replace(r#""tenuo""#, r#""a":1,"tenuo""#),
        r#"{"jsonrpc":"2.0","id":"a","method":"tools/call","params":{"name":"read"}}"#.into(),
        r#"{"jsonrpc":"2.0","id":2,"method":"ping","params":{"name":"a"}}"#.into(),
        r#"{"jsonrpc":"2.0","id":2,"result":{}}"#.into(),
        r#"[{"a":1,"a":2}]"#.into(),
        call,
    ];
    seeds.map(Vec::from).into()
}

fn start() -> Check {
    let open = || {
        let bench = Bench::new(&["read"]);
        (bench.open().unwrap(), bench)
    };
    let mut opened = open();
    Box::new(move |input| {
        let Ok(input) = str::from_utf8(input) else { return Message::parse(input).map(|_| panic!()).is_ok() };
        let (body, headers) = input.split_once('\0').unwrap_or((input, ""));
        let Some(value) = compare(body) else { return false };
        if opened.1.is_proof_old() {
            opened = open();
        }
        let headers = headers.lines().filter_map(|line| line.split_once(':')).collect();
        is_rightly_let_through(&value, opened.1.decide(&opened.0, headers, body))
    })
}

fn read(bytes: &[u8]) -> Value {
    tenuo::parse_json_strict(str::from_utf8(bytes).unwrap()).unwrap()
}

fn compare(body: &str) -> Option<Value> {
    let id = Refusal::id_of(body.as_bytes());
    let message = match Message::parse(body.as_bytes()) {
        Ok(message) => message,
        Err(refusal) => {
            let is_json = !matches!(refusal, Malformed::NotJson | Malformed::DuplicateKey);
            assert_eq!(is_json, tenuo::parse_json_strict(body).is_ok(), "{refusal}");
            return None;
        }
    };
    let value = read(body.as_bytes());
    assert_eq!(message.id().map_or(Value::Null, |id| read(id.as_json().as_bytes())), value["id"]);
    assert_eq!(id, message.id().map(|id| id.as_json()).filter(|_| value.get("method").is_some()));
    match &message {
        Message::ToolCall(call) => compare_call(call, &value),
        Message::Other { method, .. } => assert!(value["method"] == **method && method != "tools/call"),
        Message::Response { .. } => assert_eq!(value.get("method"), None),
    }
    Some(value)
}

fn compare_call(call: &ToolCall, value: &Value) {
    assert!(value["method"] == "tools/call" && value["params"]["name"] == *call.name);
    let arguments = Some(&value["params"]["arguments"]).filter(|it| !it.is_null());
    assert_eq!(&read(call.arguments_json().as_bytes()), arguments.unwrap_or(&json!({})));
    if call.arguments().is_ok() {
        assert_numbers_are_exact(serde_json::from_str(call.arguments_json()).unwrap());
    }

    let mut stripped = value.clone();
    if let Some(Value::Object(meta)) = stripped["params"].get_mut("_meta")
        && meta.remove("tenuo").is_some()
        && meta.is_empty()
    {
        stripped["params"].as_object_mut().unwrap().remove("_meta");
    }
    assert_eq!(read(&call.without_envelope()), stripped);

    let envelope = TenuoMeta { warrant: "w".into(), signature: "s".into(), approvals: vec![] };
    let mut signed = value.clone();
    signed["params"]["_meta"]["tenuo"] = envelope.to_json();
    assert_eq!(read(&call.with_envelope(&envelope)), signed);
}

/// Each literal has the digits of the number that a proof would sign.
fn assert_numbers_are_exact(raw: &RawValue) {
    let text = raw.get();
    let digits = |number: &str| {
        let mantissa = number.split(['e', 'E']).next().unwrap();
        mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
    };
    let inner: Vec<&RawValue> = match text.as_bytes()[0] {
        b'[' => serde_json::from_str(text).unwrap(),
        b'{' => serde_json::from_str::<BTreeMap<String, _>>(text).unwrap().into_values().collect(),
        b'-' | b'0'..=b'9' => {
            let signed = json!(args_from_json(&format!(r#"{{"n":{text}}}"#)).unwrap()["n"]);
            return assert_eq!(digits(text), digits(&signed.to_string()));
        }
        _ => return,
    };
    inner.into_iter().for_each(assert_numbers_are_exact);
}

/// Only the call that was signed may be allowed, and no call may pass for something else.
fn is_rightly_let_through(asked: &Value, verdict: Verdict) -> bool {
    match verdict.decision.outcome {
        Outcome::Denied(_) => return false,
        Outcome::Passed => assert!(!asked["method"].as_str().unwrap().eq_ignore_ascii_case("tools/call")),
        Outcome::Allowed => {
            let sent = &read(&verdict.body.unwrap())["params"];
            assert!(sent["name"] == "read" && sent["_meta"].get("tenuo").is_none());
            assert_eq!(sent["arguments"], read(ARGUMENTS.as_bytes()));
        }
    }
    true
}
