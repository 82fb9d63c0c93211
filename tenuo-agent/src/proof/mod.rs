//! Judges whether a sandbox can reach a protected server without a warrant check. See `docs/proofs.md`.

mod claims;
mod intake;
pub mod kernel;
pub mod nodes;
pub mod policy;
pub mod relay;
mod signed;
pub mod store;
mod verdict;

pub use claims::{Claims, Host, NOT_CLAIMED, PolicyPart};
pub use intake::{Intake, Strictness};
pub use signed::{ClaimsHash, Invalid, NodeKey, Proof};
pub use verdict::Verdict;
