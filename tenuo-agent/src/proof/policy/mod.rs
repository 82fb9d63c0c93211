//! The policy audit: which requests would OpenShell relay to a protected server without calling us?
//!
//! OpenShell admits a connection by its endpoint rules, and picks middleware by the host as the sandbox
//! spelled it. So the audit lists each spelling of each protected server that an endpoint admits, and judges
//! what the middleware chain for that spelling lets through.

mod names;
mod report;
mod request;
mod route;
#[cfg(test)]
mod tests;
mod warnings;

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::names::{Addresses, resolve, resolve_on_sandbox_host};
pub use self::report::{Audit, Cause, Finding, Mistake, OtherPath, Warning};
use self::route::Route;
use super::Verdict;
use crate::authority::policy::Destination;
use crate::openshell::policy::{Policy, Protocol, Unknown};

/// What the audit is asked.
#[derive(Clone, Debug)]
pub struct Question {
    pub protected: BTreeSet<Protected>,
    /// The name of our middleware in the gateway's configuration.
    pub registration: String,
    /// Whether an uninspected path to any host makes the verdict `open`.
    pub strict: bool,
}

impl Question {
    pub fn new(protected: impl IntoIterator<Item = Protected>) -> Self {
        Self {
            protected: protected.into_iter().collect(),
            registration: crate::openshell::MIDDLEWARE_NAME.into(),
            strict: false,
        }
    }
}

/// A server whose calls need a warrant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Protected {
    pub host: String,
    /// `None` stands for every port.
    port: Option<u16>,
    /// Used only to write example requests.
    path: Option<String>,
}

impl Protected {
    pub fn new(host: &str, port: Option<u16>, path: Option<&str>) -> Self {
        let path = path.filter(|path| path.starts_with('/')).map(Into::into);
        Self { host: host.trim().to_ascii_lowercase(), port, path }
    }

    pub fn address(&self) -> (String, Option<u16>) {
        (self.host.clone(), self.port)
    }

    /// The first of an endpoint's ports on which this server is protected.
    fn port_among(&self, ports: &[u16]) -> Option<u16> {
        ports.iter().copied().find(|&port| self.port.is_none_or(|own| own == port))
    }
}

impl From<&Destination> for Protected {
    fn from(destination: &Destination) -> Self {
        Self::new(&destination.host, Some(destination.port.get()), Some(&destination.path))
    }
}

impl fmt::Display for Protected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.host)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

/// The servers that a policy's own MCP endpoints name.
pub fn mcp_servers(policy: &Policy) -> BTreeSet<Protected> {
    let endpoints =
        policy.endpoints().map(|(.., endpoint)| endpoint).filter(|it| it.protocol == Protocol::Mcp);
    let named =
        endpoints.filter_map(|it| Some((it.host.as_ref().filter(|host| !host.is_wildcard())?, it.ports())));
    named
        .flat_map(|(host, ports)| ports.iter().map(|&port| Protected::new(host.as_str(), Some(port), None)))
        .collect()
}

/// Audits a sandbox's effective policy.
///
/// `resolve` is given the names that matter, once, and leaves out those that it cannot resolve. Pass
/// [`resolve`] or [`resolve_on_sandbox_host`], which block, or a closure that returns fixed addresses.
pub fn audit(
    policy: &Policy,
    question: &Question,
    resolve: impl FnOnce(BTreeSet<String>) -> Addresses,
) -> Audit {
    let mut wanted = BTreeSet::new();
    for server in &question.protected {
        wanted.insert(server.host.as_str());
        let near = policy.endpoints().filter(|(.., endpoint)| server.port_among(endpoint.ports()).is_some());
        let hosts =
            near.filter_map(|(.., endpoint)| endpoint.host.as_ref()).filter(|host| !host.is_wildcard());
        wanted.extend(hosts.map(|host| host.as_str()));
    }
    let names = names::Names::look_up(wanted, resolve);

    let mut findings: Vec<_> =
        policy.unknown.iter().filter(|it| bears_on_network(it)).map(not_understood).collect();
    if question.protected.is_empty() {
        findings.push(Finding::general(
            Cause::NothingProtected,
            None,
            "no server is named as protected for this sandbox, so there is nothing to check".into(),
            "add the sandbox and its MCP server to a trust policy with `tenuo-agent policy add`, and pass that with --policy",
        ));
    }
    let (mut other_paths, mut warnings) = (Vec::new(), warnings::of_policy(policy));
    for (key, rule, endpoint) in policy.endpoints() {
        let route =
            Route { policy, registration: &question.registration, names: &names, key, rule, endpoint };
        let found: Vec<_> = question.protected.iter().flat_map(|server| route.findings(server)).collect();
        if found.iter().all(|finding| finding.verdict != Verdict::Open) {
            other_paths.extend(route.uninspected());
        }
        findings.extend(found);
        let protected = question.protected.iter().any(|server| route.admits_by_name(server));
        warnings.extend(warnings::of_endpoint(key, endpoint, protected));
    }
    findings.sort_by(|a, b| {
        (b.verdict, a.line, a.cause, &a.message).cmp(&(a.verdict, b.line, b.cause, &b.message))
    });
    findings.dedup_by(|a, b| (a.line, a.cause, &a.message) == (b.line, b.cause, &b.message));
    other_paths.sort_by_key(|path| path.line);
    warnings.sort_by_key(|warning| warning.line);

    let strictly_open = (question.strict && !other_paths.is_empty()).then_some(Verdict::Open);
    Audit {
        verdict: findings.iter().map(|it| it.verdict).chain(strictly_open).max().unwrap_or(Verdict::Closed),
        strict: question.strict,
        protected: question.protected.iter().cloned().collect(),
        addresses: names.into_addresses(),
        findings,
        other_paths,
        warnings,
    }
}

/// Keys that we do not know in the sections about files and processes cannot open a network path.
fn bears_on_network(unknown: &Unknown) -> bool {
    !["filesystem_policy.", "landlock.", "process."].iter().any(|section| unknown.path.starts_with(section))
}

fn not_understood(unknown: &Unknown) -> Finding {
    Finding::general(
        Cause::NotUnderstood,
        Some(unknown.line),
        format!("{unknown}, which may admit traffic that this audit cannot see"),
        "correct the spelling; if it is new in OpenShell, remove it or upgrade tenuo-agent",
    )
}
