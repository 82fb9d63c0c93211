//! Judges whether a sandbox can reach a protected server without a warrant check.

pub mod policy;
mod verdict;

pub use verdict::Verdict;
