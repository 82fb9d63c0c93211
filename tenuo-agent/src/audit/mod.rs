//! Bypass attempts, decisions and findings, as OCSF events. See `docs/audit.md`.

mod attempt;
mod batches;
mod budget;
mod decision;
mod event;
mod import;
mod lines;
mod log;
mod openshell;
mod read;
mod report;
mod shorthand;
mod stream;
#[cfg(test)]
mod tests;
mod writer;

pub use attempt::collect;
pub use decision::{Decisions, decided};
pub use event::{Activity, Event, Finding, Outcome, Severity};
pub use import::Import;
pub use log::{Error, Log};
pub use read::{Filter, Line, Reader};
pub use report::{Report, Totals};
pub use writer::Writer;

pub mod ocsf;
