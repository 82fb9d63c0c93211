//! What we know of OpenShell besides its middleware contract: its policy files and its command line.

pub mod cli;
pub mod glob;
pub mod policy;
