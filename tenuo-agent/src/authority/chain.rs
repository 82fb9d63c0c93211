//! Warrant chains whose signatures and links were verified once.
//!
//! Only what cannot change is remembered. Trust, lifetime, revocation and expiry are checked on each call.

use std::sync::Arc;

use ed25519_dalek::VerifyingKey;
use tenuo::planes::DEFAULT_CLOCK_TOLERANCE_SECS;
use tenuo::wire::{self, WarrantStack};
use tenuo::{ApprovalGateMap, Authorizer, ErrorCode, PublicKey, Warrant, WarrantId};

use super::Denial;
use super::cache::Cache;
use super::decision::Evidence;
use super::policy::Sandbox;
use crate::warrant::{check_chain, decode_links, footprint};

/// The bound on the cache, by an estimate that errs on the high side.
const CACHE_BYTES: u64 = 128 << 20;

pub struct Chain {
    pub root: PublicKey,
    pub leaf: Warrant,
    /// The leaf's holder, whom Tenuo has already refused if its key is weak.
    pub holder: VerifyingKey,
    /// The whole chain, if its leaf has gates, since approvals are checked against all of it.
    pub gated: Vec<Warrant>,
    pub leaf_id: String,
    pub gates: Result<Option<ApprovalGateMap>, ErrorCode>,
    /// The chain as receipts hold it.
    pub encoded: Vec<u8>,
    links: Vec<Link>,
}

struct Link {
    id: WarrantId,
    issued_at: u64,
    expires_at: u64,
}

/// What a chain is held against.
#[derive(Clone, Copy)]
pub struct Trust<'a> {
    pub sandbox: &'a Sandbox,
    pub max_lifetime_secs: u64,
    pub now: i64,
}

pub struct ChainCache(Cache<Arc<Chain>>);

impl ChainCache {
    pub fn new() -> Self {
        Self::with_bound(CACHE_BYTES)
    }

    pub fn with_bound(bytes: u64) -> Self {
        Self(Cache::new((bytes >> 17) as usize, bytes))
    }

    pub fn bytes(&self) -> u64 {
        self.0.bytes()
    }

    pub fn sweep(&self) {
        self.0.sweep();
    }

    /// The chain in `text`, if it is good now. One that can be read is left in `evidence` either way.
    pub fn verify(
        &self,
        text: &str,
        trust: Trust<'_>,
        evidence: &mut Evidence,
    ) -> Result<Arc<Chain>, Denial> {
        if let Some(chain) = self.0.get(text) {
            evidence.chain = Some(chain.clone());
            chain.check_standing(trust)?;
            chain.check_dates(trust.now)?;
            return Ok(chain);
        }
        let warrants = WarrantStack(decode_links(text).map_err(|error| Denial::invalid(error.to_string()))?);
        let chain = Arc::new(Chain::new(&warrants).ok_or(ErrorCode::InvalidPayloadStructure)?);
        evidence.chain = Some(chain.clone());
        chain.check_standing(trust)?;
        check_chain(&warrants.0)?;
        chain.authorizer().verify_chain_as_of(&warrants.0, trust.now)?;
        self.0.insert(text, chain.clone(), (text.len() + chain.footprint()) as u64);
        Ok(chain)
    }
}

impl Chain {
    fn new(stack: &WarrantStack) -> Option<Self> {
        let (root, leaf) = (stack.0.first()?, stack.0.last()?);
        let link = |it: &Warrant| Link {
            id: it.id().clone(),
            issued_at: it.payload.issued_at,
            expires_at: it.payload.expires_at,
        };
        let gates = leaf.approval_gate_map().map_err(|error| error.code());
        Some(Self {
            root: root.issuer().clone(),
            leaf: leaf.clone(),
            holder: VerifyingKey::from_bytes(&leaf.authorized_holder().to_bytes()).ok()?,
            leaf_id: leaf.id().to_string(),
            gated: if matches!(gates, Ok(Some(_))) { stack.0.clone() } else { Vec::new() },
            gates,
            encoded: wire::encode_stack(stack).ok()?,
            links: stack.0.iter().map(link).collect(),
        })
    }

    /// Tenuo's verifier, for a chain whose root is already known to be trusted.
    pub fn authorizer(&self) -> Authorizer {
        Authorizer::new().with_trusted_root(self.root.clone())
    }

    fn footprint(&self) -> usize {
        self.encoded.len() + self.gated.iter().chain([&self.leaf]).map(footprint).sum::<usize>()
    }

    fn check_standing(&self, trust: Trust<'_>) -> Result<(), ErrorCode> {
        if self
            .links
            .iter()
            .any(|link| link.expires_at.saturating_sub(link.issued_at) > trust.max_lifetime_secs)
        {
            return Err(ErrorCode::TTLExceeded);
        }
        if trust.sandbox.lists.iter().any(|list| self.links.iter().any(|link| list.revokes(&link.id))) {
            return Err(ErrorCode::WarrantRevoked);
        }
        trust.sandbox.trusts(&self.root).ok_or(ErrorCode::UntrustedRoot)
    }

    fn check_dates(&self, now: i64) -> Result<(), ErrorCode> {
        let now = now.max(0).cast_unsigned();
        self.links.iter().try_for_each(|link| match link {
            _ if now >= link.expires_at => Err(ErrorCode::WarrantExpired),
            _ if link.issued_at > now + DEFAULT_CLOCK_TOLERANCE_SECS.cast_unsigned() => {
                Err(ErrorCode::IssuedInFuture)
            }
            _ => Ok(()),
        })
    }
}
