//! The proofs that receipts name. They are kept beside the receipt log, one file for each set of claims.

use std::path::{Path, PathBuf};

use tenuo::PublicKey;

use super::{ClaimsHash, Proof, Strictness};
use crate::text::error_chain;
use crate::userfile::{self, FileError, folder_of};

pub struct Store {
    dir: PathBuf,
}

impl Store {
    pub fn beside(receipt_log: &Path) -> Self {
        Self { dir: folder_of(receipt_log).join("proofs") }
    }

    /// Keeps the first proof of these claims, durably.
    pub fn keep(&self, proof: &Proof) -> Result<(), FileError> {
        let path = self.path(proof.seal.claims_hash);
        if path.exists() { Ok(()) } else { userfile::replace(&path, proof.to_json().as_bytes(), 0o640) }
    }

    /// The sandbox that a receipt's proof is about, and whether that proof lets a call through.
    pub fn vouch(&self, hash: &str, nodes: Option<&[PublicKey]>) -> Result<(String, bool), String> {
        let hash = ClaimsHash(const_hex::decode_to_array(hash).map_err(|_| "it names a proof by no hash")?);
        let json = userfile::read_text(&self.path(hash), Proof::MAX_BYTES).map_err(|error| {
            format!("its proof is missing; keep the folder `proofs` with the log ({})", error_chain(&error))
        })?;
        let proof = Proof::verify(&json, nodes)
            .map_err(|invalid| format!("its proof {hash} is invalid: {invalid}"))?;
        if proof.seal.claims_hash != hash {
            return Err(format!("the file of its proof {hash} holds another proof"));
        }
        Ok((proof.claims.sandbox.to_string(), Strictness::Default.admits(&proof.claims)))
    }

    fn path(&self, hash: ClaimsHash) -> PathBuf {
        self.dir.join(format!("{hash}.json"))
    }
}
