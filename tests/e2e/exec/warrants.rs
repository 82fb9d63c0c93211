//! `--warrant`, and the proxy as a middleware's caller.

use std::fs;

use tenuo_tests::{Background, Run, tools};

use super::{Host, assert_has, rule};

const READ: &str = "read_logs service=payments environment=staging";

impl Host {
    /// The server behind https://ops.example.com/mcp.
    pub(super) fn mcp_server(&self) -> Background {
        let mut server = self
            .command(tools::python("current"))
            .arg(tools::repo("tests/python/mcp_server.py"))
            .arg("--port=8931")
            .start();
        server.wait_for("Uvicorn running");
        server
    }

    /// The calls that it ran.
    pub(super) fn calls(&self) -> Vec<String> {
        fs::read_to_string(self.path("calls.jsonl")).unwrap_or_default().lines().map(String::from).collect()
    }
}

#[test]
fn one_flag_gives_a_warrant_the_signing_proxy_and_a_middleware() {
    let host = Host::new();
    let _servers = (host.upstream(), host.mcp_server());
    let python = host.example("incident-response.yaml");
    let flag = format!("--warrant @{}", tools::repo("policies/incident-response.warrant.json").display());
    let calls = r#"[["read_logs", {"service": "payments", "environment": "staging"}], ["read_logs", {"service": "identity", "environment": "staging"}]]"#;
    let script = format!(
        "{python} {} $TENUO_MCP_URL '{calls}' 2025-11-25
         tenuo-agent call --unsigned {READ}; tenuo-agent call --no-local-check read_logs service=a environment=b
         curl -s 'https://metrics.example.com/api/v1/query_range?query=up'; curl -sS https://ops.example.com/mcp",
        tools::repo("tests/python/mcp_client.py").display()
    );
    let ran = host.sh(&flag, &script);
    for part in [
        "logs of payments in staging",
        "-32001",
        "tenuo_missing_warrant",
        "tenuo_constraint_denied",
        "query_range",
        "403",
    ] {
        assert_has(&ran, part);
    }
    assert_eq!(host.calls().len(), 1);
    let receipts = host
        .agent("receipts verify --format json --log state/exec/box/middleware/receipts/receipts.jsonl")
        .run()
        .ok()
        .json();
    assert_eq!((&receipts["allowed"], &receipts["denied"]), (&1.into(), &2.into()));

    let mut again = host.up(&format!("{flag} --idempotent read_logs"));
    host.agent(&format!("call --sandbox box {READ}")).run().ok();
    let status = host.enter("tenuo-agent holder status --format json").run().ok().json();
    let id = status["warrant_id"].as_str().unwrap();
    host.agent(&format!("revoke {id} --issuer-key state/issuer.key --policy state/exec/box/trust.json"))
        .run()
        .ok();
    tenuo_tests::eventually("the revocation", || {
        host.agent(&format!("call --sandbox box {READ}")).run().stdout.contains("tenuo_revoked").then_some(())
    });
    again.signal(nix::sys::signal::Signal::SIGTERM);
    again.wait();
}

#[test]
fn a_warrant_that_nothing_would_check_is_refused() {
    let host = Host::new();
    host.allow("{host: ops.example.com, port: 443, protocol: mcp, rules: [{allow: {method: tools/call}}]}");
    assert_has(
        host.sh(r#"--warrant {"read_logs":{}}"#, "true").expect_status(2),
        "nothing would check the warrant",
    );
}

#[test]
fn no_credential_leaves_unless_the_middleware_allows() {
    let host = Host::new();
    let _upstream = host.upstream();
    let endpoints = rule(
        "{host: api.example.com, port: 443, protocol: rest, access: full, credential_binding: {provider: api}}",
    );
    let policy = |on_error: &str| {
        let entry = format!(
            "{{middleware: tenuo/authorization, on_error: {on_error}, endpoints: {{include: ['*.example.com']}}}}"
        );
        host.policy(&format!("{endpoints}\nnetwork_middlewares: {{warrants: {entry}}}"));
    };
    host.write("token", "s3cret");
    host.agent("keygen --out issuer.key --public-out issuer.pub").run().ok();
    host.agent("policy add --policy trust.json --sandbox-id box --trusted-root issuer.pub --mcp https://api.example.com/mcp --tools a").run().ok();
    policy("fail_closed");
    let mut sandbox =
        host.up("--credential api:TOKEN=../token --middleware tenuo/authorization=http://127.0.0.1:50051");
    let post = |message: &str| {
        host.curl(&format!(
            r#"-H "X-Key: $TOKEN" --json '{{"jsonrpc":"2.0","id":1,{message}}}' https://api.example.com/mcp"#
        ))
    };
    let (ping, call) = (r#""method":"ping""#, r#""method":"tools/call","params":{"name":"a"}"#);
    assert_has(post(ping), "middleware_failed");
    sandbox.wait_for("is failing: no answer from http://127.0.0.1:50051: Connection refused");

    let mut middleware = host.agent("serve --insecure-dev --policy trust.json").start();
    middleware.wait_for("listening");
    assert_has(post(call), r#""reason_code":"tenuo_missing_warrant""#);
    sandbox.wait_for("works again");
    host.enter("head -c 300000 /dev/zero > big").run().ok();
    let big = "-H 'Transfer-Encoding: chunked' --data-binary @big https://api.example.com/mcp";
    assert_has(host.curl(big), "middleware_failed");
    assert!(host.served().is_empty());
    assert_has(post(ping), r#""x-key": "s3cret""#);

    policy("fail_open");
    sandbox.wait_for("applied");
    assert_has(host.curl(big), r#""length": 300000"#);
    assert_has(post(call), "middleware_denied");
}

#[test]
fn no_confined_process_has_a_copy_of_a_secret_key() {
    let host = Host::new();
    host.example("incident-response.yaml");
    let secrets = ["issuer.key", "gateway.key"].map(|name| {
        let key = tenuo_agent::keys::create_secret(&host.path(name), tenuo_agent::keys::Encoding::Hex);
        key.unwrap().secret_key_bytes()
    });
    // With --middleware, which --gateway-key needs, under another name, the sandbox still gets its own.
    let sandbox = host.up(
        r#"--warrant {"read_logs":{}} --issuer-key ../issuer.key --gateway-key ../gateway.key --middleware m=http://127.0.0.1:1"#,
    );
    let [issuer, gateway] = secrets.map(|secret| tenuo_tests::memory::holders(sandbox.pid(), &secret));
    assert_eq!((issuer, gateway), (vec![], vec![host.running().unwrap().keeper_pid]));
}
