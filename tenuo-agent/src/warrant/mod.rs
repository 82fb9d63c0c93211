//! Warrant chains as people handle them: read, mint, narrow and describe.
//!
//! The operator's commands and the holder share this. The rules themselves are the `tenuo` crate's.

mod capabilities;
mod chain;
mod cost;
#[cfg(test)]
mod cost_tests;
mod decode;
mod footprint;
mod mint;
mod regexes;
mod summary;
#[cfg(test)]
mod tests;

pub use capabilities::{Capabilities, InvalidCapabilities, allowed_arguments, constraints_on};
pub(crate) use chain::token;
pub use chain::{Chain, ChainError, InvalidChain};
pub use cost::{Cost, TooCostly, check_call, check_chain};
pub use decode::decode_links;
pub use footprint::footprint;
pub use mint::{Gate, Grant, MintError, Narrowing};
pub use summary::Summary;

/// In the place of a tool's name, every tool.
pub const ANY: &str = "*";
