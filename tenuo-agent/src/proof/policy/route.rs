//! Judges one endpoint against one protected server.

use super::names::{self, Names};
use super::{Cause, Finding, OtherPath, Protected, request};
use crate::authority::policy::same_host;
use crate::openshell::glob::HostGlob;
use crate::openshell::policy::{Endpoint, Middleware, Policy, Protocol, Rule, Section, Tls};
use crate::proof::Verdict::{self, Open, Unknown};

/// An endpoint, in its policy.
pub(super) struct Route<'a> {
    pub policy: &'a Policy,
    pub registration: &'a str,
    pub names: &'a Names,
    pub key: &'a str,
    pub rule: &'a Rule,
    pub endpoint: &'a Section<Endpoint>,
}

/// A finding, short of the request that shows it.
struct Hole {
    verdict: Verdict,
    cause: Cause,
    line: u32,
    message: String,
    fix: String,
}

impl Route<'_> {
    pub fn findings(&self, server: &Protected) -> Vec<Finding> {
        let Some(port) = server.port_among(self.endpoint.ports()) else { return Vec::new() };
        let mut holes = Vec::new();
        for host in self.spellings(server, port) {
            holes.extend(self.holes(server, &host).into_iter().map(|hole| (hole, host.clone())));
        }
        if holes.iter().all(|(hole, _)| hole.verdict != Open) {
            holes.extend(self.hidden_name(server));
        }
        // One request for each cause is enough to show it.
        holes.sort_by_key(|(hole, _)| hole.cause);
        holes.dedup_by_key(|(hole, _)| hole.cause);
        holes.into_iter().map(|(hole, host)| self.finding(hole, server, &host, port)).collect()
    }

    pub fn admits_by_name(&self, server: &Protected) -> bool {
        server.port_among(self.endpoint.ports()).is_some_and(|port| self.endpoint.admits(&server.host, port))
    }

    pub fn uninspected(&self) -> Option<OtherPath> {
        let ranges =
            || self.endpoint.allowed_ips.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let host = match &self.endpoint.host {
            Some(host) if self.guards_all(host) => return None,
            Some(host) => host.to_string(),
            None if self.endpoint.allowed_ips.is_empty() => return None,
            None => ranges(),
        };
        Some(OtherPath {
            line: self.endpoint.line(),
            rule: self.key.into(),
            host,
            ports: self.endpoint.ports().into(),
        })
    }

    /// The known spellings of the server that this endpoint admits.
    fn spellings(&self, server: &Protected, port: u16) -> Vec<String> {
        match &self.endpoint.host {
            Some(host) if !host.is_wildcard() => {
                let same = self.names.same_server(host.as_str(), &server.host) == Some(true);
                Vec::from_iter(same.then(|| host.to_string()))
            }
            None if self.range_holds(server) != Some(true) => Vec::new(),
            _ => self
                .names
                .spellings(&server.host)
                .into_iter()
                .filter(|it| self.endpoint.admits(it, port))
                .collect(),
        }
    }

    /// Whether `allowed_ips` lets a connection reach the server. `None` if its addresses are not known.
    fn range_holds(&self, server: &Protected) -> Option<bool> {
        let (ranges, addresses) = (&self.endpoint.allowed_ips, self.names.addresses(&server.host));
        let holds = |ip: &std::net::IpAddr| {
            let mapped = if let std::net::IpAddr::V4(v4) = ip { v4.to_ipv6_mapped().into() } else { *ip };
            ranges.iter().any(|range| range.contains(ip) || range.contains(&mapped))
        };
        (!addresses.is_empty()).then(|| addresses.iter().any(holds))
    }

    /// What gets past the middleware when the sandbox calls the server `host`.
    fn holes(&self, server: &Protected, host: &str) -> Vec<Hole> {
        let chain = self.policy.middlewares_for(host);
        let ours = || chain.iter().filter(|(_, entry)| entry.middleware == self.registration);
        let guard = ours().rfind(|(_, entry)| entry.fails_closed());
        let mut holes = Vec::new();
        match (guard, ours().next()) {
            (None, None) => holes.push(self.unselected(server, host)),
            (None, Some((key, entry))) => holes.push(Hole {
                verdict: Open,
                cause: Cause::FailOpen,
                line: entry.line_of("on_error"),
                message: format!(
                    "`{key}` fails open, so a request to {host} skips the check when the middleware fails"
                ),
                fix: "set `on_error: fail_closed`".into(),
            }),
            // Under any other name the middleware denies every request, so no later stage sees one.
            (Some(_), _) if !same_host(host, &server.host) => return holes,
            (Some((own_key, guard)), _) => {
                let later = chain
                    .iter()
                    .filter(|(_, it)| it.middleware != self.registration && it.order >= guard.order);
                holes.extend(later.map(|(key, entry)| Hole {
                    verdict: Open,
                    cause: Cause::LaterStage,
                    line: entry.line_of("order"),
                    message: format!("`{key}` runs after `{own_key}`, and could rewrite a call to {host} once it is checked"),
                    fix: format!("give `{own_key}` the highest `order`, or exclude {host} from `{key}`"),
                }));
            }
        }
        let fails_closed = chain.iter().any(|(_, entry)| entry.fails_closed());
        holes.extend(self.uninspectable(host, guard.is_some(), fails_closed));
        holes
    }

    fn unselected(&self, server: &Protected, host: &str) -> Hole {
        let (key, registration) = (self.key, self.registration);
        let open = |cause, line, message, fix| Hole { verdict: Open, cause, line, message, fix };
        let excluding =
            self.ours().find(|(_, it)| it.endpoints.include.iter().any(|include| include.matches(host)));
        if let Some((entry_key, entry)) = excluding {
            let message = format!("rule `{key}` admits {host}, which `{entry_key}` excludes");
            return open(
                Cause::Excluded,
                entry.endpoints.line_of("exclude"),
                message,
                format!("stop excluding {host}"),
            );
        }
        if self.endpoint.host.is_none() {
            let message =
                format!("rule `{key}` has no `host`, and its `allowed_ips` admit {server} under any name");
            return open(
                Cause::AllowedIps,
                self.endpoint.line_of("allowed_ips"),
                message,
                NAME_THE_HOST.into(),
            );
        }
        let line = self.endpoint.line_of("host");
        if host == server.host {
            let message =
                format!("rule `{key}` admits {server}, and no `{registration}` entry selects that host");
            let fix =
                format!("add {host} to the entry's `endpoints.include`; `tenuo-agent register` prints one");
            return open(Cause::NotSelected, line, message, fix);
        }
        let (cause, kind) = match names::literal(host) {
            Some(_) => (Cause::IpLiteral, "an address of"),
            None => (Cause::OtherName, "another name for"),
        };
        let message = format!(
            "rule `{key}` admits {host}, which is {kind} {server} that the middleware does not select"
        );
        open(
            cause,
            line,
            message,
            format!("remove this endpoint, or add {host} to the middleware's `endpoints.include`"),
        )
    }

    /// Traffic that no HTTP middleware can read. OpenShell refuses it where any entry fails closed, and ours
    /// refuses an upgrade; but then the policy asks for what it cannot have, and only that refusal protects.
    fn uninspectable(&self, host: &str, guarded: bool, fails_closed: bool) -> Option<Hole> {
        let (cause, field, what, refused) = match (&self.endpoint.tls, &self.endpoint.protocol) {
            (Tls::Skip, _) => (Cause::TlsSkip, "tls", "TLS that OpenShell does not open", fails_closed),
            (_, Protocol::Tcp | Protocol::Sql) => (Cause::RawTcp, "protocol", "raw TCP", fails_closed),
            (_, Protocol::None) if !fails_closed => {
                (Cause::RawTcp, "protocol", "bytes that are not HTTP", false)
            }
            (_, Protocol::Websocket) => (Cause::Websocket, "protocol", "WebSocket frames", guarded),
            _ => return None,
        };
        let caveat =
            if refused { "; this should be refused, so the endpoint is useless or a hole" } else { "" };
        Some(Hole {
            verdict: if refused { Unknown } else { Open },
            cause,
            line: self.endpoint.line_of(field),
            message: format!(
                "rule `{}` carries {what} to {host}, which the middleware cannot read{caveat}",
                self.key
            ),
            fix: if cause == Cause::TlsSkip { "remove `tls: skip`" } else { "use `protocol: mcp`" }.into(),
        })
    }

    /// A spelling that the audit cannot list, with an example of one.
    fn hidden_name(&self, server: &Protected) -> Option<(Hole, String)> {
        let key = self.key;
        let unknown = |cause, field, message, fix: &str| Hole {
            verdict: Unknown,
            cause,
            line: self.endpoint.line_of(field),
            message,
            fix: fix.into(),
        };
        match &self.endpoint.host {
            Some(host) if self.guards_all(host) => None,
            Some(host) if !host.is_wildcard() => {
                self.names.same_server(host.as_str(), &server.host).is_none().then(|| {
                    let lost = if self.names.addresses(&server.host).is_empty() {
                        &server.host
                    } else {
                        host.as_str()
                    };
                    let message = format!(
                        "{lost} did not resolve, so {host} of rule `{key}` may be the same server as {server}"
                    );
                    let fix =
                        "audit where the sandbox's names resolve, or give the address with --resolve NAME=IP";
                    (unknown(Cause::Unresolved, "host", message, fix), host.to_string())
                })
            }
            _ if !self.endpoint.allowed_ips.is_empty() && self.range_holds(server) == Some(false) => None,
            Some(host) => {
                let message = format!("{host} of rule `{key}` may match another name for {server}");
                let fix =
                    "list the hosts by name, or give the endpoint `allowed_ips` that leave the server out";
                Some((unknown(Cause::Wildcard, "host", message, fix), request::instance(host.as_str())))
            }
            None if self.endpoint.allowed_ips.is_empty() => None,
            // No selector matches a name with a final dot, and whoever owns a domain can point more at it.
            None => {
                let holds = self.range_holds(server) == Some(true);
                let admit = if holds { "admit" } else { "may admit" };
                let message = format!(
                    "rule `{key}` has no `host`, and its `allowed_ips` {admit} {server} under any name"
                );
                let hole = unknown(Cause::AllowedIps, "allowed_ips", message, NAME_THE_HOST);
                let selects_any = self.ours().any(|(_, entry)| entry.selects("any.name.example"));
                let verdict = if holds && !selects_any { Open } else { Unknown };
                Some((Hole { verdict, ..hole }, format!("{}.", server.host)))
            }
        }
    }

    /// Whether one of our fail-closed entries selects every host that the pattern admits.
    fn guards_all(&self, hosts: &HostGlob) -> bool {
        self.ours().any(|(_, entry)| {
            entry.fails_closed()
                && entry.endpoints.include.iter().any(|include| include.covers(hosts))
                && !entry.endpoints.exclude.iter().any(|exclude| exclude.may_overlap(hosts))
        })
    }

    fn ours(&self) -> impl Iterator<Item = (&String, &Section<Middleware>)> {
        self.policy.network_middlewares.iter().filter(|(_, entry)| entry.middleware == self.registration)
    }

    fn finding(&self, hole: Hole, server: &Protected, host: &str, port: u16) -> Finding {
        let Hole { mut verdict, cause, line, mut message, fix } = hole;
        if self.rule.binaries.is_empty() {
            verdict = Unknown;
            message += "; the rule lists no binaries, so it applies only where OpenShell does not check them";
        }
        let example = request::example(self.rule, self.endpoint, server, host, port);
        let request = match cause {
            Cause::FailOpen => format!("{example}, made larger than the middleware's `max_payload_bytes`"),
            Cause::LaterStage => format!("{example}, changed by the later stage"),
            Cause::TlsSkip => format!("{example}, inside a tunnel that stays encrypted"),
            Cause::RawTcp => format!("{example}, as HTTP/2 without TLS or any other bytes"),
            _ => example,
        };
        Finding {
            verdict,
            cause,
            line: Some(line),
            rule: Some(self.key.into()),
            message,
            request: Some(request),
            fix,
        }
    }
}

const NAME_THE_HOST: &str = "give the endpoint a `host`, or narrow `allowed_ips` to leave the server out";
