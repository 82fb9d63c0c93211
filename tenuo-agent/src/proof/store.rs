//! The proofs that receipts name. They are kept beside the receipt log, one file for each set of claims.

use std::fs::{self, File, FileTimes};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tenuo::PublicKey;

use super::{ClaimsHash, Proof, Strictness};
use crate::receipts::{Archive, ReceiptError};
use crate::statefile::{StateError, write_error};
use crate::text::error_chain;
use crate::userfile::{self, FileError, folder_of};

/// The time of a proof's file says, to within this, when the proof was last in force.
pub const TOUCH: Duration = Duration::from_secs(3600);

pub struct Store {
    dir: PathBuf,
    _lock: Option<File>,
}

impl Store {
    pub fn beside(receipt_log: &Path) -> Self {
        Self { dir: folder_of(receipt_log).join("proofs"), _lock: None }
    }

    /// For the one middleware that writes it. Another would discard the proofs that this one's receipts name.
    pub fn claim(receipt_log: &Path) -> Result<Self, StateError> {
        let dir = Self::beside(receipt_log).dir;
        Ok(Self { _lock: Some(crate::statefile::lock_folder(&dir)?), dir })
    }

    /// Keeps the first proof of these claims, durably, and says whether this is the first.
    pub fn keep(&self, proof: &Proof) -> Result<bool, FileError> {
        let path = self.path(proof.seal.claims_hash);
        if path.exists() {
            self.touch(proof.seal.claims_hash);
            return Ok(false);
        }
        userfile::replace(&path, proof.to_json().as_bytes(), 0o640).map(|()| true)
    }

    /// Marks a proof as in force. At worst, one that is not marked is found only in the archive.
    pub fn touch(&self, hash: ClaimsHash) {
        let _ = fs::set_times(self.path(hash), FileTimes::new().set_modified(SystemTime::now()));
    }

    /// Deletes a proof that no receipt names. At worst it stays.
    pub fn discard(&self, hash: ClaimsHash) {
        let _ = fs::remove_file(self.path(hash));
    }

    /// Gives an archive the proofs that it lacks.
    pub fn copy_to(&self, archive: &Self) -> Result<(), ReceiptError> {
        for hash in self.hashes()?.into_iter().filter(|&hash| !archive.path(hash).exists()) {
            match Archive::copy(&self.path(hash), &archive.path(hash)) {
                Err(_) if !self.path(hash).exists() => {}
                result => result?,
            }
        }
        Ok(())
    }

    /// Deletes the proofs that the archive has, and that went out of force well before `time`.
    pub fn prune(&self, archive: &Self, time: SystemTime) -> Result<usize, ReceiptError> {
        let is_old = |path: PathBuf| {
            fs::metadata(path).and_then(|it| it.modified()).is_ok_and(|at| at < time - 24 * TOUCH)
        };
        let mut old = self.hashes()?;
        old.retain(|&hash| is_old(self.path(hash)) && archive.path(hash).exists());
        for path in old.iter().map(|&hash| self.path(hash)) {
            fs::remove_file(&path).map_err(write_error(&path))?;
        }
        Ok(old.len())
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

    fn hashes(&self) -> Result<Vec<ClaimsHash>, StateError> {
        let names = match fs::read_dir(&self.dir) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => {
                entries.and_then(|all| all.map(|it| Ok(it?.file_name())).collect::<Result<Vec<_>, _>>())
            }
        };
        let names = names.map_err(|source| FileError::Read { path: self.dir.clone(), source })?;
        let hash = |name: &str| const_hex::decode_to_array(name.strip_suffix(".json")?).ok().map(ClaimsHash);
        Ok(names.iter().filter_map(|name| hash(name.to_str()?)).collect())
    }

    fn path(&self, hash: ClaimsHash) -> PathBuf {
        self.dir.join(format!("{hash}.json"))
    }
}
