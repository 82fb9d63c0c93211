//! A policy's bytes on disk, and the detached signature beside them.

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tenuo::{PublicKey, Signature, SigningKey};

use super::{Document, Policy, PolicyError};
use crate::userfile;

const MAX_BYTES: u64 = 128 << 20;
const CONTEXT: &[u8] = b"tenuo-openshell-policy-v1";

/// `<policy>.sig`
pub fn signature_path(policy: &Path) -> PathBuf {
    policy.with_added_extension("sig")
}

/// One reading of a policy file, so that what is verified is what is parsed.
pub struct PolicyFile {
    pub(super) path: PathBuf,
    pub(super) bytes: Vec<u8>,
    pub(super) digest: [u8; 32],
}

impl PolicyFile {
    pub fn read(path: &Path) -> Result<Self, PolicyError> {
        Ok(Self::new(path, userfile::read(path, MAX_BYTES)?))
    }

    pub(super) fn new(path: &Path, bytes: Vec<u8>) -> Self {
        Self { path: path.into(), digest: Sha256::digest(&bytes).into(), bytes }
    }

    pub fn document(&self) -> Result<Document, PolicyError> {
        let text = userfile::as_text(&self.path, &self.bytes)?;
        serde_json::from_str(&text).map_err(|error| PolicyError::Syntax {
            path: self.path.clone(),
            source: serde::de::Error::custom(userfile::json_complaint(&text, &error)),
        })
    }

    pub fn policy(&self, now: i64) -> Result<Policy, PolicyError> {
        Policy::new(self.document()?, self.digest, now)
    }

    pub fn verify(&self, key: &PublicKey) -> Result<(), PolicyError> {
        let path = signature_path(&self.path);
        if !path.exists() {
            return Err(PolicyError::Unsigned(path));
        }
        let digits = userfile::read_text(&path, 1024)?.split_whitespace().collect::<String>();
        let signature =
            const_hex::decode_to_array(digits).ok().and_then(|bytes| Signature::from_bytes(&bytes).ok());
        // tenuo-openshell has signed the file's hash, and before that the file. No policy is as short
        // as a hash, so neither signature can pass for the other.
        let covers = |signed: &[u8]| {
            signature.as_ref().is_some_and(|it| key.verify_raw(&[CONTEXT, signed].concat(), it).is_ok())
        };
        if covers(&self.digest) || covers(&self.bytes) { Ok(()) } else { Err(PolicyError::Signature(path)) }
    }

    pub fn sign(&self, key: &SigningKey) -> Result<(), PolicyError> {
        let signature = const_hex::encode(key.sign_raw(&[CONTEXT, &self.digest].concat()).to_bytes());
        Ok(userfile::replace(&signature_path(&self.path), (signature + "\n").as_bytes(), 0o644)?)
    }
}
