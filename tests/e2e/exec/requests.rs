//! What the proxy does to each request.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tenuo_tests::Run;

use super::{Host, assert_has};

const API: &str = "host: api.example.com, ports: [80, 443], protocol: rest";

/// Sends bytes to the proxy, and gives all that it answers.
fn raw(host: &Host, request: &str) -> String {
    let script = "import socket, sys; s = socket.create_connection(('10.200.0.1', 3128)); s.sendall(sys.argv[1].encode()); \
                  print(s.makefile().read())";
    host.agent("exec --sandbox box -- python3 -c")
        .args([script, &request.replace('\n', "\r\n")])
        .run()
        .ok()
        .stdout
}

#[test]
fn a_denial_has_openshells_body_and_audit_only_records() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.allow(&format!(
        "{{{API}, enforcement: enforce, access: read-write, deny_rules: [{{method: PUT, path: /admin/**}}]}}, \
         {{host: github.com, port: 443, protocol: rest, access: read-only}}"
    ));
    let _sandbox = host.up("");
    let mut denial: Value = serde_json::from_str(
        &host.curl("--path-as-is -X PUT 'https://api.example.com/x/../admin/a?key=s3cret'"),
    )
    .unwrap();
    assert_eq!(denial.as_object_mut().unwrap().remove("rule_missing").unwrap()["type"], "rest_allow");
    let expected = json!({
        "error": "policy_denied", "policy": "api", "rule": "PUT /admin/a", "detail": "PUT /admin/a blocked by deny rule",
        "layer": "l7", "protocol": "rest", "method": "PUT", "path": "/admin/a", "host": "api.example.com", "port": 443,
        "binary": "/usr/bin/curl",
    });
    assert_eq!(denial, expected);
    assert_has(host.curl("--path-as-is -X PUT https://api.example.com/admin/../a"), r#""served": "PUT /a""#);
    assert_has(host.curl("-X DELETE https://github.com/a"), r#""served": "DELETE /a""#);
    host.event(&["DELETE", "github.com", "policy_denied"]);
    assert!(!host.agent("events --format json").run().stdout.contains("s3cret"));
}

#[test]
fn another_host_or_ambiguous_framing_is_refused() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.allow(&format!("{{{API}, access: full}}"));
    let _sandbox = host.up("");
    assert_has(host.curl("-H 'Host: github.com' https://api.example.com/"), "policy_denied");
    assert_has(host.curl("--request-target https://github.com/ https://api.example.com/"), "policy_denied");
    let post = |headers: &str| {
        let start = "POST http://api.example.com/ HTTP/1.1\nHost: api.example.com\nConnection: close";
        raw(&host, &format!("{start}\n{headers}\n\n1\na\n0\n\n"))
    };
    for headers in [
        "Content-Length: 3\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\nContent-Length: 3",
        "Content-Length: 3\nContent-Length: 4",
        "Transfer-Encoding: gzip, chunked",
        "Transfer-Encoding : chunked",
        "Content-Length: +3",
        "Host: github.com",
    ] {
        assert_has(post(headers), "400 Bad Request");
    }
    assert!(host.served().is_empty());
    assert_has(post("Transfer-Encoding: chunked"), r#""length": 1,"#);
}

#[test]
fn large_bodies_and_events_stream() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.allow(&format!("{{{API}, access: full}}"));
    let _sandbox = host.up("");
    let keeper = host.running().unwrap().keeper_pid.cast_signed();
    let peak_kib = || {
        let all = procfs::process::all_processes().unwrap().filter_map(|process| process.ok()?.status().ok());
        all.filter(|status| status.ppid == keeper).filter_map(|status| status.vmhwm).max().unwrap()
    };
    host.curl("https://api.example.com/");
    let before = peak_kib();
    let round_trip =
        "curl -sS https://api.example.com/blocks/1024 | curl -sS -T - https://api.example.com/up";
    assert_has(host.enter(round_trip).run().ok(), &format!(r#""length": {}"#, 64 << 20));
    assert!(peak_kib() < before + (16 << 10), "{before} KiB became {}", peak_kib());

    let mut listener = host.enter("curl -sSN https://api.example.com/events").start();
    listener.wait_for("data: first");
    host.write("go", "");
    listener.wait_for("data: second");
}

#[test]
fn a_websocket_is_relayed_where_its_upgrade_is_allowed() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.allow(&format!("{{{API}, access: read-only}}, {{host: github.com, port: 80, protocol: mcp, rules: [{{allow: {{method: ping}}}}]}}"));
    let _sandbox = host.up("");
    let upgrade = |name| {
        raw(
            &host,
            &format!(
                "GET http://{name}/ HTTP/1.1\nHost: {name}\nConnection: Upgrade\nUpgrade: websocket\nAccept: text/event-stream\n\nframe\n"
            ),
        )
    };
    assert_has(upgrade("api.example.com"), "FRAME");
    assert_has(upgrade("github.com"), "policy_denied");
}

#[test]
fn a_placeholder_is_replaced_only_on_the_way_to_its_endpoint() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.write("token", "\u{feff}s3/cret\r\n");
    host.allow(&format!(
        "{{{API}, access: full, path: /v1/**, credential_binding: {{provider: api}}}}, {{{API}, access: full}}, {{host: github.com, port: 443}}"
    ));
    let _sandbox = host.up("--credential api:TOKEN=../token");
    let everything = host.enter("env; cat /proc/*/environ /proc/*/cmdline /run/tenuo/*.pem").run();
    assert!(
        everything.stdout.contains("TOKEN=openshell:resolve:env:TOKEN")
            && !everything.stdout.contains("s3/cret")
    );

    host.curl(r#"-H "X-Key: a $TOKEN b" -u "me:$TOKEN" --get --data-urlencode "k=$TOKEN" "https://api.example.com/v1/$TOKEN""#);
    let served = &host.served()[0];
    assert_eq!(served["served"], "GET /v1/s3%2Fcret?k=s3%2Fcret");
    assert_eq!(served["headers"]["x-key"], "a s3/cret b");
    assert_eq!(served["headers"]["authorization"], format!("Basic {}", BASE64_STANDARD.encode("me:s3/cret")));
    for elsewhere in ["api.example.com/v2/a", "api.example.com/v1/../v2", "github.com/v1/a"] {
        assert_has(
            host.curl(&format!(r#"--path-as-is -H "X-Key: $TOKEN" https://{elsewhere}"#)),
            "credential_endpoint_mismatch",
        );
    }
    assert_eq!(host.served().len(), 1);
    host.event(&["github.com", "credential_endpoint_mismatch"]);
    assert!(!host.agent("events --format json").run().stdout.contains("cret"));
}

#[test]
fn a_credential_goes_without_tls_only_if_the_operator_says_so() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.write("token", "s3cret");
    host.allow(&format!("{{{API}, access: full, credential_binding: {{provider: api}}}}"));
    let send = |flags: &str, to: &str| {
        host.sh(
            &format!("--credential api:TOKEN=../token {flags}"),
            &format!(r#"curl -sS -H "X-Key: $TOKEN" {to}"#),
        )
    };
    for to in ["http://api.example.com:443/", "-p http://api.example.com:443/", "http://api.example.com/"] {
        assert_has(send("", to), "--allow-http-credential api");
    }
    assert!(host.served().is_empty());
    assert_has(send("--allow-http-credential api", "http://api.example.com/"), "s3cret");
    assert_has(send("--allow-http-credential apu", "").expect_status(2), "apu");
}

#[test]
fn a_path_arrives_as_it_was_asked_for_or_not_at_all() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.allow(&format!(
        "{{{API}, access: full, enforcement: enforce, deny_rules: [{{method: GET, path: /c+d}}]}}"
    ));
    let _sandbox = host.up("");
    assert_has(host.curl("-X DELETE https://api.example.com/files/a%3Bb"), "bad_request");
    assert_has(host.curl("https://api.example.com/c%2Bd"), "policy_denied");
    assert!(host.served().is_empty());
    assert_has(host.curl("https://api.example.com/a%2Bb+c"), r#""GET /a%2Bb+c""#);
}
