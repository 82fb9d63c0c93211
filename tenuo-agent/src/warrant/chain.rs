//! A chain of warrants, from its root to the one that is held.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use tenuo::meta_envelope;
use tenuo::{Authorizer, PublicKey, Warrant};

use super::{TooCostly, check_chain};
use crate::userfile::{self, FileError};

/// At least one warrant, root first. Each is signed by its issuer; [`Chain::verify`] checks the links.
#[derive(Clone, Debug)]
pub struct Chain {
    links: Vec<Warrant>,
    encoded: String,
}

#[derive(Debug, thiserror::Error)]
pub enum ChainError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{path} does not hold a usable warrant")]
    Content { path: PathBuf, source: Box<ChainError> },
    #[error(
        "this is not a warrant chain (base64 or PEM in UTF-8, or CBOR), or it was cut or changed after signing"
    )]
    Malformed,
    #[error("the chain is larger than the 64 KiB that a call can carry; grant less, or use fewer links")]
    TooLarge,
    #[error("a warrant is nested too deeply for its size; flatten its constraints and their values")]
    TooDeep,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidChain {
    #[error(transparent)]
    Cost(#[from] TooCostly),
    #[error(transparent)]
    Links(#[from] tenuo::Error),
}

impl Chain {
    /// The most that a file or a pipe may hold, with line breaks.
    pub const MAX_INPUT_BYTES: u64 = 256 * 1024;

    pub fn new(links: Vec<Warrant>) -> Result<Self, ChainError> {
        let encoded = meta_envelope::encode_warrant_chain(&links).map_err(|_| ChainError::Malformed)?;
        if encoded.len() > meta_envelope::WARRANT_STRING_MAX {
            return Err(ChainError::TooLarge);
        }
        Ok(Self { links, encoded })
    }

    pub fn read(path: &Path) -> Result<Self, ChainError> {
        Self::decode(&userfile::read(path, Self::MAX_INPUT_BYTES)?)
            .map_err(|error| ChainError::Content { path: path.into(), source: error.into() })
    }

    /// Reads a chain or a lone warrant, in base64 of either alphabet, PEM or raw CBOR.
    pub fn decode(bytes: &[u8]) -> Result<Self, ChainError> {
        Self::new(super::decode_links(&token(bytes))?)
    }

    /// The chain in standard base64, as a call carries it.
    pub fn encoded(&self) -> &str {
        &self.encoded
    }

    pub fn links(&self) -> &[Warrant] {
        &self.links
    }

    pub fn root_issuer(&self) -> &PublicKey {
        self.links[0].issuer()
    }

    pub fn leaf(&self) -> &Warrant {
        &self.links[self.links.len() - 1]
    }

    /// Checks that the chain starts at one of `roots`, that each link narrows the last, and that none has
    /// expired. One that would take too long is refused. It knows nothing of revocation.
    pub fn verify(&self, roots: &[PublicKey]) -> Result<(), InvalidChain> {
        check_chain(&self.links)?;
        let authorizer = roots.iter().cloned().fold(Authorizer::new(), Authorizer::with_trusted_root);
        Ok(authorizer.verify_chain(&self.links).map(drop)?)
    }

    /// The same check against the chain's own root, for a party that is not told whom to trust.
    pub fn verify_links(&self) -> Result<(), InvalidChain> {
        self.verify(std::slice::from_ref(self.root_issuer()))
    }
}

/// A warrant or an approval as Tenuo's decoders take it, whether it was saved as text or as raw CBOR.
pub(crate) fn token(bytes: &[u8]) -> String {
    match userfile::as_text(Path::new(""), bytes) {
        Ok(text) => {
            text.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
        }
        Err(_) => BASE64_STANDARD.encode(bytes),
    }
}
