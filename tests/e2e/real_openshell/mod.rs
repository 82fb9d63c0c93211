//! OpenShell itself: its gateway, supervisor and CLI, on Docker, with `tenuo-agent run`.
//!
//! `cargo xtask test --full` skips these unless `TENUO_TEST_OPENSHELL` names the folder with its programs.

mod around;
mod stack;

use stack::{BRIDGE, Stack};
use tenuo_tests::{Lab, Run, eventually};

use crate::engines::await_event;
use crate::fence::{counted, events};

const READ: &str = "read_logs service=payments environment=staging";
const RESTART: &str = "restart_service service=payments environment=staging replicas=3";
const UNPROVEN: &str = "denied middleware tenuo_path_unproven";
const DATABASE: &str = "
  database:
    name: database
    endpoints: [{host: db.internal, port: 5432, protocol: tcp}]
    binaries: [{path: /bin/bash}]
";

#[test]
#[ignore = "needs OpenShell and Docker"]
fn runs_the_demo() {
    let lab = Lab::new();
    let stack = Stack::start(&lab);
    let id = stack.create("triage", "sandbox", "");

    assert_eq!(stack.call("triage", READ), "allowed");
    let production = "read_logs service=payments environment=production --no-local-check";
    assert_eq!(stack.call("triage", production), "denied middleware tenuo_constraint_denied");
    assert_eq!(
        stack.call("triage", &format!("{READ} --unsigned")),
        "denied middleware tenuo_missing_warrant"
    );
    assert_eq!(stack.call("triage", RESTART), "held holder approval-required");
    stack.tenuo("approve --sandbox triage --approver-key ann.key --trusted-root issuer.pub --yes").ok();
    assert_eq!(stack.call("triage", RESTART), "allowed");
    assert_eq!(stack.served(), 2);

    assert_eq!(stack.tries("triage", &format!("tcp {BRIDGE}:8931")), "ECONNREFUSED");
    assert_eq!(stack.tries("triage", &format!("udp {BRIDGE}:9")), "EPERM");
    for (reason, port) in [("destination", 8931), ("protocol", 9)] {
        let event = await_event(&lab, &id, reason);
        assert_eq!(event["dst_endpoint"], serde_json::json!({"ip": BRIDGE, "port": port}));
        assert_eq!(event["actor"]["process"]["file"]["path"], "/usr/local/bin/probe");
        assert_eq!(event["actor"]["process"]["user"]["uid"], "1500");
    }
    assert_eq!(counted(&lab, &id), 2);

    stack.prove(&id).ok();
    assert_eq!(
        stack.tenuo("verify proof.json --key state/node.pub --format json").ok().json()["verdict"],
        "closed"
    );

    stack.tenuo(&format!("fence remove {id}")).ok();
    stack.call_until("triage", READ, UNPROVEN);
    stack.cli("sandbox stop triage").run().ok();
    stack.cli("sandbox start triage").run().ok();
    stack.call_until("triage", READ, "allowed");
}

#[test]
#[ignore = "needs OpenShell and Docker"]
fn leaves_legitimate_traffic_alone() {
    let lab = Lab::new();
    let stack = Stack::start(&lab);
    let id = stack.create("triage", "sandbox", DATABASE);
    stack.prove(&id).ok();

    // Transparent TCP, by a name that the supervisor's DNS answers.
    let mut database = stack.engine.client("run --detach --network openshell-docker --name db.internal");
    database.args(["localhost/probe:test", "/probe", "greet 0.0.0.0:5432"]).run().ok();
    let mut exec = stack.cli("sandbox exec --name triage --no-tty -- bash -c");
    assert_eq!(exec.arg("cat < /dev/tcp/db.internal/5432").run().ok().stdout, "tenuo-probe");

    // A forwarded port, to the signing proxy.
    let _forward = stack.cli("forward service triage --target-port 7415").start();
    eventually("the forwarded port", || std::net::TcpStream::connect("127.0.0.1:7415").ok());
    stack.tenuo(&format!("call --via-proxy {READ}")).ok();
    assert_eq!(stack.served(), 1);

    stack.prove(&id).ok();
    let is_complaint =
        |event: &serde_json::Value| event["action"] == "Denied" || event["finding_info"].is_object();
    assert_eq!(events(&lab).into_iter().find(is_complaint), None);
}
