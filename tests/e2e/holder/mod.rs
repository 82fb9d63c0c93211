//! The holder, the signing proxy and the operator's commands.

mod clients;
mod operator;
mod proxy;
mod register;

use std::process::Command;

use serde_json::Value;
use tenuo_tests::{Background, Lab, Ran, Run, tools};

const SERVER: &str = "http://127.0.0.1:8931/mcp";
const READ: &str = "read_logs service=payments environment=staging";
const RESTART: &str = "restart_service service=payments environment=staging replicas=3";
const DEMO_GRANT: &str = "--issuer-key issuer.key --preset demo --approver ann.pub";
const AS_ANN: &str = "--approver-key ann.key --trusted-root issuer.pub --yes";

/// A lab with the key pairs `issuer`, `ann` and `bob`.
fn lab_with_keys() -> Lab {
    let lab = Lab::new();
    for name in ["issuer", "ann", "bob"] {
        lab.agent(&format!("keygen --out {name}.key --public-out {name}.pub")).run().ok();
    }
    lab
}

/// Gives a warrant to the holder in the lab's own home.
fn install(lab: &Lab, grant: &str) {
    let key = lab.agent("holder keygen").run().ok().stdout;
    lab.agent(&format!("warrant issue --holder {key} {grant} --out warrant")).run().ok();
    lab.agent("holder install-warrant warrant").run().ok();
}

/// Approves the call that waits in the lab's own home, by way of files.
fn approve(lab: &Lab) {
    lab.write("pending.json", lab.agent("holder pending --json").run().ok().stdout);
    let approval = lab.agent(&format!("approve --pending pending.json {AS_ANN}")).run().ok().stdout;
    lab.agent(&format!("holder install-approval {approval}")).run().ok();
}

fn python(lab: &Lab, environment: &str, script: &str) -> Command {
    let mut command = lab.command(tools::python(environment));
    command.arg(tools::repo("tests/python").join(script));
    command
}

fn mcp_server(lab: &Lab, arguments: &str) -> Background {
    let mut server =
        python(lab, "current", "mcp_server.py").arg("--port=8931").args(arguments.split_whitespace()).start();
    server.wait_for("Uvicorn running");
    server
}

/// The calls that the MCP server ran.
fn served(lab: &Lab) -> Vec<Value> {
    let log = std::fs::read_to_string(lab.path("calls.jsonl")).unwrap_or_default();
    log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The outcome of a `call --format json`, with who decided and their code.
fn outcome(ran: &Ran) -> String {
    let report = ran.json();
    ["outcome", "by", "code"].iter().filter_map(|key| report[key].as_str()).collect::<Vec<_>>().join(" ")
}
