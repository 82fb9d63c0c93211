//! Who may connect where.

use tenuo_tests::Run;

use super::{Host, PRIVATE, assert_has};

const SERVED: &str = r#""served""#;

#[test]
fn only_listed_hosts_and_ports_are_reached_and_only_through_the_proxy() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.allow("{host: api.example.com, ports: [80, 443]}");
    let _sandbox = host.up("");
    for allowed in
        ["http://api.example.com/", "https://API.example.com/", "--proxytunnel http://api.example.com/"]
    {
        assert_has(host.curl(allowed), SERVED);
    }
    assert_has(host.curl("http://api.example.com:8080/"), r#""error":"policy_denied""#);
    assert_has(host.curl("https://github.com/"), "403");
    assert!(!host.curl(&format!("--noproxy '*' http://{PRIVATE}/")).contains(SERVED));
    assert_eq!(host.served().len(), 3);
    host.event(&["ALLOWED", "GET", "https://api.example.com", "policy:api"]);
    host.event(&["DENIED", "/usr/bin/curl", "github.com:443", "policy_denied"]);
    host.event(&["DENIED", "/usr/bin/curl", &format!("{PRIVATE}:80"), "engine:ebpf"]);
}

#[test]
fn a_rule_covers_its_binary_by_any_name_and_what_that_starts() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.policy("network_policies: {api: {binaries: [{path: /usr/bin/python3}], endpoints: [{host: api.example.com, port: 80}]}}");
    let _sandbox = host.up("");
    assert_has(host.curl("http://api.example.com/"), "binary '/usr/bin/curl' not allowed in policy 'api'");
    assert_has(
        host.enter("python3 -c 'import os; os.system(\"curl -s http://api.example.com/\")'").run(),
        SERVED,
    );
}

#[test]
fn a_binary_that_changes_after_its_first_use_is_refused() {
    let host = Host::new();
    let _upstream = host.upstream();
    let tool = host.path("work/tool");
    host.policy(&format!("network_policies: {{api: {{binaries: [{{path: {tool:?}}}], endpoints: [{{host: api.example.com, port: 80}}]}}}}"));
    let _sandbox = host.up("");
    let after = |change: &str| host.enter(&format!("{change}; ./tool -s http://api.example.com/")).run().ok();
    assert_has(after("cp /usr/bin/curl tool"), SERVED);
    assert_has(after("rm tool; cp /usr/bin/curl tool"), SERVED);
    assert_has(after("echo >> tool"), "has changed since its first use");
}

#[test]
fn addresses_are_checked_after_the_name() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.allow(
        "{host: '*.example.com', port: 80}, {host: '*.example.com', port: 8080, allowed_ips: [10.77.0.0/24]}, \
         {host: local.example.com, port: 80}, {host: 0.0.0.0, port: 80}, {host: '::ffff:127.0.0.1', port: 80}",
    );
    let _sandbox = host.up("");
    for allowed in ["public.example.com", "api.example.com:8080"] {
        assert_has(host.curl(&format!("http://{allowed}/")), SERVED);
    }
    for refused in
        ["api.example.com", "public.example.com:8080", "local.example.com", "0.0.0.0", "[::ffff:127.0.0.1]"]
    {
        assert_has(host.curl(&format!("--noproxy '' 'http://{refused}/'")), "ssrf_denied");
    }
    assert_has(host.curl("http://unknown.invalid/"), "policy_denied");
    assert_eq!(host.served().len(), 2);
}

#[test]
fn other_protocols_pass_only_where_nothing_is_inspected() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.allow(
        "{host: api.example.com, port: 2525}, {host: github.com, port: 2525, protocol: rest, access: full}",
    );
    let _sandbox = host.up("");
    let talk = |name: &str, wait: &str| {
        let script = format!(
            "import socket; s = socket.create_connection(('10.200.0.1', 3128), 60); f = s.makefile('rb'); \
             s.send(b'CONNECT {name}:2525 HTTP/1.1\\n\\n'); list(iter(f.readline, b'\\r\\n')); \
             {wait}; s.send(b'quit now\\n'); print(f.readline())"
        );
        host.agent("exec --sandbox box -- python3 -c").arg(script).run().ok()
    };
    assert_has(talk("api.example.com", "print(f.readline())"), "220 hello\\n'\nb'QUIT NOW");
    assert_has(talk("github.com", "pass"), "400 Bad Request");
    host.event(&["DENIED", "github.com:2525", "bad_request"]);
}

#[test]
fn tls_is_terminated_unless_skipped_and_the_upstream_is_verified() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.allow("{host: api.example.com, port: 443}, {host: github.com, port: 443, tls: skip}, {host: uncertified.example.com, port: 443}");
    let _sandbox = host.up("");
    assert_has(host.curl("-v https://api.example.com/"), "issuer: CN=box");
    assert_has(host.curl("-v https://github.com/"), "issuer: CN=tenuo-agent gateway");
    assert_has(host.curl("--insecure https://uncertified.example.com/"), "invalid peer certificate");
    assert_eq!(host.served().len(), 2);
}

#[test]
fn a_server_without_tls_is_named_as_such() {
    use std::io::{Read, Write};
    let host = Host::new();
    host.allow("{host: api.example.com, port: 8931, protocol: rest, access: full}");
    let server = std::net::TcpListener::bind((PRIVATE, 8931)).unwrap();
    std::thread::spawn(move || {
        let mut stream = server.accept().unwrap().0;
        stream.read_exact(&mut [0]).unwrap();
        stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
        std::io::copy(&mut stream, &mut std::io::sink())
    });
    let ran = host.sh("", "curl -sS https://api.example.com:8931/");
    assert!(ran.stdout.contains("does not speak TLS"), "{ran}");
}
