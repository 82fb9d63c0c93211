//! An operator's work on sandboxes. Only public keys, warrants and approvals cross to or from one, and
//! whatever comes back is checked.

mod approve;
mod remote;

use tenuo::{PublicKey, SigningKey};

pub use self::approve::{ApproveError, Listing, Review, choose, parse_listing};
pub use self::remote::{Remote, RemoteError};
use crate::warrant::{Chain, Grant, MintError, Narrowing};

/// A key, and what it is about to give.
#[derive(Debug)]
pub enum Issuer {
    Root { key: SigningKey, grant: Grant },
    Parent { key: SigningKey, chain: Chain, narrowing: Narrowing },
}

impl Issuer {
    pub fn issue(&self, holder: &PublicKey) -> Result<Chain, MintError> {
        match self {
            Self::Root { key, grant } => grant.mint(key, holder),
            Self::Parent { key, chain, narrowing } => narrowing.mint(chain, key, holder),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OperatorError {
    #[error(transparent)]
    Mint(#[from] MintError),
    #[error(transparent)]
    Remote(#[from] RemoteError),
    #[error(
        "sandbox {0} signed something other than the delegation that was asked for; nothing is installed"
    )]
    NotAsAsked(String),
    #[error("both sandboxes have the same key, so the child's warrant would replace the parent's")]
    SameHolder,
}

/// Has a sandbox make its key, and installs a warrant for that key.
pub async fn provision(sandbox: &Remote, issuer: &Issuer) -> Result<Chain, OperatorError> {
    // A grant that cannot be minted is found out before the sandbox is touched.
    issuer.issue(&SigningKey::generate().public_key())?;
    let chain = issuer.issue(&sandbox.keygen().await?)?;
    sandbox.install_warrant(&chain).await?;
    Ok(chain)
}

/// Carries the child's public key to the parent, and the link that the parent signs back to the child.
pub async fn delegate(
    parent: &Remote,
    child: &Remote,
    narrowing: &Narrowing,
) -> Result<Chain, OperatorError> {
    let key = child.keygen().await?;
    let chain = parent.delegate(narrowing, &key).await?;
    if !narrowing.describes(&chain, &key) {
        return Err(OperatorError::NotAsAsked(parent.name().into()));
    }
    if *chain.leaf().issuer() == key {
        return Err(OperatorError::SameHolder);
    }
    child.install_warrant(&chain).await?;
    Ok(chain)
}
