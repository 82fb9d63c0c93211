//! What a chain allows, for people and for scripts.

use std::collections::BTreeMap;
use std::fmt;

use chrono::{DateTime, SecondsFormat, Utc};
use serde::Serialize;
use serde_json::{Map, Value};
use tenuo::Warrant;

use super::{Chain, capabilities};
use crate::keys;
use crate::text::Printable;

/// The held warrant's fields, and the links above it.
#[derive(Debug, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    leaf: Link,
    /// The number of links.
    depth: usize,
    root: String,
    /// Root first.
    parents: Vec<Link>,
}

#[derive(Debug, Serialize)]
struct Link {
    warrant_id: String,
    issuer: String,
    holder: String,
    issued_at: DateTime<Utc>,
    expires_at: DateTime<Utc>,
    terminal: bool,
    tools: BTreeMap<String, Map<String, Value>>,
    /// Tools that take arguments besides those that are constrained.
    open_tools: Vec<String>,
    approval: Option<Approval>,
}

#[derive(Debug, Serialize)]
struct Approval {
    tools: Vec<String>,
    approvers: Vec<String>,
    min_approvals: u32,
}

impl Summary {
    pub fn of(chain: &Chain) -> Self {
        let depth = chain.links().len();
        Self {
            leaf: Link::of(chain.leaf()),
            depth,
            root: keys::to_hex(chain.root_issuer()),
            parents: chain.links()[..depth - 1].iter().map(Link::of).collect(),
        }
    }
}

impl Link {
    fn of(warrant: &Warrant) -> Self {
        let tools = warrant.capabilities().into_iter().flatten();
        Self {
            warrant_id: warrant.id().to_string(),
            issuer: keys::to_hex(warrant.issuer()),
            holder: keys::to_hex(warrant.authorized_holder()),
            issued_at: warrant.issued_at(),
            expires_at: warrant.expires_at(),
            terminal: warrant.is_terminal(),
            tools: tools.clone().map(|(tool, it)| (tool.clone(), capabilities::describe(it))).collect(),
            open_tools: tools
                .filter(|(_, it)| it.is_empty() || it.allow_unknown())
                .map(|(tool, _)| tool.clone())
                .collect(),
            approval: warrant.approval_gate_map().ok().flatten().map(|gates| Approval {
                tools: gates.tools().cloned().collect(),
                approvers: warrant.required_approvers().into_iter().flatten().map(keys::to_hex).collect(),
                min_approvals: warrant.approval_threshold(),
            }),
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let leaf = &self.leaf;
        writeln!(f, "warrant  {}", leaf.warrant_id)?;
        writeln!(f, "holder   {}", leaf.holder)?;
        writeln!(f, "root     {}", self.root)?;
        for parent in &self.parents {
            writeln!(f, "parent   {}", parent.warrant_id)?;
        }
        writeln!(f, "depth    {}{}", self.depth, if leaf.terminal { ", cannot be delegated" } else { "" })?;
        for (tool, constraints) in &leaf.tools {
            let mut shown: Vec<_> = constraints.iter().map(|(name, it)| format!("{name}={it}")).collect();
            shown.extend(leaf.open_tools.contains(tool).then(|| "any other argument".into()));
            writeln!(f, "tool     {}", Printable(format!("{tool}({})", shown.join(", "))))?;
        }
        if let Some(Approval { tools, approvers, min_approvals }) = &leaf.approval {
            let tools = Printable(tools.join(", "));
            writeln!(f, "approval {tools}: {min_approvals} of {} approvers", approvers.len())?;
        }
        write!(f, "expires  {}", leaf.expires_at.to_rfc3339_opts(SecondsFormat::Secs, true))
    }
}
