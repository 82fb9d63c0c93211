//! Official MCP clients in an embedded sandbox: signing proxy, supervisor, middleware, then the server.

use rmcp::model::{CallToolRequestParams, ClientCapabilities, ClientConfig, Implementation, ProtocolVersion};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::{ClientLifecycleMode, ClientServiceExt, ServiceError};
use serde_json::json;
use tenuo_agent::sys::netns::NetNs;

use super::*;

const PROXY: &str = "http://127.0.0.1:7415/mcp";
const UPSTREAM: &str = "http://192.0.2.10:8931/mcp";
const REVISIONS: [&str; 4] = ["2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"];

const POLICY: &str = "\
version: 1
filesystem_policy: {read_only: [/usr, /lib, /etc], read_write: [/tmp]}
network_policies:
  mcp:
    binaries: [{path: '/**/tenuo-agent'}]
    endpoints:
      - host: 192.0.2.10
        port: 8931
        protocol: mcp
        enforcement: enforce
        mcp: {allow_all_known_mcp_methods: true}
        deny_rules: [{method: tools/call, tool: shell}]
";

/// The trust policy leaves `follow` out, and OpenShell's forbids `shell`, so those pass the local check only.
const CAPABILITIES: &str = r#"{"echo":{},"greet":{},"follow":{},"shell":{},"restart_service":{},
    "read_logs":{"service":"payments","environment":{"one_of":["staging","dev"]}}}"#;

struct Stack {
    _processes: Vec<Background>,
    lab: Lab,
}

impl Stack {
    /// Starts the sandboxes, each running a signing proxy, and gives the first one a warrant.
    fn start(sandboxes: &[&str], forward_proof: &str) -> Self {
        let lab = lab_with_keys();
        lab.command("ip").args(["address", "add", "192.0.2.10/32", "dev", "lo"]).run().ok();
        let root = std::fs::read_to_string(lab.path("issuer.pub")).unwrap();
        let checks =
            if forward_proof == "preserve" { format!("--trusted-root {root}") } else { String::new() };
        let mut processes = vec![mcp_server(&lab, &format!("--host 192.0.2.10 {checks}"))];

        for id in sandboxes {
            let destination = format!("--mcp {UPSTREAM} --tools echo,greet,shell,read_logs,restart_service");
            let trust =
                format!("--sandbox-id {id} --trusted-root issuer.pub --forward-proof {forward_proof}");
            lab.agent(&format!("policy add --policy trust.json {trust} {destination}")).run().ok();
        }
        let mut trust: Value =
            serde_json::from_slice(&std::fs::read(lab.path("trust.json")).unwrap()).unwrap();
        trust["sandboxes"][sandboxes[0]]["mcp"] = json!({"allow_client_responses": true});
        lab.write("trust.json", trust.to_string());
        let mut middleware = lab.agent("serve --policy trust.json --insecure-dev").start();
        middleware.wait_for("listening");
        processes.push(middleware);

        let block = lab.agent("register --only sandbox --mcp-host 192.0.2.10").run().ok().stdout;
        lab.write("policy.yaml", format!("{POLICY}{block}"));
        for id in sandboxes {
            let flags = "--policy policy.yaml --middleware tenuo/authorization=http://127.0.0.1:50051";
            let proxy = format!("tenuo-agent holder proxy --upstream {UPSTREAM}");
            let mut sandbox = lab.agent(&format!("exec --sandbox-id {id} {flags} -- {proxy}")).start();
            sandbox.wait_for("signing proxy listening");
            processes.push(sandbox);
        }
        lab.write("capabilities.json", CAPABILITIES);
        let grant = "--capabilities @capabilities.json --require-approval restart_service --approver ann.pub";
        lab.agent(&format!("provision --sandbox {} --issuer-key issuer.key {grant}", sandboxes[0]))
            .run()
            .ok();
        processes.reverse();
        Self { _processes: processes, lab }
    }

