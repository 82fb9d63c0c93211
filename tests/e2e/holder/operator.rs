//! The operator's commands, through a stand-in for the `openshell` CLI that gives each sandbox a home.

use std::fs;
use std::io::{Read, Write};

use serde_json::json;
use tenuo_tests::{Lab, Run, tools};

use super::*;

/// `filter` changes what the sandbox prints. Everything that crosses is copied to `crossed`.
fn openshell(lab: &Lab, filter: &str) {
    let script = format!(
        r#"#!/bin/bash
set -o pipefail
[ "$1 $2 $3 $5 $6" = "sandbox exec --name --no-tty --" ] || exit 64
export HOME="$PWD/$4" PATH="{}:$PATH"
shift 6
echo "Welcome to the sandbox"
echo "$@" >>crossed
tee -a crossed | "$@" | {filter} | tee -a crossed
"#,
        tools::agent().parent().unwrap().display()
    );
    lab.write_program("openshell", &script);
}

fn operate(lab: &Lab, arguments: &str) -> Ran {
    lab.agent(&format!("{arguments} --openshell ./openshell --format json")).run()
}

fn call(lab: &Lab, sandbox: &str, call: &str) -> String {
    outcome(&operate(lab, &format!("call {call} --sandbox {sandbox} --mcp-url {SERVER}")))
}

