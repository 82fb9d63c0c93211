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
