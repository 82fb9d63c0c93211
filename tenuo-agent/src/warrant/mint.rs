//! Makes a root warrant, or a narrower link below a chain.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tenuo::{ApprovalGateMap, ConstraintSet, PublicKey, SigningKey, ToolApprovalGate, Warrant};

use super::ANY;
use super::capabilities::{constraints_on, describe};
use super::{Capabilities, Chain, ChainError, InvalidChain, TooCostly, check_chain};
use crate::keys;

/// What a root warrant allows.
#[derive(Clone, Debug)]
pub struct Grant {
    pub capabilities: Capabilities,
    pub gate: Option<Gate>,
    pub ttl: Duration,
    /// Whether its holder is barred from delegating.
    pub terminal: bool,
}

/// Tools whose every call needs `threshold` of the `approvers` to sign it.
#[derive(Clone, Debug)]
pub struct Gate {
    pub tools: BTreeSet<String>,
    pub approvers: Vec<PublicKey>,
    pub threshold: u32,
}

/// What a holder passes on. The parent's approval gates always carry over.
#[derive(Clone, Debug)]
pub struct Narrowing {
    /// Tools that keep the parent's constraints.
    pub tools: Vec<String>,
    /// Tools with tighter constraints. An argument that is not named keeps the parent's.
    pub tightened: Capabilities,
    /// Cut short to the parent's expiry.
    pub ttl: Duration,
    pub terminal: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum MintError {
    #[error("approval is required for `{0}`, which the warrant does not grant; check the spelling")]
    GateWithoutTool(String),
    #[error("approval for `{0}` would hold no call; name each tool exactly, with no `*` or stray spaces")]
    GateNotExact(String),
    #[error(
        "{threshold} approvals cannot come from {approvers} different approvers; ask for 1 to {approvers}"
    )]
    Threshold { threshold: u32, approvers: usize },
    #[error("the parent warrant is held by key {0}, and only that key can delegate it")]
    NotHolder(String),
    #[error("the parent warrant is terminal, so it cannot be delegated")]
    Terminal,
    #[error("the parent warrant does not grant `{tool}`; it grants {granted}")]
    ToolNotHeld { tool: String, granted: String },
    #[error("`{tool}` would allow more than the parent warrant does; a delegation can only narrow")]
    Wider { tool: String, source: tenuo::Error },
    #[error("cannot make the warrant")]
    Tenuo(#[from] tenuo::Error),
    #[error(transparent)]
    Chain(#[from] ChainError),
    #[error(transparent)]
    Cost(#[from] TooCostly),
}

impl From<InvalidChain> for MintError {
    fn from(error: InvalidChain) -> Self {
        match error {
            InvalidChain::Cost(cost) => cost.into(),
            InvalidChain::Links(links) => links.into(),
        }
    }
}

impl Grant {
    pub fn mint(&self, issuer: &SigningKey, holder: &PublicKey) -> Result<Chain, MintError> {
        let mut builder = Warrant::builder().holder(holder.clone()).ttl(self.ttl);
        for (tool, constraints) in &self.capabilities.tools {
            builder = builder.capability(tool, constraints.clone());
        }
        if self.terminal {
            builder = builder.max_depth(0);
        }
        if let Some(gate) = &self.gate {
            let mut approvers = gate.approvers.clone();
            approvers.sort_by_key(PublicKey::to_bytes);
            approvers.dedup();
            if !(1..=approvers.len()).contains(&(gate.threshold as usize)) {
                return Err(MintError::Threshold { threshold: gate.threshold, approvers: approvers.len() });
            }
            let mut gates = ApprovalGateMap::new();
            for tool in &gate.tools {
                // Tenuo looks a gate up by the called tool's name, and never falls back to `*`.
                if tool.contains(ANY) || tool.is_empty() || tool.trim() != tool {
                    return Err(MintError::GateNotExact(tool.clone()));
                }
                if !self.capabilities.tools.contains_key(tool) && !self.capabilities.tools.contains_key(ANY) {
                    return Err(MintError::GateWithoutTool(tool.clone()));
                }
                gates.insert(tool.clone(), ToolApprovalGate::whole_tool());
            }
            builder = builder
                .required_approvers(approvers)
                .min_approvals(gate.threshold)
                .extension(tenuo::APPROVAL_GATE_EXTENSION_KEY, tenuo::encode_approval_gate_map(&gates)?);
        }
        let chain = Chain::new(vec![builder.build(issuer)?])?;
        check_chain(chain.links())?;
        Ok(chain)
    }
}

impl Narrowing {
    /// The chain with a new link for `child`, signed by the `key` that holds `parent`.
    pub fn mint(&self, parent: &Chain, key: &SigningKey, child: &PublicKey) -> Result<Chain, MintError> {
        let leaf = parent.leaf();
        if *leaf.authorized_holder() != key.public_key() {
            return Err(MintError::NotHolder(keys::to_hex(leaf.authorized_holder())));
        }
        if leaf.is_terminal() {
            return Err(MintError::Terminal);
        }
        let mut builder = leaf.attenuate().holder(child.clone()).ttl_capped_to_parent(self.ttl);
        for (tool, constraints) in self.below(leaf)? {
            builder = builder.tool(tool, constraints);
        }
        if self.terminal {
            builder = builder.max_depth(leaf.depth() + 1);
        }
        let chain = Chain::new([parent.links(), &[builder.build(key)?]].concat())?;
        chain.verify_links()?;
        Ok(chain)
    }

    /// Whether a chain that someone else minted ends in the link that was asked for.
    pub fn describes(&self, chain: &Chain, child: &PublicKey) -> bool {
        let [.., parent, leaf] = chain.links() else { return false };
        chain.verify_links().is_ok()
            && leaf.authorized_holder() == child
            && leaf.lifetime_secs() <= self.ttl.as_secs()
            && (leaf.is_terminal() || !self.terminal)
            && self.below(parent).is_ok_and(|tools| {
                let shown = |tools: &BTreeMap<String, ConstraintSet>| {
                    tools.iter().map(|(tool, it)| (tool.clone(), describe(it))).collect::<Vec<_>>()
                };
                leaf.capabilities().map(shown) == Some(shown(&tools))
            })
    }

    /// The child's tools and constraints.
    fn below(&self, parent: &Warrant) -> Result<BTreeMap<String, ConstraintSet>, MintError> {
        let mut tools = BTreeMap::new();
        for tool in self.tools.iter().chain(self.tightened.tools.keys()) {
            let held = constraints_on(parent, tool).ok_or_else(|| MintError::ToolNotHeld {
                tool: tool.clone(),
                granted: parent.tools().join(", "),
            })?;
            let mut constraints = held.clone();
            for (argument, tighter) in
                self.tightened.tools.get(tool).into_iter().flat_map(ConstraintSet::iter)
            {
                constraints.insert(argument, tighter.clone());
            }
            held.validate_attenuation(&constraints)
                .map_err(|source| MintError::Wider { tool: tool.clone(), source })?;
            tools.insert(tool.clone(), constraints);
        }
        Ok(tools)
    }
}
