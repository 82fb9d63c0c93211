//! The sandbox's side: the task's key, its warrant, its approvals, and the proxy that signs its calls.
//!
//! Nothing here is trusted by the middleware. The local check only gives an agent an early, exact answer.

mod approvals;
pub mod call;
mod pending;
mod proxy;
mod refusal;
mod relay;
mod sign;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tenuo::{PublicKey, SigningKey};

pub use self::approvals::{ApprovalError, Approvals};
pub use self::pending::Pending;
pub use self::proxy::{DEFAULT_LISTEN, MAX_REQUEST_BYTES, Proxy, ProxyError};
pub use self::refusal::Refusal;
pub use self::relay::{InvalidUpstream, Upstream, is_loopback};
pub use self::sign::{Check, Signed};
use crate::keys::{self, KeyError};
use crate::userfile::{self, FileError};
use crate::warrant::{Chain, ChainError, InvalidChain, MintError, Narrowing};

/// Where a holder keeps its things.
#[derive(Clone, Debug)]
pub struct Files {
    pub key: PathBuf,
    /// Read again for each call, so that a new warrant needs no restart.
    pub warrant: PathBuf,
    /// A chain that is used instead of the file's.
    pub inline_warrant: Option<String>,
    pub approvals: PathBuf,
}

impl Files {
    /// The usual names in a folder, which is `~/.tenuo` by default.
    pub fn in_dir(dir: &Path) -> Self {
        Self {
            key: dir.join("holder.key"),
            warrant: dir.join("warrant"),
            inline_warrant: None,
            approvals: dir.join("approvals"),
        }
    }
}

pub struct Holder {
    files: Files,
    key: SigningKey,
    approvals: Approvals,
    /// The bytes last read and their chain, since decoding verifies a signature for each link.
    decoded: Mutex<Option<(Vec<u8>, Arc<Chain>)>>,
    /// Recent proofs, so that the next round of a call gets another.
    proofs: quick_cache::sync::Cache<[u8; 64], ()>,
}

#[derive(Debug, thiserror::Error)]
pub enum WarrantError {
    #[error("no warrant is installed; an operator gives one with `tenuo-agent provision`")]
    Missing,
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Chain(#[from] ChainError),
    #[error("the warrant is for key {warrant}, and this holder's key is {own}; have one issued for this key")]
    OtherHolder { warrant: String, own: String },
    #[error("the warrant is not valid")]
    Invalid(#[source] InvalidChain),
    #[error(transparent)]
    Mint(#[from] MintError),
}

impl Holder {
    /// Opens the holder, and makes its key if it has none.
    pub fn create(files: Files) -> Result<Self, KeyError> {
        Ok(Self::new(keys::read_or_create_secret(&files.key)?, files))
    }

    pub fn open(files: Files) -> Result<Self, KeyError> {
        Ok(Self::new(keys::read_secret(&files.key)?, files))
    }

    fn new(key: SigningKey, files: Files) -> Self {
        Self {
            key,
            approvals: Approvals::new(&files.approvals),
            files,
            decoded: Mutex::default(),
            proofs: quick_cache::sync::Cache::new(1024),
        }
    }

    pub fn public_key(&self) -> PublicKey {
        self.key.public_key()
    }

    /// The chain that is installed now. It is this key's, and may have expired.
    pub fn chain(&self) -> Result<Arc<Chain>, WarrantError> {
        let bytes = match &self.files.inline_warrant {
            Some(inline) => inline.clone().into_bytes(),
            None => match userfile::read(&self.files.warrant, Chain::MAX_INPUT_BYTES) {
                Err(FileError::Read { source, .. }) if source.kind() == io::ErrorKind::NotFound => {
                    return Err(WarrantError::Missing);
                }
                read => read?,
            },
        };
        let mut decoded = self.decoded.lock();
        if let Some((_, chain)) = decoded.as_ref().filter(|(known, _)| *known == bytes) {
            return Ok(chain.clone());
        }
        let chain = Arc::new(Chain::decode(&bytes)?);
        self.check_holder(&chain)?;
        *decoded = Some((bytes, chain.clone()));
        Ok(chain)
    }

    /// Replaces the warrant file, if the new chain is valid and is this key's.
    pub fn install(&self, chain: &Chain) -> Result<(), WarrantError> {
        self.check_holder(chain)?;
        chain.verify_links().map_err(WarrantError::Invalid)?;
        let replaced =
            Chain::read(&self.files.warrant).ok().filter(|old| old.leaf().id() != chain.leaf().id());
        userfile::replace(&self.files.warrant, format!("{}\n", chain.encoded()).as_bytes(), 0o600)?;
        if let Some(old) = replaced {
            self.approvals.forget_requests_under(old.leaf());
        }
        Ok(())
    }

    /// Signs a narrower link for another key.
    pub fn delegate(&self, narrowing: &Narrowing, child: &PublicKey) -> Result<Chain, WarrantError> {
        Ok(narrowing.mint(&*self.chain()?, &self.key, child)?)
    }

    fn check_holder(&self, chain: &Chain) -> Result<(), WarrantError> {
        let (warrant, own) = (chain.leaf().authorized_holder(), self.public_key());
        if *warrant != own {
            return Err(WarrantError::OtherHolder {
                warrant: keys::to_hex(warrant),
                own: keys::to_hex(&own),
            });
        }
        Ok(())
    }
}

fn now() -> u64 {
    crate::clock::unix_now().try_into().unwrap_or(0)
}
