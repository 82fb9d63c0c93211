//! Turns the proofs that a host puts in force into the gate's entries.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::store::Store;
use super::{Claims, ClaimsHash, Proof, Verdict};
use crate::authority::gate::{Gate, Source, Standing};
use crate::sandbox_id::SandboxId;
use crate::userfile::FileError;

/// What an `unknown` policy part does to a sandbox's calls.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, schemars::JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Strictness {
    /// Allow calls while the kernel part is closed and the policy part is not open
    #[default]
    Default,
    /// Allow calls only while both parts are closed
    Strict,
}

impl Strictness {
    pub fn admits(self, claims: &Claims) -> bool {
        let worst_allowed = if self == Self::Strict { Verdict::Closed } else { Verdict::Unknown };
        claims.kernel.verdict == Verdict::Closed && claims.policy.verdict <= worst_allowed
    }
}

/// One host's proofs.
pub struct Intake {
    source: Source,
    store: Arc<Store>,
    strictness: Strictness,
    known: HashMap<ClaimsHash, (SandboxId, Standing)>,
}

impl Intake {
    pub fn new(gate: &Arc<Gate>, store: Arc<Store>, strictness: Strictness) -> Self {
        Self { source: gate.source(), store, strictness, known: HashMap::new() }
    }

    pub fn knows(&self, hash: &ClaimsHash) -> bool {
        self.known.contains_key(hash)
    }

    /// Stores a proof first, so that no receipt ever names one that is not on disk. It blocks.
    pub fn learn(&mut self, proof: &Proof) -> Result<(), FileError> {
        self.store.keep(proof)?;
        let claims = &proof.claims;
        let servers = |audit: &super::policy::Audit| audit.protected.iter().map(|it| it.address()).collect();
        let standing = Standing {
            proof: proof.seal.claims_hash.0,
            admits: self.strictness.admits(claims),
            audited: claims.policy.audit.as_ref().map(servers),
        };
        self.known.insert(proof.seal.claims_hash, (claims.sandbox.clone(), standing));
        Ok(())
    }

    /// Makes these the host's proofs, and forgets the rest. A sandbox whose proof was not learnt has none.
    pub fn put_in_force(&mut self, hashes: &[ClaimsHash]) {
        self.known = hashes.iter().filter_map(|hash| self.known.remove_entry(hash)).collect();
        self.source.set(self.known.values().cloned());
    }

    /// The host has just confirmed them.
    pub fn renew(&self) {
        self.source.renew();
    }
}
