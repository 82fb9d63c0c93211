//! The mistakes that people usually make in an OpenShell policy.

use super::{Mistake, Warning};
use crate::openshell::policy::{Access, Endpoint, Enforcement, Policy, Protocol, Section};

pub(super) fn of_policy(policy: &Policy) -> Vec<Warning> {
    let warning = |mistake, line, message, fix: &str| Warning {
        mistake,
        line,
        protected: false,
        message,
        fix: fix.into(),
    };
    let unknown = policy.unknown.iter().filter(|unknown| !super::bears_on_network(unknown));
    let mut warnings: Vec<_> = unknown
        .map(|it| warning(Mistake::UnknownKey, it.line, it.to_string(), "check the spelling"))
        .collect();
    for (key, rule) in &policy.network_policies {
        let any = rule.binaries.iter().filter(|binary| binary.path.matches("/any/program/at/all"));
        warnings.extend(any.map(|binary| {
            let message = format!("rule `{key}` admits every binary, also one that the agent writes itself");
            warning(Mistake::AnyBinary, binary.line(), message, "list the programs that need this rule")
        }));
    }
    warnings
}

pub(super) fn of_endpoint(key: &str, endpoint: &Section<Endpoint>, protected: bool) -> Vec<Warning> {
    let has_rules = !matches!(endpoint.protocol, Protocol::None | Protocol::Tcp);
    let checks = [
        (
            endpoint.protocol == Protocol::None,
            (Mistake::NoProtocol, "protocol"),
            "has no `protocol`, so OpenShell allows every method and path",
            "set `protocol: mcp` or `rest`, with rules",
        ),
        (
            endpoint.access == Access::Full,
            (Mistake::FullAccess, "access"),
            "has `access: full`, which allows every method and path",
            "use `read-only`, or list `rules`",
        ),
        (
            has_rules && endpoint.enforcement == Enforcement::Audit,
            (Mistake::AuditOnly, "enforcement"),
            "leaves `enforcement` at audit, so OpenShell only logs what its rules forbid",
            "set `enforcement: enforce`",
        ),
    ];
    let warning = |(_, (mistake, field), message, fix): (bool, _, &str, &str)| Warning {
        mistake,
        line: endpoint.line_of(field),
        protected,
        message: format!("an endpoint of rule `{key}` {message}"),
        fix: fix.into(),
    };
    checks.into_iter().filter(|(applies, ..)| *applies).map(warning).collect()
}