    /// Runs a client of the host's in a sandbox's network.
    fn inside<T: Send>(&self, id: &str, client: impl FnOnce() -> T + Send) -> T {
        let sandbox =
            tenuo_agent::sandbox::find(&self.lab.state_dir(), &id.parse().unwrap()).unwrap().unwrap();
        NetNs::of_process(sandbox.pid).unwrap().run(client).unwrap()
    }

    fn call(&self, sandbox: &str, call: &str) -> Ran {
        self.lab.agent(&format!("call --sandbox {sandbox} {call} --format json")).run()
    }
}

/// Each kind of refusal, and then a call that shows the session to be alive and the arguments intact.
fn calls() -> Value {
    json!([
        ["read_logs", {"service": "identity", "environment": "production"}],
        ["restart_service", {"service": "payments", "environment": "staging", "replicas": 3}],
        ["follow", {"until": "."}],
        ["shell", {}],
        ["echo", {"value": {"revision": "REVISION", "id": 9_007_199_254_740_993_i64, "f": 0.1, "none": null, "s": "日本語 🦀"}}],
    ])
}

#[track_caller]
fn check_answers(revision: &str, answers: &[Value]) {
    let refusals: Vec<_> =
        answers[..4].iter().map(|it| json!([it["code"], it["data"]["tenuo"]["code"]])).collect();
    let expected = json!([
        [-32001, "constraint-violation"],
        [-32002, "approval-required"],
        [-32001, "tenuo_destination_denied"],
        [-32001, "policy_denied"],
    ]);
    assert_eq!(json!(refusals), expected, "{revision}: {answers:?}");
    let mut sent = calls()[4][1]["value"].take();
    sent["revision"] = revision.into();
    let echoed = answers[4]["text"].as_str().unwrap_or_else(|| panic!("{revision}: {answers:?}"));
    assert_eq!(serde_json::from_str::<Value>(echoed).unwrap(), sent);
}

#[track_caller]
fn check_served(lab: &Lab, sessions: usize) {
    let served = served(lab);
    assert_eq!(served.len(), sessions);
    assert!(served.iter().all(|call| call["tool"] == "echo" && !call["meta"].to_string().contains("tenuo")));
}

fn python_client(environment: &str, revisions: &[&str]) {
    let stack = Stack::start(&["a"], "strip");
    let mut calls = calls();
    calls.as_array_mut().unwrap().push(json!(["greet", {"greeting": "REVISION"}]));
    let mut client = python(&stack.lab, environment, "mcp_client.py");
    client.arg(PROXY).arg(calls.to_string()).args(revisions);
    let sessions = stack.inside("a", || client.run()).ok().json_lines();
    assert_eq!(sessions.iter().map(|it| it["revision"].as_str().unwrap()).collect::<Vec<_>>(), revisions);
    for (session, revision) in sessions.iter().zip(revisions) {
        check_answers(revision, session["answers"].as_array().unwrap());
        // Servers can ask the user from 2025-06-18 on.
        if *revision > REVISIONS[0] {
            assert_eq!(session["answers"][5], json!({"text": format!("{revision} Ann")}));
        }
        assert_eq!(session["tools"], 5);
    }
    check_served(&stack.lab, revisions.len());
}

#[test]
fn the_python_client_1_works_unchanged() {
    python_client("mcp1", &REVISIONS[..3]);
}

#[test]
fn the_python_client_2_works_unchanged() {
    python_client("current", &REVISIONS);
}

#[test]
fn the_rust_client_works_unchanged() {
    let stack = Stack::start(&["a"], "strip");
    stack.inside("a", || {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        for revision in REVISIONS {
            check_answers(revision, &runtime.block_on(rust_session(revision)));
        }
    });
    check_served(&stack.lab, REVISIONS.len());
}

