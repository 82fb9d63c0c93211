use tenuo_tests::{Lab, Run};

#[test]
fn an_unknown_command_is_bad_usage() {
    let ran = Lab::new().agent("frobnicate").run().expect_status(2);
    assert!(ran.stderr.contains("frobnicate"), "{ran}");
}

#[test]
fn a_public_key_is_not_taken_for_a_secret_one() {
    let lab = Lab::new();
    lab.agent("keygen --out issuer.key --public-out issuer.pub").run().ok();
    let issue = |key| {
        let grant = r#"--holder issuer.pub --capabilities {"read_logs":{}}"#;
        lab.agent(&format!("warrant issue {grant} --issuer-key {key}")).run()
    };
    issue("issuer.key").ok();
    assert!(issue("issuer.pub").expect_status(2).stderr.contains("the secret one is needed"));
}

#[test]
fn a_sandbox_that_the_log_does_not_know_is_no_clean_record() {
    let lab = Lab::new();
    let mut sandbox = tenuo_tests::Workload::with_veth();
    sandbox.fence(&lab, "build-7", "");
    sandbox.probe.tries("udp 10.200.0.1:53");
    assert_eq!(lab.agent("events --sandbox build-7").run().ok().stderr, "");
    let ran = lab.agent("report --sandbox build7 --out report.html").run().ok();
    assert!(ran.stderr.contains("check the id") && ran.stderr.contains("build-7"), "{ran}");
}

#[test]
fn what_withdraws_authority_takes_effect_or_is_refused() {
    let lab = Lab::new();
    lab.agent("keygen --out a.key --public-out a.pub").run().ok();
    let change = |what: &str| lab.agent(&format!("policy {what} --policy p.json --sandbox-id box")).run();
    let add = |flags: &str| {
        change(&format!("add --trusted-root a.pub --mcp http://mcp/ --tools r --sign-with a.key {flags}"))
    };
    let policy = || std::fs::read_to_string(lab.path("p.json")).unwrap();
    let idempotent = || {
        let policy: serde_json::Value = serde_json::from_str(&policy()).unwrap();
        policy["sandboxes"]["box"]["idempotent_tools"][0].clone()
    };
    add("--idempotent r").ok();
    assert_eq!(idempotent(), "r");
    add("--idempotent r --single-use r").expect_status(2);
    add("--single-use misspelt").expect_status(2);
    change("add --mcp http://mcp/ --tools r --single-use r").expect_status(2);
    for tools in ["r", "*"] {
        add("--idempotent r").ok();
        add(&format!("--single-use {tools}")).ok();
        assert!(idempotent().is_null());
    }

    let before = policy();
    assert!(change("remove").expect_status(2).stderr.contains("--sign-with") && policy() == before);
    change("remove --sign-with a.key").ok();
}
