//! The trust policy: which issuers each sandbox trusts, and where their warrants may be used.

mod document;
pub mod edit;
mod file;
mod floors;
mod follow;
mod live;
mod revocation;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use tenuo::PublicKey;

use super::lane::Lane;
use super::rate::Meter;
use crate::sandbox_id::SandboxId;
use crate::statefile::StateError;
use crate::userfile::FileError;
pub use document::{
    ANY, Destination, Document, ForwardProof, McpOptions, Name, PathProof, RevocationEntry, Root,
    SandboxEntry, same_host,
};
pub use file::{PolicyFile, signature_path};
pub use live::{LivePolicy, PolicySource};
pub use revocation::RevocationList;

#[derive(Debug, thiserror::Error)]
pub enum PolicyError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    State(#[from] StateError),
    #[error("{path} is not a valid trust policy")]
    Syntax { path: PathBuf, source: serde_json::Error },
    #[error("the policy is not signed; `tenuo-agent policy sign` writes {0}")]
    Unsigned(PathBuf),
    #[error(
        "{0} is not the signing key's signature of this policy: either this is another key than the one that signed it, or the policy has changed, if only in its line ends or encoding; check the key first, and only then review the policy and run `tenuo-agent policy sign`"
    )]
    Signature(PathBuf),
    #[error("{place}: {problem}")]
    Rule { place: String, problem: &'static str },
    #[error(
        "{what} has version {offered}, and version {floor} was in force; give it a higher version (the record is {record})"
    )]
    Rollback { what: String, offered: u64, floor: u64, record: PathBuf },
    #[error("{0} was in force and is gone; restore it, or replace it by a newer list")]
    ListDropped(String),
    #[error(
        "{list} is gone, and its issuer's top-level list lacks {count} of its ids, such as {first}; \
         `tenuo-agent revoke` them, or restore it"
    )]
    IdsDropped { list: String, count: usize, first: tenuo::WarrantId },
    #[error("{0}")]
    Edit(String),
}

/// A policy that is ready to decide with.
pub struct Policy {
    pub version: u64,
    pub valid_until: Option<i64>,
    pub max_warrant_lifetime_secs: u64,
    pub approval_replay_protection: bool,
    /// SHA-256 of the file.
    pub digest: [u8; 32],
    sandboxes: HashMap<SandboxId, Sandbox>,
    /// The lists at the top level.
    lists: Vec<Arc<RevocationList>>,
}

pub struct Sandbox {
    pub entry: SandboxEntry,
    pub roots_digest: [u8; 32],
    /// The sandbox's own list, if any, and then those at the top level that its roots signed.
    pub lists: Vec<Arc<RevocationList>>,
    pub(super) meter: Arc<Meter>,
    pub(super) lane: Arc<Lane>,
}

impl Sandbox {
    pub fn trusts(&self, key: &PublicKey) -> bool {
        self.entry.trusts(key)
    }
}

impl SandboxEntry {
    pub fn trusts(&self, key: &PublicKey) -> bool {
        self.trusted_roots.iter().any(|root| root.0 == *key)
    }
}

impl Policy {
    /// Verifies the revocation lists, and indexes the rest.
    pub fn new(document: Document, digest: [u8; 32], now: i64) -> Result<Self, PolicyError> {
        let mut loader = revocation::Loader::new(now);
        let mut shared = Vec::<Arc<RevocationList>>::new();
        for (index, entry) in document.revocations.iter().enumerate() {
            let rule = |problem| PolicyError::Rule { place: format!("revocations[{index}]"), problem };
            let list = loader.load(entry, None).map_err(rule)?;
            if shared.iter().any(|other| other.issuer() == list.issuer()) {
                return Err(rule("an earlier list has the same signer; keep one for each"));
            }
            shared.push(list);
        }
        let mut sandboxes = HashMap::with_capacity(document.sandboxes.len());
        for (id, mut entry) in document.sandboxes {
            let rule = |problem| PolicyError::Rule { place: format!("sandbox {id}"), problem };
            let own = entry
                .revocation
                .take()
                .map(|list| loader.load(&list, Some(&id)))
                .transpose()
                .map_err(rule)?;
            if own.as_ref().is_some_and(|list| !entry.trusts(list.issuer())) {
                return Err(rule("the revocation list is not signed by one of its trusted roots"));
            }
            let lists = own
                .into_iter()
                .chain(shared.iter().filter(|it| entry.trusts(it.issuer())).cloned())
                .collect();
            let roots: Vec<_> = entry.trusted_roots.iter().map(|root| root.0.to_bytes()).collect();
            let roots_digest = tenuo::trusted_roots_digest(&roots);
            sandboxes.insert(
                id,
                Sandbox { entry, roots_digest, lists, meter: Arc::default(), lane: Arc::default() },
            );
        }
        Ok(Self {
            version: document.version.get(),
            valid_until: document.valid_until.map(|time| time.get().try_into().unwrap_or(i64::MAX)),
            max_warrant_lifetime_secs: document.max_warrant_lifetime_secs.get(),
            approval_replay_protection: document.approval_replay_protection,
            digest,
            sandboxes,
            lists: shared,
        })
    }

    /// Has each sandbox that stays go on with what it has used of its share.
    fn take_over_from(&mut self, old: &Self) {
        for (id, sandbox) in &mut self.sandboxes {
            if let Some(old) = old.sandbox(id) {
                (sandbox.meter, sandbox.lane) = (old.meter.clone(), old.lane.clone());
            }
        }
    }

    pub fn sandbox(&self, id: &SandboxId) -> Option<&Sandbox> {
        self.sandboxes.get(id)
    }

    pub fn sandboxes(&self) -> impl ExactSizeIterator<Item = (&SandboxId, &Sandbox)> {
        self.sandboxes.iter()
    }

    pub fn is_expired(&self, now: i64) -> bool {
        self.valid_until.is_some_and(|until| now >= until)
    }

    /// Why the policy, though well formed, denies calls now.
    pub fn lapse(&self, now: i64) -> Option<String> {
        if self.is_expired(now) {
            return Some("the policy is past its valid_until; publish a newer one".into());
        }
        let stale =
            self.sandboxes.values().flat_map(|sandbox| &sandbox.lists).find(|list| list.is_stale(now))?;
        Some(format!(
            "{stale} is older than its max_staleness_secs; `tenuo-agent revoke --refresh` signs it anew"
        ))
    }

    /// Each revocation list, once.
    fn all_lists(&self) -> impl Iterator<Item = &Arc<RevocationList>> {
        let own = self.sandboxes.values().filter_map(|it| it.lists.first()).filter(|it| it.sandbox.is_some());
        self.lists.iter().chain(own)
    }
}
