//! Remembers which proofs and approvals are spent, for as long as they could be presented again.

mod embedded;
#[cfg(test)]
mod tests;
mod valkey;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use sha2::{Digest, Sha256};
use tenuo::approval::ApprovalPayload;
use tenuo::planes::DEFAULT_CLOCK_TOLERANCE_SECS;
use tenuo::warrant::{POP_MAX_WINDOWS, POP_TIMESTAMP_WINDOW_SECS};
use tenuo::{PublicKey, Signature};
use tokio::runtime::Handle;

use crate::statefile::StateError;
use embedded::Embedded;
pub use valkey::DEFAULT_KEY_PREFIX;
use valkey::Valkey;

use crate::valkey::ValkeySettings;

/// How far from the present the window of an accepted proof may start.
const PROOF_REACH_SECS: i64 = POP_TIMESTAMP_WINDOW_SECS * (POP_MAX_WINDOWS as i64 / 2);

/// Later than any clock.
const NEVER: i64 = 1 << 40;

/// Something that may be used once.
#[derive(Clone, Debug)]
pub struct Claim {
    pub kind: Kind,
    /// The same bytes as tenuo-openshell's, so that what it spent in a shared store stays spent.
    id: [u8; 48],
    /// When it says that it was made.
    made_at: i64,
    /// The first and the last instant at which a verifier accepts it.
    usable_from: i64,
    usable_until: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Approval,
    Proof,
}

impl Claim {
    pub fn approval(approver: &PublicKey, approval: &ApprovalPayload) -> Self {
        let time = |secs: u64| secs.min(NEVER as u64) as i64;
        Self {
            kind: Kind::Approval,
            id: joined(&approver.to_bytes(), &approval.nonce),
            made_at: time(approval.approved_at),
            usable_from: time(approval.approved_at) - DEFAULT_CLOCK_TOLERANCE_SECS,
            usable_until: time(approval.expires_at),
        }
    }

    /// The claim of a proof that is signed for the window that starts at `window`.
    pub fn proof(signature: &Signature, window: i64) -> Self {
        Self {
            kind: Kind::Proof,
            id: joined(b"tenuo-pop-claim1", &Sha256::digest(signature.to_bytes())),
            made_at: window,
            usable_from: window - PROOF_REACH_SECS,
            usable_until: window + PROOF_REACH_SECS + POP_TIMESTAMP_WINDOW_SECS,
        }
    }

    /// Marks a proof that comes with an unspent approval, and so is new whatever a store has forgotten.
    pub fn vouched_for(self) -> Self {
        Self { usable_from: NEVER, ..self }
    }

    fn is_vouched_for(&self) -> bool {
        self.usable_from == NEVER
    }

    /// The days for which a store keeps an approval, counting each that has begun.
    pub fn days_kept(&self, now: i64) -> u64 {
        if self.kind == Kind::Approval {
            (self.usable_until - now).max(0).cast_unsigned() / (24 * 3600) + 1
        } else {
            0
        }
    }

    pub fn usable_until(&self) -> i64 {
        self.usable_until
    }
}

fn joined(first: &[u8], second: &[u8]) -> [u8; 48] {
    std::array::from_fn(|at| first.get(at).copied().unwrap_or_else(|| second[at - first.len()]))
}

/// What became of an attempt to spend a call's claims, which is all or nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spending {
    Spent,
    /// The first claim that was spent before.
    Replayed(Kind),
    /// The store has lost its records of the time in which a claim could have been spent.
    Unknown,
}

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error(transparent)]
    State(#[from] StateError),
    #[error("the replay store failed; check that it runs, and its address and password")]
    Valkey(#[from] redis::RedisError),
    #[error("the replay store did not answer within a second")]
    Timeout,
    #[error("a task of the replay store ended early")]
    Task(#[from] tokio::task::JoinError),
}

impl ReplayError {
    /// Whether the shared store is away or busy, as opposed to refusing us.
    pub fn may_pass(&self) -> bool {
        use redis::ErrorKind::{AuthenticationFailed, InvalidClientConfig};
        match self {
            Self::Valkey(error) => !matches!(error.kind(), AuthenticationFailed | InvalidClientConfig),
            Self::Timeout => true,
            Self::State(_) | Self::Task(_) => false,
        }
    }

    fn is_timeout(&self) -> bool {
        matches!(self, Self::Timeout) || matches!(self, Self::Valkey(error) if error.is_timeout())
    }
}

pub enum ReplayStore {
    /// With the runtime that opened it, on whose threads every sandbox waits for the disk.
    Embedded(Arc<Embedded>, Handle),
    Valkey(Box<Valkey>),
}

impl ReplayStore {
    pub async fn open(
        state_dir: &Path,
        valkey: Option<&ValkeySettings>,
        now: i64,
    ) -> Result<Self, ReplayError> {
        Ok(match valkey {
            Some(settings) => {
                let takes_over = Embedded::is_in_use(state_dir, now);
                let store = Valkey::open(settings, state_dir, now).await?;
                if takes_over {
                    store.note_loss(now).await?;
                }
                Embedded::retire(state_dir)?;
                Self::Valkey(Box::new(store))
            }
            None => Self::Embedded(Arc::new(Embedded::open(state_dir, now)?), Handle::current()),
        })
    }

    /// Spends all of `claims` or none. Approvals are on disk, or in the shared store, when it returns.
    pub async fn spend(&self, claims: Vec<Claim>, now: i64) -> Result<Spending, ReplayError> {
        match self {
            _ if claims.is_empty() => Ok(Spending::Spent),
            Self::Valkey(store) => store.spend(&claims, now).await,
            Self::Embedded(store, _) if claims.iter().all(|claim| claim.kind == Kind::Proof) => {
                Ok(store.spend(&claims)?)
            }
            Self::Embedded(store, home) => {
                let store = store.clone();
                Ok(home.spawn_blocking(move || store.spend(&claims)).await??)
            }
        }
    }

    /// Forgets what has expired, and checks that the store works. Call it about once a second.
    pub async fn upkeep(&self, now: i64) -> Result<(), ReplayError> {
        match self {
            Self::Valkey(store) => store.check(now).await,
            Self::Embedded(store, home) => {
                let store = store.clone();
                Ok(home.spawn_blocking(move || store.forget_expired(now, Instant::now())).await??)
            }
        }
    }
}
