//! The library behind the `tenuo-agent` binary. `docs/architecture.md` maps its modules.
//!
//! It is public for the end-to-end tests and benchmarks, and is not a stable interface.

mod account;
pub mod agent;
pub mod audit;
pub mod authority;
mod bootstrap;
pub mod cli;
pub mod clock;
pub mod confine;
mod demo;
mod discovery;
mod enrol;
pub mod fence;
pub mod holder;
pub mod hop_by_hop;
pub mod keys;
pub mod mcp;
pub mod middleware;
pub mod openshell;
pub mod operator;
mod paths;
pub mod preflight;
pub mod proof;
pub mod receipts;
pub mod sandbox;
pub mod sandbox_id;
pub mod statefile;
pub mod sys;
pub mod text;
mod trouble;
pub mod userfile;
pub mod valkey;
pub mod warrant;
