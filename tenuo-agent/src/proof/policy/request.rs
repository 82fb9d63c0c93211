//! Writes a request that an endpoint's own rules would let through.

use super::Protected;
use crate::openshell::policy::{Access, Endpoint, Enforcement, Protocol, Rule};

/// An example such as `POST https://mcp.internal:443/mcp (tools/call) from /usr/bin/curl`.
pub(super) fn example(rule: &Rule, endpoint: &Endpoint, server: &Protected, host: &str, port: u16) -> String {
    let enforced = endpoint.enforcement == Enforcement::Enforce;
    let rules = || endpoint.rules.iter().map(|rule| &rule.allow).filter(|_| enforced);
    let mut path = [&endpoint.path]
        .into_iter()
        .chain(&server.path)
        .find(|path| !path.is_empty())
        .map_or("/mcp", |it| it);
    let (mut method, mut body) = ("POST", Some("tools/call".to_owned()));
    match endpoint.protocol {
        Protocol::Websocket => (method, body) = ("GET", Some("a WebSocket upgrade, then any frames".into())),
        Protocol::Graphql if enforced => body = Some("a GraphQL query".into()),
        Protocol::Rest if enforced && endpoint.access == Access::ReadOnly => (method, body) = ("GET", None),
        Protocol::Rest => {
            let posts =
                rules().find(|allow| allow.method.eq_ignore_ascii_case("POST") || allow.method == "*");
            if let Some(allow) = posts.or(rules().next()) {
                path = Some(&*allow.path)
                    .filter(|path| !path.trim_matches(['/', '*']).is_empty())
                    .unwrap_or(path);
                if posts.is_none() {
                    (method, body) = (&allow.method, None);
                }
            }
        }
        Protocol::Mcp | Protocol::JsonRpc => {
            let calls = rules().find(|allow| ["tools/call", "tools/*", "*", ""].contains(&&*allow.method));
            match (calls, rules().next()) {
                (Some(allow), _) => {
                    let tool = allow.tool.as_ref().and_then(|tool| tool.globs().first());
                    body = tool.map(|tool| format!("tools/call {}", instance(tool))).or(body);
                }
                (None, Some(allow)) => body = Some(allow.method.clone()),
                (None, None) => {}
            }
        }
        _ => {}
    }
    let scheme = if port % 1000 == 443 { "https" } else { "http" };
    let host = if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host.into() };
    let body = body.map(|body| format!(" ({body})")).unwrap_or_default();
    let binary = rule.binaries.first().map(|it| format!(" from {}", it.path.as_str())).unwrap_or_default();
    format!("{method} {scheme}://{host}:{port}{}{body}{binary}", instance(path))
}

/// Something that a pattern matches.
pub(super) fn instance(pattern: &str) -> String {
    pattern.replace("**", "*").replace('*', "x")
}
