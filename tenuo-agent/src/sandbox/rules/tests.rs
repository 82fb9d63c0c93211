use proptest::prelude::*;

use super::*;

fn compile(endpoint: &str) -> Result<Arc<Rules>, Unenforceable> {
    let text =
        format!("version: 1\nnetwork_policies: {{a: {{binaries: [{{path: /a}}], endpoints: [{endpoint}]}}}}");
    Rules::compile(Policy::parse(&text).unwrap(), &Provided::default())
}

#[test]
fn refuses_by_name_what_would_not_be_enforced() {
    const REST: &str = "host: a.test, port: 1, protocol: rest";
    const MCP: &str = "host: a.test, port: 1, protocol: mcp";
    for (endpoint, name) in [
        ("host: a.test".into(), "`port`"),
        ("port: 1".into(), "`host`"),
        ("host: '*.com', port: 1".into(), "`host`"),
        ("host: 'a.test:443', port: 1".into(), "`host`"),
        ("host: a.test, port: 1, tsl: skip".into(), "tsl"),
        ("host: a.test, port: 1, protocol: graphql, access: full".into(), "`protocol`"),
        ("host: a.test, port: 1, protocol: tcp".into(), "`protocol`"),
        ("host: a.test, port: 1, access: read-only".into(), "`access`"),
        ("host: a.test, port: 1, allowed_ips: [0.0.0.0/0]".into(), "`allowed_ips`"),
        (REST.into(), "`protocol`"),
        (format!("{REST}, access: full, enforcement: Enforce"), "Enforce"),
        (format!("{REST}, access: full, tls: skip"), "`tls`"),
        (
            format!("{REST}, access: full, request_body_credential_rewrite: true"),
            "`request_body_credential_rewrite`",
        ),
        (format!("{REST}, access: full, credential_binding: {{provider: p}}"), "--credential p:NAME"),
        (format!("{REST}, access: full, deny_rules: [{{path: /a}}]"), "`method`"),
        (format!("{REST}, access: full, deny_rules: [{{method: GET, path: admin}}]"), "`path`"),
        (format!("{REST}, rules: [{{allow: {{method: GET, path: /, tool: a}}}}]"), "`tool`"),
        (format!("{REST}, rules: [{{allow: {{method: GET, path: '/['}}}}]"), "glob"),
        (format!("{MCP}, access: full"), "`access`"),
        (format!("{MCP}, rules: [{{allow: {{method: tools/call, params: {{arguments: a}}}}}}]"), "`params`"),
        (
            format!(
                "{MCP}, rules: [{{allow: {{method: tools/*}}}}, {{allow: {{method: tools/call, tool: a}}}}]"
            ),
            "`method`",
        ),
        (format!("{MCP}, mcp: {{allow_all_known_mcp_methods: true, versions: [x]}}"), "`versions`"),
    ] {
        let refusal = compile(&format!("{{{endpoint}}}")).expect_err(&endpoint).to_string();
        assert!(refusal.starts_with("line 2: ") && refusal.contains(name), "{endpoint}: {refusal}");
    }
}

#[test]
fn some_addresses_are_refused_whatever_the_policy_says() {
    let check = |addresses: &Addresses, ip: &str| {
        addresses.check((ip.parse::<std::net::IpAddr>().unwrap(), 443).into()).is_ok()
    };
    for ip in [
        "127.0.0.2",
        "169.254.1.1",
        "0.0.0.0",
        "::",
        "::1",
        "fe80::1",
        "::ffff:169.254.1.1",
        "64:ff9b::7f00:1",
    ] {
        assert!(!check(&Addresses::Any, ip), "{ip}");
    }
    for ip in ["10.0.0.1", "172.31.0.1", "192.168.0.1", "100.64.0.1", "fd00::1", "::ffff:10.0.0.1"] {
        assert!(check(&Addresses::Any, ip) && !check(&Addresses::Public, ip), "{ip}");
    }
    assert!(check(&Addresses::Public, "172.32.0.1") && check(&Addresses::Public, "2600::1"));
}

#[test]
fn the_upstream_gets_the_name_that_was_asked_for_or_nothing() {
    let target = Target::parse("/x/../%61%2b+%40@", Some("q=%2B;")).unwrap();
    assert_eq!((target.path(), &*target.for_upstream()), ("/a++@@", "/a%2B+%40@?q=%2B;"));
    for path in ["/files/a%3Bb", "/files/a;b", "/a/..%3B/b", "/a/..;/b"] {
        assert_eq!(Target::parse(path, None), Err(BadTarget::Semicolon), "{path}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

    /// The upstream gets the canonical path, so reading that again must change nothing.
    #[test]
    fn a_canonical_path_has_one_reading(path in r"/(a|/|\.|\.\.|;|\+|%2[eEfF5b]|%3[bB]|%5c|\\|%61|%|%00){0,10}") {
        if let Ok(target) = Target::parse(&path, None) {
            let canonical = target.path();
            prop_assert_eq!(&Target::parse(&target.for_upstream(), None).unwrap(), &target);
            let again = Target::parse(canonical, None).unwrap();
            prop_assert_eq!(again.path(), canonical);
            prop_assert!(!canonical.contains("//") && !canonical.contains(';'));
            let decoded = canonical.replace("%2F", "/").replace("%5C", "/");
            prop_assert!(decoded.split('/').all(|segment| segment != "." && segment != ".."));
        }
    }
}

#[test]
fn a_path_that_escaping_takes_past_the_limit_is_refused() {
    let parse = |count| Target::parse(&format!("/{}", "\\".repeat(count)), None);
    assert_eq!(parse(1365).unwrap().for_upstream().len(), 4096);
    assert_eq!(parse(1366), Err(BadTarget::Shape));
}
