//! A signed statement of how far a log reached. A copy kept elsewhere reveals a cut tail.

use serde::{Deserialize, Serialize};
use tenuo::{PublicKey, Signature};

use super::Hash;
use super::entry::Signer;
use crate::statefile::Stored;

#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub sequence: u64,
    #[serde(with = "const_hex::serde::no_prefix")]
    pub receipt_hash: Hash,
    pub timestamp: i64,
    #[serde(with = "const_hex::serde::no_prefix")]
    signer_key: [u8; 32],
    #[serde(with = "const_hex::serde::no_prefix")]
    signature: [u8; 64],
}

impl Stored for Checkpoint {
    const FORMAT: &str = "tenuo-agent.checkpoint.v1";
}

impl Checkpoint {
    pub fn new(signer: &Signer, sequence: u64, receipt_hash: Hash, timestamp: i64) -> Option<Self> {
        let signer_key = signer.public.to_bytes();
        let mut checkpoint = Self { sequence, receipt_hash, timestamp, signer_key, signature: [0; 64] };
        checkpoint.signature = signer.sign(&checkpoint.preimage())?.to_bytes();
        Some(checkpoint)
    }

    /// The key that signed it, if the signature is good.
    pub fn signer(&self) -> Option<PublicKey> {
        let key = PublicKey::from_bytes(&self.signer_key).ok()?;
        key.verify(&self.preimage(), &Signature::from_bytes(&self.signature).ok()?).ok().map(|()| key)
    }

    fn preimage(&self) -> Vec<u8> {
        let (sequence, timestamp) = (self.sequence.to_be_bytes(), self.timestamp.to_be_bytes());
        [Self::FORMAT.as_bytes(), &sequence, &timestamp, &self.receipt_hash].concat()
    }
}
