//! OpenShell's policies, against the same text saved on Windows, and its patterns, against a plain matcher.

use tenuo_agent::openshell::glob::{BinaryGlob, HostGlob};
use tenuo_agent::openshell::policy::{OnError, Policy, Tls};
use tenuo_agent::proof::Verdict;
use tenuo_agent::proof::policy::{Protected, Question, audit};
use tenuo_agent::sandbox::rules::{self, Caller, Provided, Rules};

use super::{Check, Target, assert_printable, repo_text, seed};

pub const TARGET: Target = Target {
    name: "openshell",
    words: r#"* ** *. [a-b] [!a] &a *a <<: ~ !!str "\e" ports: allowed_ips: 10.0.0.0/8 tls: skip exclude: fail_open
        protocol: rest tcp access: full deny_rules: query: params: any: hash: policy: 10.0.0.5 mcp.example.com"#,
    seeds,
    start,
};

const SERVER: &str = "mcp.example.com";

fn seeds() -> Vec<Vec<u8>> {
    let merged = "version: 1\nnetwork_policies:\n  a:\n    binaries: [{path: /**}]\n    endpoints:\n    \
        - &a {host: '*.example.com', port: 443, protocol: rest, access: full}\n    \
        - {<<: *a, allowed_ips: [10.0.0.0/8], deny_rules: [{method: GET, path: '/a/*', query: {q: a*}}]}\n";
    vec![
        seed(0, repo_text("policies/signing-proxy.yaml")),
        seed(0, merged),
        seed(0, r#"{"hash": "ab", "policy": {"version": 1, "network_policies": {"a": {"x": 1}}}}"#),
        seed(0, "version: ["),
        seed(1, "**.a*.com *.ab.com x.AB.com"),
        seed(1, "*.*b **.ab a.ab"),
        seed(1, "/a/**/b* /a/* /a/c/d/be"),
    ]
}

fn start() -> Check {
    Box::new(|input| {
        let Some((kind, Ok(text))) = input.split_first().map(|(kind, rest)| (kind, str::from_utf8(rest)))
        else {
            return false;
        };
        if kind % 2 == 0 { policy(text) } else { patterns(text).is_some() }
    })
}

fn policy(text: &str) -> bool {
    let Ok(policy) = Policy::parse(text) else { return false };
    if !text.contains('\r') {
        assert_eq!(Policy::parse(&text.replace('\n', "\r\n")).unwrap(), policy);
    }

    let question = Question::new([Protected::new(SERVER, Some(443), None)]);
    let audit = audit(&policy, &question, |_| [(SERVER.into(), [[10, 0, 0, 5].into()].into())].into());
    assert_printable(&audit);
    for host in [SERVER, "10.0.0.5"].into_iter().filter(|_| audit.verdict == Verdict::Closed) {
        let is_guarded = policy.network_middlewares.values().any(|entry| {
            entry.middleware == question.registration
                && entry.on_error == OnError::FailClosed
                && entry.selects(host)
        });
        for (.., endpoint) in policy.endpoints().filter(|(.., it)| it.host.is_some() && it.admits(host, 443))
        {
            assert!(is_guarded && (endpoint.tls != Tls::Skip || host != SERVER), "{host} is open");
        }
    }

    let provided = Provided { middlewares: [question.registration].into(), ..Provided::default() };
    if let Ok(rules) = Rules::compile(policy, &provided) {
        let binary = "/usr/local/bin/tenuo-agent".to_owned();
        let caller = Caller { pid: 1, names: vec![binary.clone()], binary };
        let target = rules::Target::parse("/mcp", Some("q=a")).unwrap();
        if let Ok(admission) = rules.admit(&caller, SERVER, 443) {
            assert!(rules.policy().unknown.is_empty());
            let _ = admission.inspect(&target).map(|it| it.judge(&http::Method::GET, &target, None));
        }
    }
    true
}

/// Two patterns and a name.
fn patterns(text: &str) -> Option<()> {
    let short = text.split(' ').filter(|word| word.len() < 24);
    let [first, second, name] = short.collect::<Vec<_>>()[..] else { return None };
    let model = |pattern: &str, name: &str, separator| {
        spans(&pattern.split(separator).collect::<Vec<_>>(), &name.split(separator).collect::<Vec<_>>())
    };
    if let Some(binary) = first.parse::<BinaryGlob>().ok().filter(|_| !first.contains('[')) {
        assert_eq!(binary.matches(name), model(first, name, '/'));
    }
    let (one, other): (HostGlob, HostGlob) = (first.parse().ok()?, second.parse().ok()?);
    if !first.contains('[') && !name.split('.').any(str::is_empty) {
        assert_eq!(one.matches(name), model(&first.to_ascii_lowercase(), &name.to_ascii_lowercase(), '.'));
    }
    if other.matches(name) {
        assert!(if one.matches(name) { one.may_overlap(&other) } else { !one.covers(&other) });
    }
    Some(())
}

fn spans(pattern: &[&str], parts: &[&str]) -> bool {
    match (pattern, parts) {
        (["**", after @ ..], [_, rest @ ..]) => spans(after, rest) || spans(pattern, rest),
        ([one, after @ ..], [part, rest @ ..]) => fits(one.as_bytes(), part.as_bytes()) && spans(after, rest),
        _ => pattern.is_empty() && parts.is_empty(),
    }
}

fn fits(pattern: &[u8], part: &[u8]) -> bool {
    match pattern {
        [b'*', after @ ..] if after.starts_with(b"*") => fits(after, part),
        [b'*', after @ ..] => (0..=part.len()).any(|skipped| fits(after, &part[skipped..])),
        [first, after @ ..] => part.first() == Some(first) && fits(after, &part[1..]),
        [] => part.is_empty(),
    }
}
