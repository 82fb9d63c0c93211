//! Turns the proofs that a host puts in force into the gate's entries.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::store::{Store, TOUCH};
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
    touched: Instant,
}

impl Intake {
    pub fn new(gate: &Arc<Gate>, store: Arc<Store>, strictness: Strictness) -> Self {
        Self { source: gate.source(), store, strictness, known: HashMap::new(), touched: Instant::now() }
    }

    pub fn knows(&self, hash: &ClaimsHash) -> bool {
        self.known.contains_key(hash)
    }

    /// Stores a proof first, so that no receipt ever names one that is not on disk. It blocks.
    pub fn learn(&mut self, proof: &Proof) -> Result<(), FileError> {
        let is_new = self.store.keep(proof)?;
        let claims = &proof.claims;
        let servers = |audit: &super::policy::Audit| audit.protected.iter().map(|it| it.address()).collect();
        let standing = Standing {
            proof: proof.seal.claims_hash.0,
            admits: self.strictness.admits(claims),
            audited: claims.policy.audit.as_ref().map(servers),
            is_cited: AtomicBool::new(!is_new).into(),
        };
        self.known.insert(proof.seal.claims_hash, (claims.sandbox.clone(), standing));
        Ok(())
    }

    /// Makes these the host's proofs, and forgets the rest. A sandbox whose proof was not learnt has none.
    pub fn put_in_force(&mut self, hashes: &[ClaimsHash]) {
        let kept = hashes.iter().filter_map(|hash| self.known.remove_entry(hash)).collect();
        let withdrawn = std::mem::replace(&mut self.known, kept);
        self.source.set(self.known.values().cloned());
        // The gate has let go of these, so one that no call has met is evidence of nothing.
        let unmet = withdrawn.into_iter().filter(|(_, (_, standing))| !standing.is_cited.load(Relaxed));
        unmet.for_each(|(hash, _)| self.store.discard(hash));
    }

    /// The host has just confirmed them.
    pub fn renew(&mut self) {
        self.source.renew();
        if self.touched.elapsed() > TOUCH {
            self.touched = Instant::now();
            self.known.keys().for_each(|&hash| self.store.touch(hash));
        }
    }
}