#[test]
fn two_approvers_of_two_let_one_call_through() {
    let lab = lab_with_keys();
    let _server = mcp_server(&lab, "");
    openshell(&lab, "cat");
    operate(&lab, &format!("provision --sandbox a {DEMO_GRANT} --approver bob.pub --min-approvals 2")).ok();
    assert_eq!(call(&lab, "a", RESTART), "held holder approval-required");

    let approve = |who: &str| operate(&lab, &format!("approve --sandbox a {}", AS_ANN.replace("ann", who)));
    assert!(approve("issuer").expect_status(1).stderr.contains("not one of this warrant's approvers"));
    assert!(approve("ann").ok().stderr.contains(r#"argument  "replicas" = 3"#));
    assert_eq!(call(&lab, "a", RESTART), "held holder approval-required");
    approve("bob").ok();
    assert_eq!(call(&lab, "a", RESTART), "allowed");
    assert!(approve("bob").expect_status(1).stderr.contains("no call is waiting"));
    assert_eq!(served(&lab).len(), 1);
}

#[test]
fn a_delegation_narrows_and_no_secret_key_crosses() {
    let lab = lab_with_keys();
    openshell(&lab, "cat");
    operate(&lab, &format!("provision --sandbox a {DEMO_GRANT}")).ok();
    let delegate = |arguments: &str| operate(&lab, &format!("delegate {arguments}"));
    let child = delegate(
        r#"--from-sandbox a --to-sandbox b --terminal --capabilities {"read_logs":{"environment":"dev"}}"#,
    );
    let child = child.ok().json();
    assert_eq!(child["tools"], json!({"read_logs": {"service": "payments", "environment": "dev"}}));
    assert_eq!(call(&lab, "b", READ), "denied holder constraint-violation");
    assert_eq!(call(&lab, "b", RESTART), "denied holder tool-not-authorized");

    for (arguments, status, cause) in [
        (
            r#"--from-sandbox a --to-sandbox b --capabilities {"read_logs":{"environment":"prod"}}"#,
            1,
            "only narrow",
        ),
        ("--from-sandbox a --to-sandbox b --tools drop_table", 1, "does not grant `drop_table`"),
        ("--from-sandbox b --to-sandbox c --tools read_logs", 1, "terminal"),
        ("--from-sandbox a --to-sandbox a --tools read_logs", 2, "same key"),
        (
            "--from-sandbox a --to-sandbox b --tools read_logs --sandbox-agent absent",
            2,
            "add it to the image",
        ),
    ] {
        let refused = delegate(arguments).expect_status(status);
        assert!(refused.stderr.contains(cause), "{refused}");
    }
    let installed = lab
        .agent("warrant inspect b/.tenuo/warrant --trusted-root issuer.pub --format json")
        .run()
        .ok()
        .json();
    assert_eq!((&installed["warrant_id"], &installed["depth"]), (&child["warrant_id"], &json!(2)));
    lab.agent("warrant inspect b/.tenuo/warrant --trusted-root ann.pub").run().expect_status(1);

    let crossed = fs::read_to_string(lab.path("crossed")).unwrap();
    for key in ["issuer.key", "a/.tenuo/holder.key", "b/.tenuo/holder.key"] {
        let secret = tenuo_agent::keys::read_secret(&lab.path(key)).unwrap().secret_key_bytes();
        assert!(!crossed.contains(&secret.map(|byte| format!("{byte:02x}")).concat()), "{key}");
    }
}

#[test]
fn a_sandbox_that_shows_another_call_than_it_hashed_gets_no_approval() {
    let lab = lab_with_keys();
    openshell(&lab, "cat");
    operate(&lab, &format!("provision --sandbox a {DEMO_GRANT}")).ok();
    assert_eq!(call(&lab, "a", RESTART), "held holder approval-required");

    openshell(&lab, r#"sed 's/"replicas":3/"replicas":1/g'"#);
    let refused = operate(&lab, &format!("approve --sandbox a {AS_ANN}")).expect_status(1);
    assert!(
        refused.stderr.contains("altered") && !lab.path("a/.tenuo/approvals/approved").exists(),
        "{refused}"
    );
    openshell(&lab, "cat");
    operate(&lab, &format!("approve --sandbox a {AS_ANN}")).ok();
}

#[test]
fn approve_asks_on_a_terminal_and_signs_only_on_yes() {
    let lab = lab_with_keys();
    install(&lab, DEMO_GRANT);
    lab.agent(&format!("call {RESTART} --mcp-url {SERVER}")).run().expect_status(1);
    lab.write("pending.json", lab.agent("holder pending --json").run().ok().stdout);
    let approve = || lab.agent(&format!("approve --pending pending.json {}", AS_ANN.replace("--yes", "")));
    assert!(approve().run().expect_status(2).stderr.contains("--yes"));

    for (answer, status) in [("\n", 1), ("y\n", 0)] {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let mut keyboard = fs::File::from(terminal.master);
        let mut command = approve();
        command
            .stdin(terminal.slave.try_clone().unwrap())
            .stderr(terminal.slave)
            .stdout(std::process::Stdio::piped());
        let child = command.spawn().unwrap();
        drop(command);
        let mut shown = Vec::new();
        while !shown.ends_with(b"[y/N] ") {
            let mut byte = [0];
            keyboard.read_exact(&mut byte).unwrap();
            shown.extend(byte);
        }
        keyboard.write_all(answer.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), output.stdout.is_empty()), (Some(status), status == 1));
    }
}

#[test]
fn approve_signs_unseen_only_for_a_hash_too_long_to_forge() {
    let lab = lab_with_keys();
    install(&lab, DEMO_GRANT);
    let held = lab.agent(&format!("call {RESTART} --mcp-url {SERVER}")).run().expect_status(1);
    let pending = lab.agent("holder pending --json").run().ok();
    lab.write("pending.json", &pending.stdout);
    let hash = pending.json()[0]["request_hash"].as_str().unwrap().to_owned();
    assert!(held.to_string().contains(&format!("approve request {hash}")), "{held}");

    let approve = |digits: usize| {
        lab.agent(&format!("approve --pending pending.json {AS_ANN} --request {}", &hash[..digits])).run()
    };
    let refused = approve(31).expect_status(2);
    assert!(refused.stderr.contains("32 digits") && refused.stdout.is_empty(), "{refused}");
    assert!(!approve(32).ok().stdout.is_empty());
}

#[test]
fn a_waiting_calls_arguments_stay_text_in_the_listing() {
    let lab = lab_with_keys();
    install(
        &lab,
        r#"--issuer-key issuer.key --capabilities {"t":{}} --require-approval t --approver ann.pub"#,
    );
    lab.agent(&format!("call t --mcp-url {SERVER}")).arg("a=\u{9b}2J\u{202e}").run().expect_status(1);
    let listing = lab.agent("holder pending --json").run().ok().stdout;
    assert!(listing.is_ascii() && listing.contains(r"\u009b2J\u202e"), "{listing}");
    approve(&lab);
}

#[test]
fn a_failure_to_look_for_an_embedded_sandbox_does_not_lead_to_a_namesake() {
    let lab = lab_with_keys();
    openshell(&lab, "cat");
    let (obstacle, provision) =
        (lab.write("state/sandboxes", ""), format!("provision --sandbox a {DEMO_GRANT}"));
    assert!(operate(&lab, &provision).stderr.contains("cannot tell") && !lab.path("crossed").exists());
    fs::remove_file(obstacle).unwrap();
    operate(&lab, &provision).ok();
}

#[test]
fn a_call_in_a_sandbox_carries_a_typed_header_and_never_the_hosts_own() {
    let lab = lab_with_keys();
    openshell(&lab, "cat");
    let call = format!("call {READ} --sandbox a --unsigned --mcp-url {SERVER} --openshell ./openshell");
    for flags in ["", "--authorization typed-placeholder"] {
        lab.agent(&format!("{call} {flags}")).env("TENUO_MCP_AUTHORIZATION", "host-secret").run();
    }
    let crossed = fs::read_to_string(lab.path("crossed")).unwrap();
    assert!(crossed.contains("typed-placeholder") && !crossed.contains("host-secret"), "{crossed}");
}

#[test]
fn no_command_replaces_a_key() {
    let lab = lab_with_keys();
    let before = fs::read(lab.path("issuer.key")).unwrap();
    lab.agent("keygen --out issuer.key").run().expect_status(2);
    lab.agent("keygen --out new.key --public-out issuer.key").run().expect_status(2);
    lab.agent(&format!("warrant issue --holder bob.pub {DEMO_GRANT} --out issuer.key"))
        .run()
        .expect_status(2);
    nix::unistd::mkfifo(&lab.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    std::os::unix::fs::symlink(lab.write("empty", ""), lab.path("link")).unwrap();
    for (out, status) in [("issuer.key", 2), ("pipe", 2), ("link", 2), ("proof.json", 1), ("proof.json", 1)] {
        lab.agent(&format!("prove box --out {out}")).run().expect_status(status);
    }
    assert!(fs::read(lab.path("issuer.key")).unwrap() == before && !lab.path("new.key").exists());
}

#[test]
fn a_link_stands_in_for_tenuo_openshells_agent() {
    let lab = lab_with_keys();
    openshell(&lab, "cat");
    std::os::unix::fs::symlink(tools::agent(), lab.path("tenuo-openshell-agent")).unwrap();
    operate(&lab, &format!("provision --sandbox a {DEMO_GRANT} --sandbox-agent ./tenuo-openshell-agent"))
        .ok();
    assert!(fs::read_to_string(lab.path("crossed")).unwrap().starts_with("./tenuo-openshell-agent keygen\n"));
}
