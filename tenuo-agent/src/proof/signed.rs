//! Signing claims, and checking a signed proof anywhere.

use std::fmt;
use std::path::Path;

use chrono::{DateTime, SubsecRound, Utc};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tenuo::PublicKey;

use super::Claims;
use crate::keys::{self, KeyError};

const FORMAT: &str = "tenuo-agent.proof.v1";

/// SHA-256 of the claims' canonical JSON (RFC 8785).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClaimsHash(#[serde(with = "const_hex::serde::no_prefix")] pub [u8; 32]);

impl fmt::Display for ClaimsHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&const_hex::encode(self.0))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proof {
    #[serde(flatten)]
    pub claims: Claims,
    pub seal: Seal,
}

/// The one member of a proof that is not a claim.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seal {
    pub format: String,
    pub claims_hash: ClaimsHash,
    pub issued_at: DateTime<Utc>,
    /// The node's public key.
    #[serde(with = "const_hex::serde::no_prefix")]
    pub signer: [u8; 32],
    #[serde(with = "const_hex::serde::no_prefix")]
    pub signature: [u8; 64],
}

#[derive(Debug, thiserror::Error)]
pub enum Invalid {
    #[error("it is not a proof: {0}")]
    Form(#[from] serde_json::Error),
    #[error("its format is {0:?}, not {FORMAT}; if a newer tenuo-agent made it, upgrade this one")]
    Format(String),
    #[error("its claims were changed after it was signed")]
    Altered,
    #[error("it is signed by {}, which is not a key that you gave", const_hex::encode(.0))]
    Signer([u8; 32]),
    #[error("its signature is wrong")]
    Signature,
}

impl Proof {
    pub const MAX_BYTES: u64 = 16 << 20;

    /// Checks the hash and the signature. With `None` for `trusted`, the proof's own signer is believed.
    pub fn verify(json: &str, trusted: Option<&[PublicKey]>) -> Result<Self, Invalid> {
        // Hashed as it stands, so that no member goes unsigned, even one that this version does not know.
        let mut claims: serde_json::Map<String, Value> = serde_json::from_str(json)?;
        let seal = claims.remove("seal").unwrap_or_default();
        if let Some(format) = seal["format"].as_str().filter(|format| *format != FORMAT) {
            return Err(Invalid::Format(format.into()));
        }
        let seal = Seal::deserialize(seal)?;
        if hash(&claims) != seal.claims_hash {
            return Err(Invalid::Altered);
        }
        if trusted.is_some_and(|keys| keys.iter().all(|key| key.to_bytes() != seal.signer)) {
            return Err(Invalid::Signer(seal.signer));
        }
        if !is_signed(&seal.signer, &signed_text(seal.claims_hash, seal.issued_at), &seal.signature) {
            return Err(Invalid::Signature);
        }
        // From the text again, which refuses a member that stands twice.
        Ok(serde_json::from_str(json)?)
    }

    pub fn to_json(&self) -> String {
        // These types hold nothing that JSON cannot.
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }
}

/// The key with which a host vouches for its sandboxes.
pub struct NodeKey(SigningKey);

impl NodeKey {
    /// Reads `node.key` in the state folder, or makes it. `node.pub` is kept beside it, for verifiers.
    pub fn open(state_dir: &Path) -> Result<Self, KeyError> {
        let key = keys::read_or_create_secret(&state_dir.join("node.key"))?;
        let public = state_dir.join("node.pub");
        if keys::read_public(&public).ok() != Some(key.public_key()) {
            let line = keys::to_hex(&key.public_key()) + "\n";
            crate::userfile::replace(&public, line.as_bytes(), 0o644)?;
        }
        Ok(Self(SigningKey::from_bytes(&key.secret_key_bytes())))
    }

    pub fn public(&self) -> [u8; 32] {
        self.0.verifying_key().to_bytes()
    }

    pub fn prove(&self, claims: Claims) -> Proof {
        let (claims_hash, issued_at) = (hash(&claims), Utc::now().trunc_subsecs(0));
        let signature = self.sign(&signed_text(claims_hash, issued_at));
        Proof {
            claims,
            seal: Seal { format: FORMAT.into(), claims_hash, issued_at, signer: self.public(), signature },
        }
    }

    /// `text` must start with the name of its format, which keeps kinds of messages apart.
    pub(super) fn sign(&self, text: &str) -> [u8; 64] {
        self.0.sign(text.as_bytes()).to_bytes()
    }
}

pub(super) fn is_signed(key: &[u8; 32], text: &str, signature: &[u8; 64]) -> bool {
    let signature = Signature::from_bytes(signature);
    VerifyingKey::from_bytes(key).is_ok_and(|key| key.verify_strict(text.as_bytes(), &signature).is_ok())
}

fn signed_text(claims: ClaimsHash, issued_at: DateTime<Utc>) -> String {
    format!("{FORMAT} {claims} {}", issued_at.timestamp())
}

fn hash(claims: &impl Serialize) -> ClaimsHash {
    // It fails only on numbers that JSON cannot hold, and neither JSON nor `Claims` has those.
    ClaimsHash(Sha256::digest(serde_json_canonicalizer::to_vec(claims).unwrap_or_default()).into())
}