async fn rust_session(revision: &str) -> Vec<Value> {
    let version: ProtocolVersion = serde_json::from_value(revision.into()).unwrap();
    let lifecycle = match revision {
        "2026-07-28" => ClientLifecycleMode::Discover { preferred_versions: vec![version.clone()] },
        _ => ClientLifecycleMode::Initialize,
    };
    let config = ClientConfig::new(ClientCapabilities::default(), Implementation::new("rmcp", "3"));
    let transport = StreamableHttpClientTransport::from_uri(PROXY);
    let client = config
        .with_protocol_version(version.clone())
        .serve_with_lifecycle(transport, lifecycle)
        .await
        .unwrap();
    assert_eq!(client.peer_info().unwrap().protocol_version, version);
    assert_eq!(client.list_all_tools().await.unwrap().len(), 5);

    let calls: Vec<(String, _)> =
        serde_json::from_str(&calls().to_string().replace("REVISION", revision)).unwrap();
    let mut answers = Vec::new();
    for (tool, arguments) in calls {
        answers.push(
            match client.call_tool(CallToolRequestParams::new(tool).with_arguments(arguments)).await {
                Ok(result) => json!(result.content[0]),
                Err(ServiceError::McpError(refusal)) => json!(refusal),
                Err(error) => panic!("{revision}: {error}"),
            },
        );
    }
    client.cancel().await.unwrap();
    answers
}

#[test]
fn a_server_and_a_worker_on_tenuos_python_package_accept_a_delegated_chain() {
    let stack = Stack::start(&["a", "b"], "preserve");
    let narrower = r#"--capabilities {"read_logs":{"environment":"staging"}} --terminal"#;
    stack.lab.agent(&format!("delegate --from-sandbox a --to-sandbox b {narrower}")).run().ok();
    let report = stack.call("b", READ).ok().json();
    let worker: Value = serde_json::from_str(report["message"].as_str().unwrap()).unwrap();
    assert_eq!(worker["result"]["output"], "the worker read payments in staging", "{worker}");

    let wider = format!("{} --no-local-check --mcp-url {UPSTREAM}", READ.replace("staging", "dev"));
    assert_eq!(outcome(&stack.call("b", &wider)), "denied middleware tenuo_constraint_denied");

    // With no middleware in the way, the server is seen to make a check of its own.
    let direct = |call: &str| {
        outcome(&stack.lab.agent(&format!("call {call} --mcp-url {UPSTREAM} --format json")).run())
    };
    install(&stack.lab, &DEMO_GRANT.replace("issuer.key", "bob.key"));
    assert_eq!(direct(READ), "failed");
    install(&stack.lab, DEMO_GRANT);
    assert_eq!(direct(READ), "allowed");
}

#[test]
fn call_shows_the_middlewares_own_denials() {
    let stack = Stack::start(&["a"], "strip");
    let call =
        |call: &str, flag: &str| outcome(&stack.call("a", &format!("{call} {flag} --mcp-url {UPSTREAM}")));
    assert_eq!(call(READ, "--unsigned"), "denied middleware tenuo_missing_warrant");
    assert_eq!(call(RESTART, "--no-local-check"), "denied middleware tenuo_approval_required");
    assert_eq!(call(RESTART, "--via-proxy"), "held holder approval-required");
    stack.lab.agent(&format!("approve --sandbox a {AS_ANN}")).run().ok();
    // A denial for another reason leaves the approval for the next try.
    let astray = stack.call("a", &format!("{RESTART} --mcp-url {UPSTREAM}/other"));
    assert_eq!(outcome(&astray), "denied middleware tenuo_destination_denied");
    assert_eq!(call(RESTART, "--via-proxy"), "allowed");
    assert_eq!(
        call(&RESTART.replace('3', "4"), "--resend-approvals"),
        "denied middleware tenuo_invalid_authority"
    );
    assert_eq!(call(RESTART, "--resend-approvals"), "denied middleware tenuo_approval_replayed");
    assert_eq!(served(&stack.lab).len(), 1);
}
