use std::path::Path;

use super::*;
use crate::text::error_chain;

const EXAMPLE: &str = include_str!("../../../../policies/trust-policy.json");

fn load(text: &str) -> Result<Policy, String> {
    let file = PolicyFile::new(Path::new("policy.json"), text.into());
    file.policy(0).map_err(|error| error_chain(&error).0)
}

fn entry(text: &str) -> serde_json::Value {
    serde_json::to_value(&load(text).unwrap().sandboxes().next().unwrap().1.entry).unwrap()
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let id = "9716b4ed-4f9c-415f-bd76-9e64d7995b4e";
    let again = format!(r#"}}, "{}": {{}}}}"#, id.to_uppercase());
    let cases = [
        ("idempotent_tools", "idempotent_tool", "unknown field `idempotent_tool`", 15),
        (r#""version": 1"#, r#""version": 0"#, "nonzero", 2),
        (r#""path": "/mcp","#, "", r#"such as "path": "/mcp", or "path": "*""#, 13),
        ("/mcp", "/mcp/*", "one exact path", 13),
        ("mcp.example.com", "*.example.com", "is not a host", 13),
        ("mcp.example.com", "https://mcp.example.com", "is not a host", 13),
        (r#""restart_service""#, r#""*""#, "alone", 13),
        ("443", "65536", "65536", 10),
        (r#"roots": [""#, r#"roots": ["0"#, "65 hex digits", 6),
        (
            r#""idempotent_tools""#,
            r#""mcp": {"passthrough_methods": ["tools/call"]}, "idempotent_tools""#,
            "needs a warrant",
            15,
        ),
        (r#""idempotent_tools""#, r#""single_use_tools": ["read_logs"], "idempotent_tools""#, "both", 17),
        ("}\n  }", &again, "a second time", 16),
    ];
    for (right, wrong, cause, line) in cases {
        let error = load(&EXAMPLE.replace(right, wrong)).err().unwrap_or_default();
        let lines = [line, line + 1].map(|line| format!("at line {line} "));
        assert!(error.contains(cause) && lines.iter().any(|it| error.contains(it)), "{wrong}: {error}");
    }
}

#[test]
fn it_means_the_same_however_it_was_saved() {
    let root = EXAMPLE.split('"').find(|text| text.len() == 64).unwrap();
    for text in [
        format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n")),
        EXAMPLE.replace(root, &format!(" {} ", root.to_uppercase())),
        EXAMPLE.replace("mcp.example.com", " MCP.Example.com. "),
        EXAMPLE.replace("read_logs", " read_logs ").replace("/mcp", "/mcp "),
    ] {
        assert_eq!(entry(&text), entry(EXAMPLE));
    }
}

#[test]
fn a_destination_matches_only_itself() {
    let destination =
        |url: &str| Destination::from_url(&url.parse().unwrap(), [ANY.parse().unwrap()].into()).unwrap();
    assert!(destination("http://[::1]:80/mcp").matches("::1", 80, "/mcp"));
    assert!(destination("https://a.example/*").matches("A.example", 443, "/anything"));
    let exact = destination("https://a.example/mcp");
    for (host, port, path) in
        [("a.example.org", 443, "/mcp"), ("a.example", 443 + 65_536, "/mcp"), ("a.example", 443, "/mcp/")]
    {
        assert!(!exact.matches(host, port, path));
    }
}

#[test]
fn only_the_same_issuers_list_with_the_same_ids_may_take_the_place_of_a_sandboxs_own() {
    use serde_json::{Value, json};
    let [issuer, other] = [1, 2].map(|byte| tenuo::SigningKey::from_bytes(&[byte; 32]));
    let ids = [tenuo::WarrantId::new().to_string()];
    let list = |key, version, ids: &[String]| {
        let list = tenuo::SignedRevocationList::builder()
            .revoke_all(ids.to_vec())
            .version(version)
            .build(key)
            .unwrap();
        json!({"signed_list_base64": list.to_base64().unwrap()})
    };
    let policy = |version: u64, own: Value, shared: Value| {
        let entry = json!({
            "trusted_roots": ([&issuer, &other].map(|key| crate::keys::to_hex(&key.public_key()))),
            "destinations": [{"host": "mcp", "port": 1, "path": "/", "tools": ["*"]}],
            "revocation": own,
        });
        let text = json!({"version": version, "max_warrant_lifetime_secs": 60, "sandboxes": {"a": entry}, "revocations": [shared]});
        PolicyFile::new(Path::new("policy.json"), text.to_string().into())
            .policy(crate::clock::unix_now())
            .unwrap()
    };
    let drop_own_for = |signer, ids_then: &[String]| {
        let before = policy(1, list(&issuer, 1, &ids), list(signer, 1, &[]));
        let stored = serde_json::to_string(&floors::raise(None, Path::new(""), &before, false).unwrap());
        let old = serde_json::from_str(&stored.unwrap()).unwrap();
        floors::raise(Some(&old), Path::new(""), &policy(2, Value::Null, list(signer, 2, ids_then)), false)
    };
    assert!(drop_own_for(&issuer, &ids).is_ok());
    assert!(matches!(drop_own_for(&issuer, &[]), Err(PolicyError::IdsDropped { count: 1, .. })));
    assert!(matches!(drop_own_for(&other, &ids), Err(PolicyError::ListDropped(_))));
}

#[test]
fn floors_whose_ids_are_damaged_are_refused() {
    let opens = |own_ids: &str| {
        let floor = serde_json::json!({"version": 1, "digest": "00".repeat(32)});
        let list = serde_json::json!({"sandbox": "a", "issuer": "", "floor": floor, "own_ids": own_ids});
        serde_json::from_value::<floors::Floors>(serde_json::json!({"policy": floor, "lists": [list]}))
            .is_ok()
    };
    assert_eq!(
        ["AAAAAAAAAAAAAAAAAAAAAA==", "AAAAAAAAAAAAAAAAAAAAA?==", "AAAA"].map(opens),
        [true, false, false]
    );
}
