//! `approve`, which reads on the operator's machine whatever a sandbox chooses to print.

use serde_json::{Value, json};
use tenuo::constraints::ConstraintSet;
use tenuo_agent::keys;
use tenuo_agent::warrant::Chain;
use tenuo_tests::hostile::{self, GATED_TOOL, Holder, TEXT};
use tenuo_tests::{Lab, Ran, Run, tools};

use super::assert_inert;

/// Gives an honest record of a call with this argument, under a link with this pattern.
fn held(lab: &Lab, holder: &Holder, pattern: &str, argument: &str) -> Value {
    let mut constraints = ConstraintSet::new();
    constraints.insert(TEXT, hostile::glob(pattern));
    let link = holder.chain[0].attenuate().tool(GATED_TOOL, constraints).holder(holder.key.public_key());
    let chain = Chain::new(vec![holder.chain[0].clone(), link.build(&holder.key).unwrap()]).unwrap();
    let _ = std::fs::remove_dir_all(lab.path(".tenuo/approvals"));
    lab.write(".tenuo/holder.key", const_hex::encode(holder.key.secret_key_bytes()));
    lab.write(".tenuo/warrant", chain.encoded());
    let params = json!({"name": GATED_TOOL, "arguments": { TEXT: argument }});
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
    let call = std::fs::File::open(lab.write("call.json", call.to_string())).unwrap();
    lab.agent("holder sign").stdin(call).run().expect_status(1);
    lab.agent("holder pending --json").run().ok().json()[0].take()
}

/// Approves in a sandbox where each command is this script, with 256 MiB for its data.
fn approve(lab: &Lab, script: &str) -> Ran {
    lab.write_program("openshell", &format!("#!/bin/sh\n{script}"));
    let flags =
        "--sandbox box --openshell ./openshell --approver-key issuer.key --trusted-root issuer.pub --yes";
    let mut command = lab.command("prlimit");
    command.arg(format!("--data={}", 256 << 20)).arg(tools::agent()).arg("approve").args(flags.split(' '));
    command.env("TOKIO_WORKER_THREADS", "1").run()
}

#[test]
fn a_listing_is_refused_or_shown_as_text_under_a_memory_cap() {
    let lab = Lab::new();
    lab.agent("keygen --out issuer.key --public-out issuer.pub").run().ok();
    let holder = Holder::new(&keys::read_secret(&lab.path("issuer.key")).unwrap());
    let listing = |json: String| {
        lab.write("listing", json);
        approve(&lab, "cat listing")
    };
    let honest = held(&lab, &holder, "*", TEXT);
    let ran = listing(json!([honest]).to_string()).ok();
    assert_inert("the review", &ran.to_string());
    assert!(ran.stderr.contains(r"\u001b[2J\u{9b}2J\u{202e}\n<script>"), "{ran}");

    let with = |pointer: &str, raw: &str| {
        let mut record = honest.clone();
        *record.pointer_mut(pointer).unwrap() = "PLACE".into();
        json!([record]).to_string().replace("\"PLACE\"", raw)
    };
    let zeros = |count: usize| format!("[{}0]", "0,".repeat(count));
    let deep = format!("{{\"x\":{}{}{}}}", "[".repeat(100), zeros(300_000), "]".repeat(100));
    let slow =
        held(&lab, &holder, &format!("*{}", "b".repeat(1000)), &("a".repeat(50_000) + &"b".repeat(1000)));
    let stars = held(&lab, &holder, &"*a".repeat(100), &"a".repeat(100));
    for (json, cause) in [
        (json!(vec![&honest; 1000]).to_string(), "several calls match"),
        (zeros(4 << 20), "more than 1024 waiting calls"),
        (with("/arguments", &zeros(4 << 20)), "larger than any that could be signed"),
        (with("/request/args", &deep), "larger than any that could be signed"),
        (with("/tool", &json!(TEXT).to_string()), "has been altered"),
        (with("/requested_at", &json!(TEXT).to_string()), "not the output of"),
        (json!([slow]).to_string(), "too long to hold"),
        (json!([stars]).to_string(), "more than 64 `*`"),
    ] {
        let ran = listing(json);
        assert!(matches!(ran.status, Some(1 | 3)) && ran.stderr.contains(cause), "{cause}: {ran}");
        assert_inert(cause, &ran.to_string());
    }
    for (script, cause) in [
        ("exec yes", "more than 64 MiB"),
        ("exec yes >&2", "more than 1 MiB"),
        (r"printf 'error: \033[2J\302\233\342\200\256\r' >&2; exit 1", "failed in sandbox"),
    ] {
        let ran = approve(&lab, script);
        assert!(matches!(ran.status, Some(1 | 3)) && ran.stderr.contains(cause), "{cause}: {ran}");
        assert_inert(cause, &ran.to_string());
    }
}
