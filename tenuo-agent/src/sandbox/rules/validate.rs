//! Refuses a policy that would not be enforced as written, or that OpenShell would not take.

use std::collections::BTreeSet;
use std::fmt::Display;

use super::address::overlaps_refused;
use super::route::{allows_known_methods, tool_of};
use crate::mcp::TOOLS_CALL;
use crate::openshell::policy::{
    Access, Endpoint, Enforcement, Middleware, ParamMatcher, Policy, Protocol, RequestMatch, Section, Tls,
};

/// OpenShell's limit.
const MAX_MIDDLEWARES: usize = 10;

/// What the command line supplies for a policy to name.
#[derive(Clone, Debug, Default)]
pub struct Provided {
    pub providers: BTreeSet<String>,
    pub middlewares: BTreeSet<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct Unenforceable {
    line: u32,
    problem: String,
}

impl Unenforceable {
    pub(super) fn at(line: u32, problem: impl Display) -> Self {
        Self { line, problem: problem.to_string() }
    }
}

type Checked = Result<(), Unenforceable>;

pub(super) fn check(policy: &Policy, provided: &Provided) -> Checked {
    if let Some(unknown) = policy.unknown.first() {
        return Err(Unenforceable::at(unknown.line, unknown));
    }
    for (_, _, endpoint) in policy.endpoints() {
        unsupported(endpoint)?;
        destination(endpoint)?;
        inspection(endpoint, policy)?;
        credentials(endpoint, provided)?;
        let mut cases = endpoint.rules.iter().map(|rule| &rule.allow).chain(&endpoint.deny_rules);
        cases.try_for_each(|case| {
            if endpoint.protocol == Protocol::Mcp { mcp_case(case, endpoint) } else { rest_case(case) }
        })?;
    }
    for binary in policy.network_policies.values().flat_map(|rule| &rule.binaries) {
        refuse(binary, "path", !binary.path.as_str().starts_with(['/', '*']), "must be an absolute path")?;
    }
    let mut orders = BTreeSet::new();
    for entry in policy.network_middlewares.values() {
        refuse(entry, "order", !orders.insert(entry.order), "must differ between middleware entries")?;
        refuse(
            entry,
            "middleware",
            orders.len() > MAX_MIDDLEWARES,
            "is one more than the 10 that a policy may have",
        )?;
        middleware(entry, provided)?;
    }
    Ok(())
}

fn refuse<T>(section: &Section<T>, key: &str, wrong: bool, why: impl Display) -> Checked {
    if wrong { Err(Unenforceable::at(section.line_of(key), format!("`{key}` {why}"))) } else { Ok(()) }
}

fn unsupported(endpoint: &Section<Endpoint>) -> Checked {
    let supported = matches!(endpoint.protocol, Protocol::None | Protocol::Rest | Protocol::Mcp);
    refuse(
        endpoint,
        "protocol",
        !supported,
        "must be `rest`, `mcp` or absent; `exec` enforces no other yet",
    )?;
    let why = "is not enforced by `exec`; remove it, or run this policy in OpenShell";
    for (key, set) in [
        ("request_body_credential_rewrite", endpoint.request_body_credential_rewrite),
        ("websocket_credential_rewrite", endpoint.websocket_credential_rewrite),
        ("credential_signing", !endpoint.credential_signing.is_empty()),
        ("signing_service", !endpoint.signing_service.is_empty()),
        ("signing_region", !endpoint.signing_region.is_empty()),
        ("json_rpc", endpoint.json_rpc.is_some()),
        ("graphql_max_body_bytes", endpoint.graphql_max_body_bytes != 0),
        ("persisted_queries", !endpoint.persisted_queries.is_empty()),
        ("graphql_persisted_queries", !endpoint.graphql_persisted_queries.is_empty()),
    ] {
        refuse(endpoint, key, set, why)?;
    }
    endpoint.mcp.iter().try_for_each(|mcp| refuse(mcp, "versions", mcp.versions.is_some(), why))
}

fn destination(endpoint: &Section<Endpoint>) -> Checked {
    refuse(
        endpoint,
        "port",
        endpoint.ports().is_empty() || endpoint.ports().contains(&0),
        "must be 1 to 65535",
    )?;
    let refused = endpoint.allowed_ips.iter().any(overlaps_refused);
    refuse(endpoint, "allowed_ips", refused, "overlaps loopback, link-local or unspecified addresses")?;
    let Some(host) = &endpoint.host else {
        return refuse(endpoint, "host", endpoint.allowed_ips.is_empty(), "or `allowed_ips` is needed");
    };
    let labels: Vec<_> = host.as_str().split('.').collect();
    let has_port = host.as_str().contains(':') && host.as_str().parse::<std::net::Ipv6Addr>().is_err();
    refuse(endpoint, "host", has_port, "takes no port or brackets; put the port in `port`")?;
    let misplaced = |(n, label): (usize, &&str)| match *label {
        "**" => n > 0,
        "*" => n + 2 >= labels.len(),
        label => label.contains("**") || (n > 0 && label.contains('*')),
    };
    let broad = host.is_wildcard() && (labels.len() < 3 || labels.iter().enumerate().any(misplaced));
    refuse(endpoint, "host", broad, "is too broad; a wildcard needs three labels, and `**` comes only first")
}

fn inspection(endpoint: &Section<Endpoint>, policy: &Policy) -> Checked {
    let (preset, rules) = (endpoint.access != Access::None, !endpoint.rules.is_empty());
    let written = |name| endpoint.keys().iter().any(|key| key.name == name);
    refuse(endpoint, "access", preset && rules, "and `rules` exclude each other")?;
    refuse(endpoint, "rules", written("rules") && !rules, "is empty; remove it")?;
    refuse(
        endpoint,
        "deny_rules",
        written("deny_rules") && endpoint.deny_rules.is_empty(),
        "is empty; remove it",
    )?;
    refuse(
        endpoint,
        "mcp",
        endpoint.mcp.is_some() && endpoint.protocol != Protocol::Mcp,
        "needs `protocol: mcp`",
    )?;
    refuse(endpoint, "path", !endpoint.path.is_empty() && !is_path(&endpoint.path), "must start with `/`")?;
    if endpoint.tls == Tls::Skip {
        refuse(
            endpoint,
            "tls",
            endpoint.protocol != Protocol::None,
            "is `skip`, so `protocol` would not be enforced",
        )?;
        let entries = endpoint.host.iter().flat_map(|host| policy.middlewares_for(host.as_str()));
        let guarded = entries.into_iter().any(|(_, entry)| entry.fails_closed());
        refuse(endpoint, "tls", guarded, "is `skip`, so this host's middleware would see nothing")?;
    }
    match endpoint.protocol {
        Protocol::Rest => refuse(endpoint, "protocol", !preset && !rules, "needs `access` or `rules`"),
        Protocol::Mcp => {
            refuse(endpoint, "access", preset, "is not for `protocol: mcp`; use `rules`")?;
            let why = "needs `rules` or `mcp.allow_all_known_mcp_methods`";
            refuse(endpoint, "protocol", !rules && !allows_known_methods(endpoint), why)
        }
        _ => [
            ("access", preset && endpoint.access != Access::Full),
            ("rules", rules),
            ("allow_encoded_slash", endpoint.allow_encoded_slash),
            ("deny_rules", !endpoint.deny_rules.is_empty()),
            ("path", !endpoint.path.is_empty()),
            ("enforcement", endpoint.enforcement == Enforcement::Enforce && endpoint.access != Access::Full),
        ]
        .into_iter()
        .try_for_each(|(key, set)| {
            refuse(endpoint, key, set, "has no effect without `protocol: rest` or `mcp`")
        }),
    }
}

fn credentials(endpoint: &Section<Endpoint>, provided: &Provided) -> Checked {
    let Some(binding) = &endpoint.credential_binding else { return Ok(()) };
    let provider = &binding.provider;
    let why = format_args!("is {provider:?}, which has no credential; add `--credential {provider}:NAME`");
    refuse(binding, "provider", !provided.providers.contains(provider), why)?;
    refuse(endpoint, "tls", endpoint.tls == Tls::Skip, "is `skip`, so no credential could be attached")?;
    let uninspected = endpoint.protocol == Protocol::None && !endpoint.allow_uninspected_credentials;
    refuse(endpoint, "credential_binding", uninspected, "needs `protocol` or `allow_uninspected_credentials`")
}

fn rest_case(case: &Section<RequestMatch>) -> Checked {
    only(case, &["method", "path", "query"], "rest")?;
    let is_method = case.method == "*"
        || (!case.method.is_empty() && case.method.bytes().all(|b| b.is_ascii_alphabetic()));
    refuse(case, "method", !is_method, "must be one HTTP method, or \"*\"")?;
    refuse(case, "path", !is_path(&case.path), "must start with `/`, or be \"**\"")?;
    refuse(case, "query", case.query.values().any(|values| values.globs().is_empty()), "has an empty `any`")
}

fn mcp_case(case: &Section<RequestMatch>, endpoint: &Endpoint) -> Checked {
    only(case, &["method", "tool", "params"], "mcp")?;
    let other =
        case.params.iter().any(|(name, value)| name != "name" || matches!(value, ParamMatcher::Object(_)));
    refuse(case, "params", other, "can match only `name`; a warrant can constrain arguments")?;
    refuse(case, "params", case.tool.is_some() && !case.params.is_empty(), "and `tool` exclude each other")?;
    let (method, tool) = (case.method.as_str(), tool_of(case));
    let why = "is needed without `mcp.allow_all_known_mcp_methods`";
    refuse(case, "method", method.is_empty() && !allows_known_methods(endpoint), why)?;
    refuse(
        case,
        "method",
        method.contains(['*', '?', '[', '{']) && !method.starts_with("tools/"),
        "takes a glob only after `tools/`",
    )?;
    refuse(
        case,
        "tool",
        tool.is_some() && !["", TOOLS_CALL].contains(&method),
        "needs `method: tools/call`",
    )?;
    refuse(case, "tool", tool.is_some_and(|tool| tool.globs().is_empty()), "has an empty `any`")?;
    let names_tools = endpoint.rules.iter().any(|rule| tool_of(&rule.allow).is_some());
    let covers_calls = glob::Pattern::new(method).is_ok_and(|method| method.matches(TOOLS_CALL));
    let why = "covers every tool, which undoes the rules that name some; add `tool`";
    refuse(case, "method", names_tools && tool.is_none() && covers_calls, why)
}

fn only(case: &Section<RequestMatch>, keys: &[&str], protocol: &str) -> Checked {
    let why = format_args!("has no effect under `protocol: {protocol}`");
    case.keys().iter().try_for_each(|key| refuse(case, &key.name, !keys.contains(&key.name.as_str()), why))
}

fn middleware(entry: &Section<Middleware>, provided: &Provided) -> Checked {
    let name = &entry.middleware;
    refuse(
        entry,
        "endpoints",
        entry.endpoints.include.is_empty(),
        "needs `include`, with at least one host",
    )?;
    let why = format_args!("is {name:?}, which is not registered; add `--middleware {name}=URL`");
    refuse(entry, "middleware", !provided.middlewares.contains(name), why)
}

fn is_path(pattern: &str) -> bool {
    pattern.starts_with('/') || pattern.starts_with("**")
}
