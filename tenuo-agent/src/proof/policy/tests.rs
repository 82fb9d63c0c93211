use super::Cause::*;
use super::*;
use crate::proof::Verdict::{Closed, Open, Unknown};

/// Line 5 is the protected endpoint, 6 a second one, 10 our middleware entry and 11 a second one.
const POLICY: &str = "\
version: 1
network_policies:
  mcp:
    endpoints:
      - {host: MCP.corp.test, port: 443, protocol: mcp, enforcement: enforce}
      # endpoint
    binaries: [{path: /usr/bin/curl}]
network_middlewares:
  # Ours.
  tenuo: {middleware: tenuo/authorization, order: 10, endpoints: {include: [mcp.corp.test]}}
  # entry
";

/// Causes with their lines.
type Found = &'static [(Cause, u32)];

fn with_endpoint(fields: &str) -> String {
    POLICY.replace("# endpoint", &format!("- {{protocol: rest, enforcement: enforce, port: 443, {fields}}}"))
}

fn ask(policy: &str, strict: bool) -> Audit {
    let question =
        Question { strict, ..Question::new([Protected::new("mcp.corp.test", Some(443), Some("/mcp"))]) };
    let known =
        [("mcp.corp.test", "10.0.0.5"), ("alias.corp.test", "10.0.0.5"), ("git.corp.test", "10.0.1.9")];
    let addresses = known.map(|(name, ip)| (name.to_owned(), [ip.parse().unwrap()].into()));
    audit(&Policy::parse(policy).unwrap(), &question, |_| addresses.into())
}

#[test]
fn each_way_around_the_middleware_is_found_with_its_line() {
    let fail_open = POLICY.replace("order: 10", "on_error: fail_open");
    let include = |policy: String, hosts| policy.replace("include: [mcp.corp.test]", hosts);
    let entry = |fields| POLICY.replace("# entry", &format!("other: {{middleware: x, {fields}}}"));
    let staged = |host: &str, order: u8| {
        let other = format!("other: {{middleware: x, order: {order}, endpoints: {{include: [{host}]}}}}");
        let policy = with_endpoint(&format!("host: {host}"));
        policy.replace("[mcp.corp.test]", &format!("[mcp.corp.test, {host}]")).replace("# entry", &other)
    };
    #[rustfmt::skip]
    let cases: Vec<(String, Verdict, Found)> = vec![
        (POLICY.into(), Closed, &[]),
        (include(POLICY.into(), "include: [other.test]"), Open, &[(NotSelected, 5)]),
        (POLICY.replace("tenuo/authorization", "other"), Open, &[(NotSelected, 5)]),
        (include(POLICY.into(), "include: ['**'], exclude: ['*.corp.test']"), Open, &[(Excluded, 10)]),
        (with_endpoint("host: alias.corp.test"), Open, &[(OtherName, 6)]),
        (with_endpoint("host: mcp.corp.test."), Open, &[(OtherName, 6)]),
        (include(with_endpoint("host: alias.corp.test"), "include: ['*.corp.test']"), Closed, &[]),
        (with_endpoint("host: 10.0.0.5"), Open, &[(IpLiteral, 6)]),
        (with_endpoint("host: '0x0a000005'"), Open, &[(IpLiteral, 6)]),
        (with_endpoint("host: '::ffff:10.0.0.5'"), Open, &[(IpLiteral, 6)]),
        (with_endpoint("host: '*.0.0.5'"), Open, &[(IpLiteral, 6)]),
        (with_endpoint("host: 10.0.0.6"), Closed, &[]),
        (with_endpoint("host: 10.0.0.5, ports: [22]"), Closed, &[]),
        (with_endpoint("host: git.corp.test"), Closed, &[]),
        (with_endpoint("host: lost.corp.test"), Unknown, &[(Unresolved, 6)]),
        (with_endpoint("allowed_ips: [10.0.0.0/24]"), Open, &[(AllowedIps, 6)]),
        (include(with_endpoint("allowed_ips: [10.0.0.5]"), "include: [mcp.corp.test, 10.0.0.5]"), Open, &[(AllowedIps, 6)]),
        (include(with_endpoint("allowed_ips: [10.0.0.5]"), "include: ['**']"), Unknown, &[(AllowedIps, 6)]),
        (with_endpoint("allowed_ips: [10.0.1.0/24]"), Closed, &[]),
        (with_endpoint("host: '*.corp.test'"), Unknown, &[(Wildcard, 6)]),
        (with_endpoint("host: '*.cdn.test', allowed_ips: [10.0.1.0/24]"), Closed, &[]),
        (include(with_endpoint("host: '*.corp.test'"), "include: ['**.test']"), Closed, &[]),
        (include(with_endpoint("host: '**.corp.test'"), "include: ['*.corp.test']"), Unknown, &[(Wildcard, 6)]),
        (include(with_endpoint("host: '*.corp.test'"), "include: ['**'], exclude: [x.corp.test]"), Unknown, &[(Wildcard, 6)]),
        (fail_open.clone(), Open, &[(FailOpen, 10)]),
        (fail_open.replace("protocol: mcp", "tls: skip"), Open, &[(TlsSkip, 5), (FailOpen, 10)]),
        (fail_open.replace("protocol: mcp", "protocol: tcp"), Open, &[(RawTcp, 5), (FailOpen, 10)]),
        (fail_open.replace("protocol: mcp, ", ""), Open, &[(RawTcp, 5), (FailOpen, 10)]),
        (fail_open.replace("protocol: mcp", "protocol: websocket"), Open, &[(Websocket, 5), (FailOpen, 10)]),
        (POLICY.replace("protocol: mcp", "tls: skip"), Unknown, &[(TlsSkip, 5)]),
        (POLICY.replace("protocol: mcp", "protocol: tcp"), Unknown, &[(RawTcp, 5)]),
        (POLICY.replace("protocol: mcp", "protocol: websocket"), Unknown, &[(Websocket, 5)]),
        (POLICY.replace("protocol: mcp, ", ""), Closed, &[]),
        (entry("order: 20, endpoints: {include: ['**']}"), Open, &[(LaterStage, 11)]),
        (entry("order: 5, endpoints: {include: ['**']}"), Closed, &[]),
        (entry("order: 20, endpoints: {include: [git.corp.test]}"), Closed, &[]),
        (staged("mcp.corp.test.", 20), Open, &[(LaterStage, 11)]),
        (staged("mcp.corp.test.", 5), Closed, &[]),
        (staged("alias.corp.test", 20), Closed, &[]),
        (with_endpoint("host: git.corp.test, via: tunnel"), Unknown, &[(NotUnderstood, 6)]),
        (POLICY.replace("protocol: mcp", "protocol: grpc"), Unknown, &[(NotUnderstood, 5)]),
        (format!("{POLICY}cedar_policy: permit"), Unknown, &[(NotUnderstood, 12)]),
        (format!("{POLICY}process: {{nice: 5}}"), Closed, &[]),
        (with_endpoint("host: 10.0.0.5").replace("{path: /usr/bin/curl}", ""), Unknown, &[(IpLiteral, 6)]),
    ];
    for (policy, verdict, expected) in cases {
        let audit = ask(&policy, false);
        let found: Vec<_> = audit.findings.iter().map(|it| (it.cause, it.line.unwrap())).collect();
        assert_eq!((audit.verdict, &found[..]), (verdict, expected), "{policy}\n{audit}");
        assert!(audit.findings.iter().all(|it| it.verdict != Open || it.request.is_some()));
        assert_eq!(serde_json::from_value::<Audit>(serde_json::json!(audit)).unwrap(), audit);
    }
}

