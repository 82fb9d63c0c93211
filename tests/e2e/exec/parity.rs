//! The verdicts of OpenShell's own supervisor, which `tests/python/exec/parity_record.py` recorded.

use std::collections::BTreeMap;

use serde_json::Value;
use tenuo_tests::{Run, tools};

use super::Host;

/// Why we refuse a request that OpenShell passes on. `docs/exec.md` lists these.
fn stricter(request: &Value, policy: &Value) -> Option<&'static str> {
    let endpoint = &policy["network_policies"]["first"]["endpoints"][0];
    let body = request["body"].as_str().unwrap_or_default();
    let beside_the_path = endpoint["path"] == "/mcp" && request["target"] != "/mcp";
    let reasons = [
        (body.starts_with('['), "batch"),
        (body.matches(r#""name""#).count() > 1, "duplicate key"),
        (request["target"].as_str().is_some_and(|target| target.contains(';')), "semicolon"),
        (beside_the_path && endpoint["enforcement"] != "enforce", "another path, under audit"),
    ];
    reasons.into_iter().find_map(|(applies, why)| applies.then_some(why))
}

#[test]
fn generated_requests_get_openshells_verdicts() {
    let host = Host::new();
    let _upstream = host.upstream();
    let client = std::fs::read_to_string(tools::repo("tests/python/exec/parity_client.py")).unwrap();
    let (mut tally, mut differences) = (BTreeMap::<_, u32>::new(), Vec::new());
    for line in include_str!("parity.jsonl").lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        host.write("policy.yaml", case["policy"].to_string());
        let ran =
            host.exec("-- /usr/bin/python3 -c").arg(&client).arg(case["requests"].to_string()).run().ok();
        let ours: Vec<bool> = serde_json::from_str(&ran.stdout).unwrap();
        for (n, served) in ours.into_iter().enumerate() {
            let request = &case["requests"][n];
            match (served, case["served"][n] == true, stricter(request, &case["policy"])) {
                (true, true, _) => *tally.entry("both allow").or_default() += 1,
                (false, false, _) => *tally.entry("both deny").or_default() += 1,
                (false, true, Some(why)) => *tally.entry(why).or_default() += 1,
                _ => differences.push(format!(
                    "we served: {served}: {request}\n  under {}",
                    case["policy"]["network_policies"]
                )),
            }
        }
    }
    println!("{tally:?}");
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert!(tally["both allow"] >= 100 && tally["both deny"] >= 100);
}
