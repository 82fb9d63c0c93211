//! `prove` and `verify`.

mod paths;

use serde_json::Value;
use tenuo_tests::{Lab, Run, Workload};

use crate::agent::{CLOSED_POLICY, open_policy};
use crate::fence::{counted, listed};

fn closed_sandbox(lab: &Lab) -> Workload {
    let sandbox = Workload::with_veth().confined();
    sandbox.fence(lab, "box", "");
    lab.write("closed.yaml", CLOSED_POLICY);
    sandbox
}

#[test]
fn the_verdict_is_the_worse_of_the_parts_and_the_test_runs_count_nothing() {
    let lab = Lab::new();
    let _sandbox = closed_sandbox(&lab);
    lab.write("open.yaml", open_policy());
    for (arguments, status, verdicts) in [
        ("box --openshell-policy closed.yaml", 0, ["closed", "closed", "closed"]),
        ("box --openshell-policy open.yaml", 1, ["open", "closed", "open"]),
        ("box", 3, ["unknown", "closed", "unknown"]),
        ("nobody --openshell-policy closed.yaml", 1, ["open", "open", "closed"]),
    ] {
        let proof = lab.agent(&format!("prove {arguments} --format json")).run().expect_status(status).json();
        assert_eq!([&proof["verdict"], &proof["kernel"]["verdict"], &proof["policy"]["verdict"]], verdicts);
    }
    assert_eq!((counted(&lab, "box"), &listed(&lab)[0]["denied"]), (0, &0.into()));
}

#[test]
fn verify_takes_only_a_fresh_unaltered_proof_from_the_given_key() {
    let lab = Lab::new();
    let _sandbox = closed_sandbox(&lab);
    lab.agent("keygen --out other.key --public-out other.pub").run().ok();
    lab.agent("prove box --openshell-policy closed.yaml --out proof.json").run().ok();
    let text = std::fs::read_to_string(lab.path("proof.json")).unwrap();
    let verify = |json: &str, flags: &str| {
        lab.write("given.json", json);
        lab.agent(&format!("verify given.json {flags}")).env("TENUO_STATE_DIR", "/nonexistent").run()
    };
    const KEY: &str = "--key state/node.pub";
    let shown = verify(&text, KEY).ok().stdout;
    assert!(shown.contains("Sandbox box: CLOSED") && shown.contains("It does not claim"), "{shown}");
    let proof: Value = serde_json::from_str(&text).unwrap();
    verify(&proof.to_string(), KEY).ok();
    verify(&format!("\u{feff}{}", text.replace('\n', "\r\n")), KEY).ok();

    let changed = |pointer: &str, value: Value| {
        let mut proof = proof.clone();
        *proof.pointer_mut(pointer).unwrap() = value;
        proof.to_string()
    };
    for (json, flags, problem) in [
        (text.clone(), "--key other.pub", "not a key that you gave"),
        (text.clone(), "--key state/node.pub --max-age 0s", "get a new one"),
        (changed("/sandbox", "other".into()), KEY, "changed after it was signed"),
        (changed("/kernel/fence/unfenced/packets", 9.into()), KEY, "changed after it was signed"),
        (text.replacen('{', r#"{"audited_by": "someone","#, 1), KEY, "changed after it was signed"),
        (text.replacen('{', r#"{"verdict": "open","#, 1), KEY, "duplicate field"),
        (changed("/seal/issued_at", "2999-01-01T00:00:00Z".into()), KEY, "signature is wrong"),
        (changed("/seal/format", "tenuo-agent.proof.v9".into()), KEY, "upgrade"),
        (text[..200].into(), KEY, "not a proof"),
    ] {
        let ran = verify(&json, flags).expect_status(1);
        assert!(ran.stdout.contains(problem), "{problem}: {ran}");
    }
}