#[test]
fn the_example_is_a_request_that_the_endpoint_allows() {
    for (fields, request) in [
        ("access: read-write", "POST https://10.0.0.5:443/mcp (tools/call)"),
        ("access: read-only", "GET https://10.0.0.5:443/mcp"),
        ("rules: [{allow: {method: PUT, path: '/v1/**'}}]", "PUT https://10.0.0.5:443/v1/x"),
    ] {
        let audit = ask(&with_endpoint(&format!("host: 10.0.0.5, {fields}")), false);
        assert_eq!(audit.findings[0].request, Some(format!("{request} from /usr/bin/curl")));
    }
}

#[test]
fn paths_to_other_hosts_are_listed_and_fail_only_a_strict_audit() {
    let policy = with_endpoint("host: git.corp.test");
    let (lenient, strict) = (ask(&policy, false), ask(&policy, true));
    assert_eq!((lenient.verdict, strict.verdict, ask(POLICY, true).verdict), (Closed, Open, Closed));
    assert_eq!((lenient.other_paths[0].line, &*lenient.other_paths[0].host), (6, "git.corp.test"));
}

#[test]
fn the_usual_mistakes_are_warned_of() {
    let policy = POLICY
        .replace("protocol: mcp, ", "")
        .replace("# endpoint", "- {host: git.corp.test, port: 443, protocol: rest, access: full}")
        .replace("/usr/bin/curl", "'/**'");
    let warned: Vec<_> = ask(&policy, false).warnings.iter().map(|it| (it.mistake, it.line)).collect();
    let expected = [
        (Mistake::NoProtocol, 5),
        (Mistake::FullAccess, 6),
        (Mistake::AuditOnly, 6),
        (Mistake::AnyBinary, 7),
    ];
    assert_eq!(warned, expected);
    assert_eq!(ask(POLICY, false).warnings, []);
}

#[test]
fn what_did_not_resolve_is_never_called_closed() {
    let blind = |policy: &str, host| {
        let question = Question::new([Protected::new(host, Some(443), None)]);
        audit(&Policy::parse(policy).unwrap(), &question, |_| Addresses::new()).verdict
    };
    assert_eq!(blind(POLICY, "mcp.corp.test"), Closed);
    assert_eq!(blind(&with_endpoint("host: 10.0.0.5"), "mcp.corp.test"), Unknown);
    assert_eq!(blind(&with_endpoint("allowed_ips: [10.0.0.0/8]"), "mcp.corp.test"), Unknown);
    let on_host = with_endpoint("host: host.docker.internal")
        .replace("MCP", "mcp")
        .replace("mcp.corp.test", "host.openshell.internal");
    assert_eq!(blind(&on_host, "host.openshell.internal"), Open);
    assert_eq!(
        audit(&Policy::parse(POLICY).unwrap(), &Question::new([]), |_| Addresses::new()).verdict,
        Unknown
    );
}
