//! Has the product write one of everything that it stores.

use std::fs::{self, File};

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use tenuo_agent::keys;
use tenuo_agent::receipts::{self, BodyMode, Delivery, Receipts, ResultPayload};
use tenuo_tests::{Agent, Caller, Lab, Probe, Run, Workload, eventually, tools};

use super::{CONFIG, FIXTURES, REVOKED, pins, replay};
use crate::agent::{CLOSED_POLICY, open_policy};

const KEPT: &str =
    "state .tenuo issuer.key issuer.pub trust.json trust.json.sig proof.json pins.json valkey.json";

#[test]
#[ignore = "needs Valkey from conda-forge"]
fn this_release_writes_every_format() {
    let lab = Lab::new();
    unshare(CloneFlags::CLONE_NEWUTS).unwrap();
    nix::unistd::sethostname("node").unwrap();
    let sandbox = Workload::with_veth().confined();
    sandbox.fence(&lab, "box", "");
    let store = replay::Valkey::start(&lab);
    attempt(&lab, &sandbox, &[80]);
    let published = agent(&lab, &store);
    attempt(&lab, &sandbox, &[81, 81]);
    pins::record(&lab);
    replay::record(&lab, &store, published);
    result_receipt(&lab);
    holder(&lab);
    embedded_sandbox(&lab);

    let is_recording = std::env::var_os("TENUO_RECORD").is_some();
    let to =
        if is_recording { tools::repo(FIXTURES) } else { lab.path("copy") }.join(env!("CARGO_PKG_VERSION"));
    let _ = fs::remove_dir_all(&to);
    fs::create_dir_all(&to).unwrap();
    lab.command("cp").args(["-r", "--no-preserve=mode"]).args(KEPT.split(' ')).arg(to).run().ok();
}

/// By a copy of the probe, so that no fixture names the checkout's path.
fn attempt(lab: &Lab, sandbox: &Workload, ports: &[u16]) {
    lab.command("cp").arg("--remove-destination").arg(tools::probe()).arg(".").run().ok();
    let mut probe = sandbox.netns.visit(|| Probe::start(&mut lab.command(lab.path("probe")))).unwrap();
    sandbox.cgroup.add(probe.pid()).unwrap();
    for port in ports {
        assert_eq!(probe.tries(&format!("udp-connect 10.200.0.1:{port}")), "ECONNREFUSED");
    }
}

/// Keys, a signed policy with its floors, receipts, proofs, events, and the status. Gives the keys that it published.
fn agent(lab: &Lab, store: &replay::Valkey) -> replay::Keys {
    let caller = Caller::new(lab, &["box"]);
    let revoke =
        format!("revoke {REVOKED} --issuer-key issuer.key --policy trust.json --sign-with issuer.key");
    lab.agent(&revoke).run().ok();
    lab.write("openshell.yaml", CLOSED_POLICY);
    let publish = "[publish]\nredis_url = 'redis://127.0.0.1'\nallow_plaintext = true";
    let mut agent = Agent::start(lab, &format!("{CONFIG}{publish}"));
    agent.await_row("box", "calls_allowed", true);
    caller.await_answer("box", "allow");
    assert_eq!(caller.call("stranger"), "tenuo_verifier_failed");
    eventually("the events", || {
        let events = lab.agent("events").run().ok().stdout;
        (events.contains("ALLOWED") && events.contains("10.200.0.1:80")).then_some(())
    });
    let published = store.published();

    lab.write("openshell.yaml", open_policy());
    agent.await_row("box", "policy", "open");
    lab.agent("prove box --config agent.toml --out proof.json").run().expect_status(1);
    let status = fs::read(lab.path("state/status.json")).unwrap();
    agent.process.signal(Signal::SIGTERM);
    agent.process.wait();
    lab.write("state/status.json", status);
    published
}

fn result_receipt(lab: &Lab) {
    let key = keys::read_secret(&lab.path("state/middleware/receipt.key")).unwrap();
    let log = receipts::default_log(&lab.state_dir());
    let receipts = eventually("the middleware to end", || Receipts::open(&log, &key, true).ok());
    let result = ResultPayload {
        version: 1,
        authorizer_id: String::new(),
        timestamp: replay::THEN,
        sandbox_id: "box".into(),
        openshell_request_id: "a".into(),
        request_id: "1".into(),
        tool: "read_logs".into(),
        warrant_id: REVOKED.into(),
        request_receipt_hash: Some([1; 32]),
        status_code: 200,
        body_mode: BodyMode::WholeBody,
        outcome: Delivery::Delivered,
        decision_code: None,
        result_bytes: 77,
        result_sha256: Some([2; 32]),
        prev_receipt_hash: None,
    };
    receipts.write_result(result).unwrap();
    receipts.checkpoint(replay::THEN).unwrap();
}

/// A call that waits, with its approval, after one that was sent.
fn holder(lab: &Lab) {
    let key = lab.agent("holder keygen").run().ok().stdout;
    let grant = r#"--capabilities {"read_logs":{}} --require-approval read_logs --approver issuer.pub"#;
    lab.agent(&format!("warrant issue --holder {key} --issuer-key issuer.key {grant} --out warrant"))
        .run()
        .ok();
    lab.agent("holder install-warrant warrant").run().ok();
    let sign = || lab.agent("holder sign").stdin(File::open(lab.path("call.json")).unwrap()).run();
    let hold_and_approve = || {
        sign().expect_status(1);
        lab.write("pending.json", lab.agent("holder pending --json").run().ok().stdout);
        let approve =
            "approve --pending pending.json --approver-key issuer.key --trusted-root issuer.pub --yes";
        let approval = lab.agent(approve).run().ok().stdout;
        lab.agent(&format!("holder install-approval {approval}")).run().ok();
    };
    hold_and_approve();
    sign().ok();
    hold_and_approve();
}

fn embedded_sandbox(lab: &Lab) {
    lab.write("policy.yaml", "version: 1");
    let mut exec = lab.agent("exec --sandbox-id embedded --policy policy.yaml -- sh -c");
    let mut running = exec.arg("echo started; sleep 600").env("TENUO_STATE_DIR", lab.path("exec")).start();
    running.wait_for("started");
    lab.command("cp").args(["-r", "exec/sandboxes", "state"]).run().ok();
}
