//! A signed revocation list, verified and ready for lookups.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use tenuo::{PublicKey, SignedRevocationList, WarrantId};

use super::RevocationEntry;
use crate::keys;
use crate::sandbox_id::SandboxId;

const CLOCK_TOLERANCE_SECS: u32 = 30;

pub struct RevocationList {
    /// The sandbox whose entry holds it, or `None` at the top level.
    pub sandbox: Option<SandboxId>,
    pub(super) peer_floor: Option<PathBuf>,
    /// Counted from the time in the signed list, so that loading an old list does not make it fresh.
    fresh_until: i64,
    content: Arc<Content>,
}

struct Content {
    issuer: PublicKey,
    version: u64,
    issued_at: i64,
    /// Sorted, without repeats.
    ids: Box<[[u8; 16]]>,
    ids_digest: [u8; 32],
    digest: [u8; 32],
}

impl RevocationList {
    pub fn revokes(&self, id: &WarrantId) -> bool {
        self.content.ids.binary_search(id.as_bytes()).is_ok()
    }

    pub fn is_stale(&self, now: i64) -> bool {
        now > self.fresh_until
    }

    pub fn issuer(&self) -> &PublicKey {
        &self.content.issuer
    }

    pub fn version(&self) -> u64 {
        self.content.version
    }

    /// The hash that receipts name the list by.
    pub fn digest(&self) -> [u8; 32] {
        self.content.digest
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = WarrantId> {
        self.content.ids.iter().copied().map(WarrantId::from_bytes)
    }

    /// A hash that stays the same when the same ids are signed again.
    pub(super) fn ids_digest(&self) -> [u8; 32] {
        self.content.ids_digest
    }
}

impl fmt::Display for RevocationList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe(self.sandbox.as_ref(), &keys::to_hex(self.issuer())))
    }
}

pub(super) fn describe(sandbox: Option<&SandboxId>, issuer: &str) -> String {
    match sandbox {
        Some(id) => format!("the revocation list of sandbox {id}"),
        None => format!("the revocation list of issuer {issuer:.16}"),
    }
}

/// Decodes a list whose signature by the issuer that it names is good.
pub(super) fn decode(entry: &RevocationEntry) -> Result<SignedRevocationList, &'static str> {
    let compact: String = entry.signed_list_base64.split_whitespace().collect();
    let list = SignedRevocationList::from_base64(&compact)
        .or(Err("signed_list_base64 is not the standard base64 of a Tenuo revocation list"))?;
    list.verify(list.issuer()).or(Err("the revocation list's signature is not valid"))?;
    Ok(list)
}

/// Loads the lists of one policy. Sandboxes that repeat a list share one copy.
pub(super) struct Loader {
    now: i64,
    seen: HashMap<String, Arc<Content>>,
}

impl Loader {
    pub fn new(now: i64) -> Self {
        Self { now, seen: HashMap::new() }
    }

    pub fn load(
        &mut self,
        entry: &RevocationEntry,
        sandbox: Option<&SandboxId>,
    ) -> Result<Arc<RevocationList>, &'static str> {
        let content = match self.seen.get(&entry.signed_list_base64) {
            Some(content) => content.clone(),
            None => {
                let content = Arc::new(Content::new(&decode(entry)?)?);
                self.seen.insert(entry.signed_list_base64.clone(), content.clone());
                content
            }
        };
        if content.issued_at
            > self.now + i64::from(entry.clock_tolerance_secs.unwrap_or(CLOCK_TOLERANCE_SECS))
        {
            return Err("the revocation list is dated in the future; check this clock and its signer's");
        }
        let lasts = |secs: std::num::NonZeroU64| content.issued_at.saturating_add_unsigned(secs.get());
        Ok(Arc::new(RevocationList {
            sandbox: sandbox.cloned(),
            peer_floor: entry.rollback_floor_path.clone(),
            fresh_until: entry.max_staleness_secs.map_or(i64::MAX, lasts),
            content,
        }))
    }
}

impl Content {
    fn new(list: &SignedRevocationList) -> Result<Self, &'static str> {
        // An entry that is no warrant's id revokes nothing, in Tenuo as here.
        let parsed = list.revoked_ids().iter().filter_map(|id| WarrantId::from_string(id.trim()).ok());
        let mut ids: Vec<_> = parsed.map(|id| *id.as_bytes()).collect();
        ids.sort_unstable();
        ids.dedup();
        Ok(Self {
            issuer: list.issuer().clone(),
            version: list.version(),
            issued_at: list.issued_at().timestamp(),
            ids_digest: Sha256::digest(ids.as_flattened()).into(),
            ids: ids.into(),
            digest: tenuo::srl_commitment_digest(
                &list.to_bytes().or(Err("the revocation list cannot be encoded"))?,
            ),
        })
    }
}
