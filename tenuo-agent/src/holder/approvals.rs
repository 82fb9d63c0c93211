//! The folder of calls that wait for approval, and of the approvals that have come.
//!
//! `pending/<hash>.json` and `approved/<hash>.<nonce>.cbor` are laid out as tenuo-openshell's.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use tenuo::approval::{ApprovalPayload, SignedApproval};
use tenuo::{ApprovalRequest, Warrant, meta_envelope};

use super::{Pending, now};
use crate::keys;
use crate::text::Printable;
use crate::userfile::{self, FileError};
use crate::warrant::{Chain, token};

/// Past this many waiting calls, each new one pushes out the oldest.
pub const MAX_PENDING: usize = 64;
const MAX_FILE_BYTES: u64 = 2 << 20;

#[derive(Clone, Debug)]
pub struct Approvals {
    dir: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum ApprovalError {
    #[error(
        "this is not a signed approval (base64 in UTF-8, or CBOR), or it was cut or changed after signing"
    )]
    Malformed,
    #[error("the approval has expired; approve the call again")]
    Expired,
    #[error(transparent)]
    File(#[from] FileError),
}

/// What there is for a call that needs approval.
pub(super) enum Claim {
    /// Enough approvals, encoded. They have left the folder, so no other call gets them.
    Granted(Vec<String>),
    /// Too few, so the call is recorded as pending.
    Short { got: usize },
}

