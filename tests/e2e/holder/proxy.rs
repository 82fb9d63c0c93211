//! The signing proxy and `call`, straight in front of a server.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;
use tenuo_tests::{Background, Lab, Run, tools};

use super::*;

fn proxy(lab: &Lab) -> Background {
    let mut proxy = lab.agent(&format!("holder proxy --upstream {SERVER}")).start();
    proxy.wait_for("listening");
    proxy
}

fn curl(lab: &Lab, body: &str) -> Command {
    let mut curl = lab.command("curl");
    curl.args(["-sSN", "-w", "\nHTTP %{http_code}", "http://127.0.0.1:7415/mcp", "--data-binary", body]);
    curl.args(["-H", "content-type: application/json", "-H", "accept: application/json, text/event-stream"]);
    curl
}

#[test]
fn the_holder_runs_in_an_image_that_holds_nothing_else() {
    let lab = lab_with_keys();
    let _server = mcp_server(&lab, "");
    fs::create_dir(lab.path("image")).unwrap();
    tools::copy_program(tools::agent(), lab.path("image/tenuo-agent"));
    let inside = |arguments: &str| {
        let mut chroot = lab.command("chroot");
        chroot.env("HOME", "/").args(["image", "/tenuo-agent"]).args(arguments.split_whitespace());
        chroot
    };

    let mut proxy = inside(&format!("holder proxy --upstream {SERVER}")).start();
    proxy.wait_for("listening");
    let call = |call: &str| outcome(&inside(&format!("call {call} --format json")).run());
    assert_eq!(call(READ), "denied holder authority-missing");

    let key = inside("holder keygen").run().ok().stdout;
    let warrant = lab.agent(&format!("warrant issue --holder {key} {DEMO_GRANT}")).run().ok().stdout;
    inside(&format!("holder install-warrant {warrant}")).run().ok();
    assert_eq!(inside("holder status --format json").run().ok().json()["valid"], true);
    assert_eq!(call(READ), "allowed");

    assert_eq!(call(RESTART), "held holder approval-required");
    lab.write("pending.json", inside("holder pending --json").run().ok().stdout);
    let approval = lab.agent(&format!("approve --pending pending.json {AS_ANN}")).run().ok().stdout;
    inside(&format!("holder install-approval {approval}")).run().ok();
    assert_eq!([call(RESTART), call(RESTART)], ["allowed", "held holder approval-required"]);
    inside(&format!("holder delegate --child-pub {key} --tools read_logs")).run().ok();

    assert_eq!(served(&lab).iter().map(|call| &call["meta"]).collect::<Vec<_>>(), [&json!(["tenuo"]); 2]);
    proxy.signal(Signal::SIGTERM);
    assert_eq!(proxy.wait(), Some(0));
}

#[test]
fn events_arrive_before_the_response_ends() {
    let lab = lab_with_keys();
    install(&lab, r#"--issuer-key issuer.key --capabilities {"follow":{}}"#);
    let (_server, _proxy) = (mcp_server(&lab, ""), proxy(&lab));
    let meta = json!({
        "progressToken": 1,
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    });
    let params = json!({"name": "follow", "arguments": {"until": "stop"}, "_meta": meta});
    let body = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
    let headers = ["mcp-protocol-version: 2026-07-28", "mcp-method: tools/call", "mcp-name: follow"];
    let mut client =
        curl(&lab, &body.to_string()).args(headers.iter().flat_map(|header| ["-H", header])).start();

    assert!(!client.wait_for("started").output().contains("finished"));
    lab.write("stop", "");
    client.wait_for("finished");
}

#[test]
fn an_approval_outlasts_a_server_that_is_down() {
    let lab = lab_with_keys();
    install(&lab, DEMO_GRANT);
    let restart = || lab.agent(&format!("call {RESTART} --mcp-url {SERVER}")).run();
    assert!(restart().expect_status(1).stdout.starts_with("held "));
    approve(&lab);
    assert!(restart().expect_status(3).stdout.starts_with("unknown "));
    let _server = mcp_server(&lab, "");
    assert_eq!(restart().ok().stdout, "allowed  restart_service: restarted payments with 3 replicas\n");
}

#[test]
fn the_proxy_refuses_web_pages_other_addresses_and_what_it_cannot_read() {
    let lab = lab_with_keys();
    let exposed = lab.agent(&format!("holder proxy --upstream {SERVER} --listen 0.0.0.0:7415")).run();
    assert!(exposed.expect_status(2).stderr.contains("loopback"));

    let _proxy = proxy(&lab);
    let ping = r#"{"jsonrpc":"2.0","id":7,"method":"ping"}"#;
    lab.write("large", vec![b' '; (4 << 20) + 1]);
    for (body, header, status, says) in [
        (ping, "origin: http://localhost:3000", 502, "upstream-unreachable"),
        (ping, "origin: https://pages.example", 403, "loopback"),
        (ping, "origin: null", 403, "loopback"),
        (ping, "host: rebound.example:7415", 403, "loopback"),
        (&format!("[{ping}]"), "a: b", 400, "batches"),
        (&ping.replace('}', r#","a":1,"a":2}"#), "a: b", 200, r#""id":7,"error""#),
        ("@large", "a: b", 413, "4 MiB"),
    ] {
        let answer = curl(&lab, body).args(["-H", header]).run().stdout;
        assert!(answer.contains(says) && answer.ends_with(&format!("HTTP {status}")), "{header}: {answer}");
    }
}

#[test]
fn sign_adds_the_proof_and_keeps_every_other_byte() {
    let lab = lab_with_keys();
    install(&lab, r#"--issuer-key issuer.key --capabilities {"echo":{}}"#);
    let sign =
        |body: &str| lab.agent("holder sign").stdin(fs::File::open(lab.write("body", body)).unwrap()).run();
    let start = r#"{"id":1, "jsonrpc":"2.0","method":"tools/call","params":{"name":"echo","arguments":{"n":1.50,"s":"\u00e9"}"#;
    let signed = sign(&format!("{start}}}}}")).ok();
    assert!(
        signed.stdout.starts_with(start) && signed.json()["params"]["_meta"]["tenuo"].is_object(),
        "{signed}"
    );

    let refused = sign(&format!("{start}}}}}").replace("1.50", "18446744073709551617")).expect_status(1);
    assert_eq!(refused.json()["error"]["data"]["tenuo"]["code"], "arguments-rejected");
}
