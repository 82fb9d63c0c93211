//! What the audit found. Signed proofs carry this, so its fields are a stored format.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Addresses, Protected};
use crate::proof::Verdict;
use crate::text::Printable;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Audit {
    pub verdict: Verdict,
    pub strict: bool,
    pub protected: Vec<Protected>,
    /// What the names resolved to. The verdict says nothing of other addresses.
    pub addresses: Addresses,
    /// The worst first.
    pub findings: Vec<Finding>,
    pub other_paths: Vec<OtherPath>,
    pub warnings: Vec<Warning>,
}

/// A way to a protected server that avoids the middleware, or one that could not be ruled out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub cause: Cause,
    pub line: Option<u32>,
    /// The key of the network rule that admits the request.
    pub rule: Option<String>,
    pub message: String,
    /// A request that would get through, if the finding is about one.
    pub request: Option<String>,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    NotSelected,
    Excluded,
    OtherName,
    IpLiteral,
    AllowedIps,
    Wildcard,
    FailOpen,
    TlsSkip,
    RawTcp,
    Websocket,
    LaterStage,
    Unresolved,
    NotUnderstood,
    NothingProtected,
}

/// An endpoint that the middleware does not guard, and that is not known to lead to a protected server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OtherPath {
    pub line: u32,
    pub rule: String,
    pub host: String,
    pub ports: Vec<u16>,
}

/// A usual mistake that opens no path around the middleware by itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub mistake: Mistake,
    pub line: u32,
    /// Whether it is in an endpoint that admits a protected server.
    pub protected: bool,
    pub message: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mistake {
    NoProtocol,
    FullAccess,
    AuditOnly,
    AnyBinary,
    UnknownKey,
}

impl Finding {
    /// Something unknown about the policy as a whole.
    pub(super) fn general(cause: Cause, line: Option<u32>, message: String, fix: &str) -> Self {
        Self { verdict: Verdict::Unknown, cause, line, rule: None, message, request: None, fix: fix.into() }
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for finding in &self.findings {
            writeln!(f, "{finding}")?;
        }
        for OtherPath { line, rule, host, ports } in &self.other_paths {
            let label = if self.strict { "open" } else { "other" };
            let ports = ports.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
            let message = format!("rule `{rule}` reaches {host}:{ports} without the middleware");
            writeln!(f, "{label:8} line {line}: {}", Printable(message))?;
        }
        for Warning { line, message, fix, .. } in &self.warnings {
            writeln!(f, "warning  line {line}: {}\n         fix: {}", Printable(message), Printable(fix))?;
        }
        let covered = self.protected.iter().map(|server| match self.addresses.get(&server.host) {
            Some(addresses) => {
                format!(
                    "{server} at {}",
                    addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
                )
            }
            None if super::names::literal(&server.host).is_some() => server.to_string(),
            None => format!("{server} (not resolved)"),
        });
        let mut covered: Vec<_> = covered.collect();
        covered.dedup();
        if !covered.is_empty() {
            writeln!(f, "covers   {}", Printable(covered.join(", ")))?;
            writeln!(
                f,
                "         only these names and ports, and the addresses that they resolved to at this audit"
            )?;
        }
        write!(f, "verdict  {}", self.verdict)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!("line {line}: ")).unwrap_or_default();
        write!(f, "{:8} {line}{}", self.verdict, Printable(&self.message))?;
        if let Some(request) = &self.request {
            let label = if self.verdict == Verdict::Open { "gets through" } else { "may get through" };
            write!(f, "\n         {label}: {}", Printable(request))?;
        }
        write!(f, "\n         fix: {}", Printable(&self.fix))
    }
}
