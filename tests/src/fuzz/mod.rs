//! Our parsers, each beside an oracle. `cargo xtask fuzz` mutates the seeds, and an everyday test runs them.
//!
//! An input that finds a fault becomes a seed.

mod bench;
mod events;
mod files;
mod http;
mod mcp;
mod openshell;
pub mod packets;
mod stored;

pub const TARGETS: [Target; 7] = [
    mcp::TARGET,
    http::TARGET,
    packets::TARGET,
    openshell::TARGET,
    files::TARGET,
    events::TARGET,
    stored::TARGET,
];

pub struct Target {
    pub name: &'static str,
    /// What the fuzzer could not guess, separated by spaces.
    pub words: &'static str,
    pub seeds: fn() -> Vec<Vec<u8>>,
    pub start: fn() -> Check,
}

/// Panics if the product and the oracle disagree on an input. Otherwise says whether the product took it.
pub type Check = Box<dyn FnMut(&[u8]) -> bool>;

impl Target {
    pub fn named(name: &str) -> Self {
        TARGETS.into_iter().find(|target| target.name == name).expect("the name of a target")
    }
}

/// A seed for a target whose first byte chooses the parser.
fn seed(kind: u8, rest: impl AsRef<[u8]>) -> Vec<u8> {
    [&[kind], rest.as_ref()].concat()
}

fn repo_text(path: &str) -> String {
    std::fs::read_to_string(crate::tools::repo(path)).unwrap()
}

#[track_caller]
fn assert_printable(text: impl ToString) {
    let text = text.to_string();
    assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
}
