//! An operator's changes to a policy file. Each is checked, versioned, signed and written whole.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::num::NonZeroU64;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tenuo::{PublicKey, SignedRevocationList, SigningKey, WarrantId};

use super::{ANY, Destination, Document, Name, PolicyError, PolicyFile, RevocationEntry, Root, SandboxEntry};
use super::{revocation, signature_path};
use crate::clock::unix_now;
use crate::sandbox_id::SandboxId;
use crate::statefile::write_error;
use crate::userfile::{self, folder_of};

pub const DEFAULT_LIFETIME_SECS: NonZeroU64 = NonZeroU64::new(3600).unwrap();

/// A policy that is being changed. Other editors wait until it is dropped.
pub struct Editor {
    pub document: Document,
    path: PathBuf,
    old: Option<PolicyFile>,
    _lock: File,
}

impl Editor {
    /// Opens the policy at `path`, or starts an empty one if there is none.
    pub fn open_or_start(path: &Path) -> Result<Self, PolicyError> {
        let dir = folder_of(path);
        let lock = fs::create_dir_all(dir).and_then(|()| File::open(dir)).map_err(write_error(dir))?;
        lock.lock().map_err(write_error(dir))?;
        let old = path.exists().then(|| PolicyFile::read(path)).transpose()?;
        let document = old.as_ref().map_or(Ok(Document::new(DEFAULT_LIFETIME_SECS)), PolicyFile::document)?;
        Ok(Self { document, path: path.into(), old, _lock: lock })
    }

    pub fn open(path: &Path) -> Result<Self, PolicyError> {
        if !path.exists() {
            return Err(PolicyError::Edit(format!(
                "{} does not exist; `policy add` makes it",
                path.display()
            )));
        }
        Self::open_or_start(path)
    }

    pub fn is_new(&self) -> bool {
        self.old.is_none()
    }

    pub fn is_signed(&self) -> bool {
        !self.is_new() && signature_path(&self.path).exists()
    }

    pub fn is_signed_by(&self, key: &PublicKey) -> bool {
        self.old.as_ref().is_some_and(|old| old.verify(key).is_ok())
    }

    /// Adds roots and a destination to a sandbox, which keeps what it has.
    pub fn add(&mut self, id: SandboxId, roots: &[PublicKey], destination: Destination) -> &mut SandboxEntry {
        let entry = self.document.sandboxes.entry(id).or_default();
        for root in roots {
            if !entry.trusts(root) {
                entry.trusted_roots.push(Root(root.clone()));
            }
        }
        let same = |it: &&mut Destination| {
            (&it.host, it.port, &it.path) == (&destination.host, destination.port, &destination.path)
        };
        match entry.destinations.iter_mut().find(same) {
            Some(known) => {
                known.tools.extend(destination.tools);
                if let Some(any) = known.tools.take(ANY) {
                    known.tools = BTreeSet::<Name>::from([any]);
                }
            }
            None => entry.destinations.push(destination),
        }
        entry
    }

    /// Adds `ids` to the top-level list of `issuer`, and to its lists in sandboxes' entries, and signs each
    /// anew. Gives the top-level list.
    pub fn revoke(
        &mut self,
        issuer: &SigningKey,
        ids: &[WarrantId],
    ) -> Result<&mut RevocationEntry, PolicyError> {
        let public = issuer.public_key();
        let Document { sandboxes, revocations, .. } = &mut self.document;
        if !sandboxes.values().any(|sandbox| sandbox.trusts(&public)) {
            let problem = "no sandbox trusts this key, so its list would revoke nothing; give the key that issued the root warrant";
            return Err(PolicyError::Edit(problem.into()));
        }
        let decode = |entry: &RevocationEntry| {
            revocation::decode(entry).map_err(|problem| PolicyError::Edit(problem.into()))
        };
        for entry in sandboxes.values_mut().filter_map(|sandbox| sandbox.revocation.as_mut()) {
            let old = decode(entry)?;
            if *old.issuer() == public {
                entry.signed_list_base64 = extended(Some(&old), ids, issuer)?;
            }
        }
        let shared = revocations.iter().map(decode).collect::<Result<Vec<_>, _>>()?;
        let at = shared.iter().position(|list| *list.issuer() == public).unwrap_or_else(|| {
            revocations.push(RevocationEntry::default());
            shared.len()
        });
        revocations[at].signed_list_base64 = extended(shared.get(at), ids, issuer)?;
        Ok(&mut revocations[at])
    }

    /// Writes the policy under its next version, and gives it.
    pub fn save(mut self, signer: Option<&SigningKey>) -> Result<Document, PolicyError> {
        if let Some(old) = &self.old {
            // Signing on top of a change that nobody signed would vouch for that change.
            if let Some(key) = signer.filter(|_| self.is_signed()) {
                old.verify(&key.public_key())?;
            }
            self.document.version = self.document.version.saturating_add(1);
        }
        let text = serde_json::to_string_pretty(&self.document)
            .map_err(|source| PolicyError::Syntax { path: self.path.clone(), source })?;
        let new = PolicyFile::new(&self.path, (text + "\n").into_bytes());
        new.policy(unix_now())?;
        // The signature goes first: a reader that finds the new policy then finds its signature.
        if let Some(key) = signer {
            new.sign(key)?;
        }
        let target = fs::canonicalize(&self.path).unwrap_or(self.path);
        let mode = fs::metadata(&target).map_or(0o644, |old| old.permissions().mode() & 0o777);
        userfile::replace(&target, &new.bytes, mode)?;
        Ok(self.document)
    }
}

/// The list after `old`, which also holds `ids`.
fn extended(
    old: Option<&SignedRevocationList>,
    ids: &[WarrantId],
    key: &SigningKey,
) -> Result<String, PolicyError> {
    let known = old.into_iter().flat_map(|list| list.revoked_ids().iter().cloned());
    let all: BTreeSet<String> = known.chain(ids.iter().map(WarrantId::to_string)).collect();
    let version = old.map_or(1, |list| list.version().saturating_add(1));
    let list = SignedRevocationList::builder().revoke_all(all).version(version).build(key);
    list.and_then(|list| list.to_base64()).map_err(|error| PolicyError::Edit(error.to_string()))
}
