//! Proofs reach middleware on another node through Valkey.

use nix::sys::signal::Signal;
use tenuo_tests::{Agent, Background, Caller, Lab, Run, Valkey, Workload, eventually, tools};

use super::faults::await_page;

const UNPROVEN: &str = "tenuo_path_unproven";
const PUBLISH: &str =
    "[publish]\nredis_url = 'redis://127.0.0.1'\nallow_plaintext = true\npolicy = 'trust.json'";

fn replica(lab: &Lab, node_key: &str) -> Background {
    let flags = format!(
        "--insecure-dev --admin-listen 127.0.0.1:9091 --replay-redis-url redis://127.0.0.1 --node-key {node_key}"
    );
    let mut replica =
        lab.agent(&format!("serve --policy trust.json {flags}")).env("TENUO_STATE_DIR", "replica").start();
    replica.wait_for("listening on");
    replica
}

#[test]
#[ignore = "needs Valkey from conda-forge"]
fn a_replica_follows_the_proofs_of_the_nodes_that_it_trusts() {
    let lab = Lab::new();
    let sandbox = Workload::with_veth().confined();
    sandbox.fence(&lab, "box", "");
    let (caller, store) = (Caller::new(&lab, &["box"]), Valkey::on_loopback(&lab));
    let node = Agent::start(&lab, PUBLISH);
    node.await_row("box", "calls_allowed", true);

    let suspicious = replica(&lab, "issuer.pub");
    assert_eq!(caller.call("box"), UNPROVEN);
    drop(suspicious);

    // Nor can the store pass one of the node's proofs off as another.
    let cli = |arguments: &[&str]| {
        lab.command(tools::installed("valkey/bin/valkey-cli")).args(arguments).run().ok().stdout
    };
    let keys = cli(&["keys", "*"]);
    let mut stored = keys.lines().map(|key| (key, cli(&["get", key])));
    let (key, proof) = stored.find(|(_, value)| value.contains("claims_hash")).unwrap();
    lab.agent("prove other --out other.json").run().expect_status(1);
    cli(&["set", key, &std::fs::read_to_string(lab.path("other.json")).unwrap()]);
    let mut trusting = replica(&lab, "state/node.pub");
    trusting.wait_for("swapped for another");
    cli(&["set", key, proof.trim()]);
    caller.await_answer("box", "allow");

    lab.agent("fence remove box").run().ok();
    caller.await_answer("box", UNPROVEN);
    sandbox.fence(&lab, "box", "");
    caller.await_answer("box", "allow");

    drop(store);
    caller.await_answer("box", UNPROVEN);
    await_page(&lab, "ready", "not ready: proofs cannot be published");
    let _empty_store = Valkey::on_loopback(&lab);
    caller.await_answer("box", "allow");
    await_page(&lab, "ready", "ready");

    // The policy part is unknown, which a strict node refuses whatever the replica would.
    drop(node);
    let strict = Agent::start(&lab, &format!("gate = 'strict'\n{PUBLISH}"));
    strict.await_row("box", "kernel", "closed");
    eventually("its lease", || cli(&["keys", "*:lease"]).contains("lease").then_some(()));
    caller.await_answer("box", UNPROVEN);
    assert_eq!(caller.call("box"), UNPROVEN);
    drop(strict);
    let node = Agent::start(&lab, PUBLISH);
    caller.await_answer("box", "allow");

    // A lease that the store keeps alive is no renewal.
    let key = cli(&["keys", "*:lease"]);
    let lease = cli(&["get", key.trim()]);
    node.process.signal(Signal::SIGKILL);
    cli(&["set", key.trim(), lease.trim()]);
    caller.await_answer("box", UNPROVEN);

    let verify =
        "receipts verify --format json --log replica/receipts/receipts.jsonl --node-key state/node.pub";
    let report = lab.agent(verify).run().ok().json();
    assert!(report["proven"].as_u64() >= Some(3) && report["proven"] == report["allowed"], "{report}");
}
