//! A workload that means harm to its proxy and its keeper.

use serde_json::{Value, json};
use tenuo_tests::{Run, Workload, memory, tools};

use super::{Host, assert_has};
use crate::hostile::assert_inert;

/// Gives what `hostile.py` was answered, and the peak memory of the proxy and the keeper in MiB.
fn attack(host: &Host, attack: &str) -> (Value, u64) {
    let _upstream = host.upstream();
    host.allow(
        "{host: api.example.com, port: 80, protocol: mcp, enforcement: enforce, \
          mcp: {max_body_bytes: 1048576}, rules: [{allow: {method: ping}}]}",
    );
    let sandbox = host.up("");
    let script = std::fs::read_to_string(tools::repo("tests/python/exec/hostile.py")).unwrap();
    let answers = host.agent("exec --sandbox box -- python3 -c").args([&script, attack]).run().ok().json();
    assert_eq!(host.served().len(), 1, "only the control gets through");
    let peak = memory::family(sandbox.pid()).into_iter().map(memory::peak_mib).max().unwrap();
    println!("peak: {peak} MiB");
    (answers, peak)
}

#[test]
fn endless_deep_and_garbled_requests_are_refused_and_stay_text() {
    let host = Host::new();
    let (answers, peak) = attack(&host, "quick");
    let expected = json!({
        "control": 200, "endless header": 431, "endless headers": 431, "endless body": 413, "deep body": 403,
        "escapes in a path": 400, "escapes in a host": 400, "markup in a path": 403, "markup in a tool": 403,
    });
    assert_eq!(answers, expected);
    assert!(peak < 128, "{peak} MiB");
    host.event(&["script"]);
    for format in ["text", "json"] {
        assert_inert("events", &host.agent(&format!("events --format {format}")).run().ok().stdout);
    }
}

#[test]
#[ignore = "waits for a timeout"]
fn slow_requests_are_cut_off_under_a_memory_cap() {
    let (answers, peak) = attack(&Host::new(), "slow");
    assert_eq!(answers, json!({"control": 200, "silence": null, "slow head": null, "slow bodies": [408]}));
    assert!(peak < 256, "{peak} MiB");
}

#[test]
fn only_the_proxy_has_a_copy_of_a_credential_and_no_confined_process_of_a_variable() {
    let host = Host::new();
    host.example("incident-response.yaml");
    let [in_file, in_variable, unrelated] =
        ["file", "variable", "other"].map(|it| format!("{it}-s3cret-").repeat(5));
    host.write("token", &in_file);
    let mut command =
        host.exec(r#"--warrant {"read_logs":{}} --credential a:A=../token --credential b:B -- sh -c"#);
    let mut sandbox =
        command.arg("echo is up; exec sleep 1000").env("B", &in_variable).env("C", &unrelated).start();
    sandbox.wait_for("is up");
    // A copy that was freed has lost its start.
    let holders = |secret: &str| memory::holders(sandbox.pid(), &secret.as_bytes()[16..]);
    let roots = [sandbox.pid(), host.running().unwrap().keeper_pid];
    let proxy = holders(&in_file);
    assert!(proxy.len() == 1 && !roots.contains(&proxy[0]), "{proxy:?}");
    assert_eq!(holders(&in_variable), [&roots[..], &proxy].concat());
    assert_eq!(holders(&unrelated), roots);
}

#[test]
fn a_command_does_not_enter_a_stranger_that_has_the_sandboxs_pid() {
    let host = Host::new();
    let (_sandbox, stranger) = (host.up(""), Workload::isolated());
    host.enter("true").run().ok();
    let (entry, pid) = (host.path("state/sandboxes/box.jsonl"), |pid| format!("\"pid\":{pid},"));
    let text = std::fs::read_to_string(&entry).unwrap();
    std::fs::write(entry, text.replace(&pid(host.running().unwrap().pid), &pid(stranger.pid()))).unwrap();
    assert_has(host.enter("true").run().expect_status(3), "has ended");
}