impl Approvals {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.into() }
    }

    /// Stores an approval, in base64 or raw CBOR, and gives the hash of the call that it is for.
    pub fn install(&self, bytes: &[u8]) -> Result<String, ApprovalError> {
        let (approval, payload) = decode(bytes)?;
        let hash = const_hex::encode(payload.request_hash);
        let path = self.dir.join(format!("approved/{hash}.{}.cbor", const_hex::encode(payload.nonce)));
        let encoded = meta_envelope::encode_approval(&approval).map_err(|_| ApprovalError::Malformed)?;
        userfile::replace(
            &path,
            &BASE64_STANDARD.decode(encoded).map_err(|_| ApprovalError::Malformed)?,
            0o600,
        )?;
        Ok(hash)
    }

    /// The calls that wait under a warrant that has not expired, oldest first.
    pub fn pending(&self) -> Vec<Pending> {
        let mut records: Vec<_> = self.records().into_iter().map(|(_, record)| record).collect();
        records.retain(|record| record.request.warrant_expires_at > now());
        for record in &mut records {
            let installed = self.installed_for(&record.request);
            record.approved_by = installed.iter().map(|(_, it)| keys::to_hex(&it.approver_key)).collect();
        }
        records
    }

    /// Takes the approvals that a call needs, or records that it waits for them.
    pub(super) fn claim(&self, request: ApprovalRequest, chain: &Chain) -> Result<Claim, FileError> {
        let _lock = self.lock()?;
        let record = self.dir.join(format!("pending/{}.json", const_hex::encode(request.request_hash)));
        let installed = self.installed_for(&request);
        let Some(enough) = installed.get(..request.min_approvals.max(1) as usize) else {
            if !record.exists() {
                self.make_room();
                userfile::replace(&record, json(&Pending::new(request, chain)).as_bytes(), 0o600)?;
            }
            return Ok(Claim::Short { got: installed.len() });
        };
        let encoded: Vec<_> =
            enough.iter().filter_map(|(_, it)| meta_envelope::encode_approval(it).ok()).collect();
        userfile::replace(&self.dir.join("last-sent"), encoded.join("\n").as_bytes(), 0o600)?;
        for (path, _) in enough {
            fs::remove_file(path).map_err(|source| FileError::Write { path: path.clone(), source })?;
        }
        discard(&record);
        Ok(Claim::Granted(encoded))
    }

    /// Puts back approvals whose call is known not to have run, so that nobody has to be asked twice.
    pub(super) fn give_back(&self, encoded: &[String]) {
        for approval in encoded {
            if let Err(error @ ApprovalError::File(_)) = self.install(approval.as_bytes()) {
                tracing::warn!("an unused approval is lost: {}", crate::text::error_chain(&error));
            }
        }
    }

    /// The approvals of the latest call that carried any.
    pub(super) fn last_sent(&self) -> Result<Vec<String>, FileError> {
        Ok(userfile::read_text(&self.dir.join("last-sent"), MAX_FILE_BYTES)?
            .lines()
            .map(Into::into)
            .collect())
    }

    pub(super) fn forget_requests_under(&self, warrant: &Warrant) {
        for (path, record) in self.records() {
            if record.request.warrant_id == warrant.id().to_string() {
                discard(&path);
            }
        }
    }

    /// One live approval from each listed approver who gave any. Expired ones are removed on the way.
    fn installed_for(&self, request: &ApprovalRequest) -> Vec<(PathBuf, SignedApproval)> {
        let prefix = const_hex::encode(request.request_hash);
        let mut found: Vec<(PathBuf, SignedApproval)> = Vec::new();
        for path in self.list("approved", "cbor") {
            if !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
                continue;
            }
            match read_approval(&path) {
                Ok((approval, payload))
                    if payload.request_hash == request.request_hash
                        && request.required_approvers.contains(&approval.approver_key)
                        && found.iter().all(|(_, other)| other.approver_key != approval.approver_key) =>
                {
                    found.push((path, approval));
                }
                Err(ApprovalError::Expired) => discard(&path),
                _ => {}
            }
        }
        found
    }

    fn records(&self) -> Vec<(PathBuf, Pending)> {
        let read = |path: PathBuf| {
            let record = serde_json::from_slice(&userfile::read(&path, MAX_FILE_BYTES).ok()?);
            let skip =
                |error: &_| tracing::warn!("skipping {}: {}", Printable(path.display()), Printable(error));
            Some((path.clone(), record.inspect_err(skip).ok()?))
        };
        self.list("pending", "json").into_iter().filter_map(read).collect()
    }

    fn make_room(&self) {
        for oldest in self.list("pending", "json").iter().rev().skip(MAX_PENDING - 1) {
            discard(oldest);
        }
        for path in self.list("approved", "cbor") {
            if matches!(read_approval(&path), Err(ApprovalError::Expired)) {
                discard(&path);
            }
        }
    }

    /// The files of a subfolder, oldest first.
    fn list(&self, folder: &str, extension: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.dir.join(folder)).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|it| it == extension));
        paths.sort_by_cached_key(|path| path.metadata().and_then(|file| file.modified()).ok());
        paths
    }

    /// Keeps two calls, also of two processes, from each taking a part of one set of approvals.
    fn lock(&self) -> Result<File, FileError> {
        let lock = || -> io::Result<File> {
            fs::create_dir_all(&self.dir)?;
            let dir = File::open(&self.dir)?;
            dir.lock().map(|()| dir)
        };
        lock().map_err(|source| FileError::Write { path: self.dir.clone(), source })
    }
}

fn read_approval(path: &Path) -> Result<(SignedApproval, ApprovalPayload), ApprovalError> {
    decode(&userfile::read(path, MAX_FILE_BYTES)?)
}

fn decode(bytes: &[u8]) -> Result<(SignedApproval, ApprovalPayload), ApprovalError> {
    let approval = meta_envelope::decode_approval(&token(bytes)).map_err(|_| ApprovalError::Malformed)?;
    let payload = approval.verify().map_err(|_| ApprovalError::Malformed)?;
    if payload.expires_at <= now() {
        return Err(ApprovalError::Expired);
    }
    Ok((approval, payload))
}

fn json(record: &Pending) -> String {
    serde_json::json!(record).to_string()
}

/// Removes a file that is of no more use. If it stays, it does no harm.
fn discard(path: &Path) {
    let _ = fs::remove_file(path);
}
