//! The walk-throughs that need no OpenShell, as they are written. `cargo xtask test --systemd` has production's.

use std::os::unix::fs::symlink;

use tenuo_tests::{Lab, Page, Run, tools};

#[test]
fn the_trust_policy_is_made_checked_and_revoked_from() {
    let (lab, page) = (Lab::new(), Page::read("docs/trust-policy.md"));
    assert!(page.follow(&lab, "policy add").stdout.contains("valid"));
    page.follow(&lab, "revoke");
    let checked = lab.agent("policy check --policy policy.json --policy-signing-key policy.pub").run().ok();
    assert!(checked.stdout.contains("version 2"), "{checked}");
}

#[test]
fn the_example_configuration_runs_and_is_monitored() {
    let lab = Lab::new();
    symlink(tools::repo("policies"), lab.path("policies")).unwrap();
    assert!(Page::read("docs/configuration.md").follow(&lab, "config check").stdout.contains("is valid"));

    // A copy, which the middleware's user can read wherever the checkout is, and which watches no engine.
    let example = Page::read("policies/config.toml").text.replace("\"/run/", "\"/nowhere/");
    lab.write("config.toml", example);
    lab.write("trust-policy.json", Page::read("policies/trust-policy.json").text);
    let mut agent = lab.agent("run --config config.toml").start();
    agent.wait_for("the agent is ready");
    assert!(Page::read("docs/monitoring.md").follow(&lab, "/ready").stdout.starts_with("ready\n"));
}

#[test]
fn warrants_are_provisioned_used_approved_and_delegated() {
    let (lab, page) = (Lab::new(), Page::read("docs/warrants.md"));
    lab.write("task.json", page.blocks("json")[0]);
    let mut server = lab.command(tools::python("current"));
    let mut server =
        server.arg(tools::repo("tests/python/mcp_server.py")).args(["--port=8931", "--host=0.0.0.0"]).start();
    tenuo_tests::ip("address add 192.0.2.10/32 dev lo");
    let policy = Page::read("docs/nemo/sandbox.yaml").text;
    lab.write("sandbox.yaml", policy.split("network_middlewares").next().unwrap());
    let _sandboxes = ["triage", "helper"].map(|id| {
        let proxy = "tenuo-agent holder proxy --upstream http://192.0.2.10:8931/mcp";
        let mut sandbox =
            lab.agent(&format!("exec --sandbox-id {id} --policy sandbox.yaml -- {proxy}")).start();
        sandbox.wait_for("signing proxy listening");
        sandbox
    });
    server.wait_for("Uvicorn running");

    assert!(page.follow(&lab, "provision").stdout.contains("logs of payments in staging"));
    let restart = "call --sandbox triage restart_service service=payments environment=staging replicas=3";
    lab.agent(restart).run().expect_status(1);
    let approve = page.scripts().into_iter().find(|it| it.contains("approve --sandbox")).unwrap();
    lab.agent(approve.trim_start_matches("tenuo-agent")).arg("--yes").run().ok();
    lab.agent(restart).run().ok();
    page.follow(&lab, "delegate");
    lab.agent("exec --sandbox helper -- tenuo-agent holder status").run().ok();
}
