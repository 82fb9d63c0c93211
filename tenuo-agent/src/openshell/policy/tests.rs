use super::*;

const POLICY: &str = "\
version: 1
process: {run_as_user: 1500}
network_policies:
  mcp:
    endpoints:
      - &base
        host: MCP.internal
        port: 443
        protocol: MCP
        allowed_ips: [10.0.0.5, 10.1.0.0/16]
        rules:
          - allow: {method: tools/call, tool: {any: [a, b]}}
      - <<: *base
        ports: [80, 81]
        tls: skip
      - *base
    binaries: [{path: /usr/bin/curl}]
network_middlewares:
  late: {middleware: b, order: 20, endpoints: {include: ['**'], exclude: [x.internal]}}
  tenuo: {middleware: a, order: 10, config: {n: 3}, endpoints: {include: ['*.internal']}}
";

#[test]
fn anchors_and_merges_keep_their_values_and_lines() {
    let policy = Policy::parse(POLICY).unwrap();
    assert_eq!(policy.unknown, []);
    assert_eq!(policy.process.as_ref().unwrap().run_as_user, "1500");
    let [first, merged, alias] = &policy.network_policies["mcp"].endpoints[..] else { panic!() };
    assert!(first.admits("mcp.INTERNAL", 443) && !first.admits("mcp.internal", 80));
    assert_eq!((&merged.protocol, &merged.tls, merged.ports()), (&Protocol::Mcp, &Tls::Skip, &[80, 81][..]));
    assert_eq!(merged.rules[0].allow.tool.as_ref().unwrap().globs(), ["a", "b"]);
    assert_eq!([first.line(), merged.line(), alias.line()], [7, 13, 16]);
    assert_eq!([merged.line_of("tls"), merged.line_of("host")], [15, 7]);
}

#[test]
fn middlewares_run_by_order_on_the_hosts_that_they_select() {
    let policy = Policy::parse(POLICY).unwrap();
    let chain = |host| policy.middlewares_for(host).iter().map(|(key, _)| *key).collect::<Vec<_>>();
    assert_eq!(chain("mcp.internal"), ["tenuo", "late"]);
    assert_eq!(chain("x.internal"), ["tenuo"]);
}

#[test]
fn a_file_saved_on_windows_is_the_same_policy() {
    let saved = format!("\u{feff}{}", POLICY.replace('\n', "  \r\n"));
    assert_eq!(Policy::parse(&saved).unwrap(), Policy::parse(POLICY).unwrap());
}

#[test]
fn unknown_keys_and_words_are_kept_by_name_and_line() {
    let text =
        POLICY.replace("tls: skip", "tsl: skip").replace("order: 10", "on_error: open") + "cedar_policy: x";
    let unknown = Policy::parse(&text).unwrap().unknown;
    let shown: Vec<_> = unknown.iter().map(|unknown| format!("{} {unknown}", unknown.line)).collect();
    let expected = [
        "15 unknown key `network_policies.mcp.endpoints[1].tsl`",
        "20 unknown value `open` of `network_middlewares.tenuo.on_error`",
        "21 unknown key `cedar_policy`",
    ];
    assert_eq!(shown, expected);
}

#[test]
fn reads_the_json_export() {
    let export = r#"{"hash": "ab", "version": 7, "policy": {"version": 1,
        "network_policies": {"a": {"endpoints": [{"host": "a.test", "port": 80}]}}}}"#;
    let policy = Policy::parse(export).unwrap();
    assert_eq!((policy.version, policy.endpoints().next().unwrap().2.line()), (1, 2));
    assert!(Policy::parse(r#"{"hash": "ab", "version": 1}"#).unwrap_err().to_string().contains("--full"));
}

#[test]
fn a_section_whose_entries_are_commented_out_is_empty() {
    let policy = Policy::parse("version: 1\nnetwork_policies:\n  a:\n    endpoints:\n    # - host: a\nnetwork_middlewares:\n  # b: c\n").unwrap();
    assert_eq!((policy.endpoints().count(), policy.network_middlewares.len()), (0, 0));
}

#[test]
fn errors_name_their_line() {
    for (from, to, line) in [
        ("port: 443", "port: 70000", "line 8"),
        ("10.1.0.0/16", "10.1.0.0/33", "line 10"),
        ("tls: skip", "ports: [1]", "line 15"),
        ("host: MCP.internal", "host: https://mcp.internal", "line 7"),
    ] {
        let error = Policy::parse(&POLICY.replace(from, to)).unwrap_err().to_string();
        assert!(error.contains(line), "{error}");
    }
}
