//! Bypass attempts, decisions and findings, as OCSF events. See `docs/audit.md`.

mod attempt;
mod event;
mod log;
mod read;
mod shorthand;
mod writer;

pub use attempt::collect;
pub use event::{Activity, Event, Finding, Outcome, Severity};
pub use log::{Error, Log};
pub use read::{Filter, Line, Reader};
pub use writer::Writer;

pub mod ocsf;
