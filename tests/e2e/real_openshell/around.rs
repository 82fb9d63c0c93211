//! The ways around the middleware that OpenShell alone neither stops nor logs.

use nix::sys::signal::Signal;
use tenuo_agent::sys::netns::NetNs;
use tenuo_tests::{Lab, Run, Wire, eventually};

use super::stack::{BRIDGE, Stack};
use super::{READ, UNPROVEN};
use crate::engines::await_event;

#[test]
#[ignore = "needs OpenShell and Docker"]
fn docker_exec_is_reported_and_closes_the_gate() {
    let lab = Lab::new();
    let stack = Stack::start(&lab);
    let id = stack.create("triage", "sandbox", "");
    assert_eq!(stack.call("triage", READ), "allowed");

    let mut outsider = stack
        .engine
        .client(&format!("exec --interactive --user sandbox {} probe", stack.container("triage")));
    let mut outsider = tenuo_tests::Probe::start(&mut outsider);
    outsider.does(&format!("tcp {BRIDGE}:8931"));
    let proof = stack.prove(&id).expect_status(1);
    assert!(proof.stdout.contains("probe"), "{proof}");
    await_event(&lab, &id, "path_open");
    stack.call_until("triage", READ, UNPROVEN);

    drop(outsider);
    stack.call_until("triage", READ, "allowed");
}

#[test]
#[ignore = "needs OpenShell and Docker"]
fn a_rule_for_the_servers_address_is_reported_and_closes_the_gate() {
    let lab = Lab::new();
    let stack = Stack::start(&lab);
    let rule = format!(
        "  by_address:\n    name: by_address\n    endpoints: [{{host: {BRIDGE}, port: 8931}}]\n    \
         binaries: [{{path: /usr/local/bin/tenuo-agent}}]\n"
    );
    let id = stack.create("triage", "sandbox", &rule);
    let around = format!("call --sandbox triage --mcp-url http://{BRIDGE}:8931/mcp --unsigned {READ}");
    stack.tenuo(&around).ok();

    let proof = stack.prove(&id).expect_status(1);
    assert!(proof.stdout.contains("by_address"), "{proof}");
    await_event(&lab, &id, "policy_open");
    assert_eq!(stack.call("triage", READ), UNPROVEN);
}

#[test]
#[ignore = "needs OpenShell and Docker"]
fn a_policy_without_the_middleware_is_reported() {
    let lab = Lab::new();
    let stack = Stack::start(&lab);
    let id = stack.create("triage", "sandbox", "");
    assert_eq!(stack.call("triage", READ), "allowed");

    lab.write("unchecked.yaml", include_str!("sandbox.yaml"));
    stack.cli("policy set triage --policy unchecked.yaml").run().ok();
    await_event(&lab, &id, "policy_open");
    stack.prove(&id).expect_status(1);
    // Nothing can stop this: the supervisor no longer asks.
    stack.call_until("triage", &format!("{READ} --unsigned"), "allowed");

    stack.cli("policy set triage --wait --policy sandbox.yaml").run().ok();
    stack.prove(&id).ok();
    stack.call_until("triage", READ, "allowed");
}

#[test]
#[ignore = "needs OpenShell and Docker"]
fn an_image_without_nft_is_fenced_all_the_same() {
    let lab = Lab::new();
    let mut stack = Stack::start(&lab);
    stack.import_bare_image();
    let id = stack.create("triage", "bare", "");
    let pid =
        stack.engine.does(&format!("inspect --format {{{{.State.Pid}}}} {}", stack.container("triage")));
    let supervisor = NetNs::of_process(pid.stdout.trim().parse().unwrap()).unwrap();
    supervisor.run(|| std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")).unwrap().unwrap();
    let (wire, send) = (Wire::listen(), format!("udp {BRIDGE}:9"));

    assert_eq!(stack.tries("triage", &send), "EPERM");
    await_event(&lab, &id, "protocol");
    assert_eq!(wire.probes(), 0);
    stack.prove(&id).ok();

    stack.agent.signal(Signal::SIGTERM);
    stack.agent.wait();
    stack.tenuo(&format!("fence remove {id}")).ok();
    assert_eq!(stack.tries("triage", &send), "ok");
    eventually("the datagram", || (wire.probes() > 0).then_some(()));
}

/// Names repeat across workspaces, so the wrong policy would make a false `closed`.
#[test]
#[ignore = "needs OpenShell and Docker"]
fn a_namesake_in_another_workspace_has_its_own_policy_audited() {
    let lab = Lab::new();
    let stack = Stack::start(&lab);
    let checked = stack.create("triage", "sandbox", "");
    lab.write("unchecked.yaml", include_str!("sandbox.yaml"));
    stack.cli("workspace create --name other").run().ok();
    let create =
        "--workspace other sandbox create --name triage --policy unchecked.yaml --detach -- probe stay";
    stack.cli(create).run().ok();
    let namesake = stack.cli("--workspace other sandbox get triage -o json").run().ok().json();
    let namesake = namesake["id"].as_str().unwrap();
    stack.trust(namesake);

    stack.prove(&checked).ok();
    stack.prove(namesake).expect_status(1);
    await_event(&lab, namesake, "policy_open");
}
