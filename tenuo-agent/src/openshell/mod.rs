//! What we know of OpenShell besides its middleware contract: its policy files and its command line.

pub mod cli;
pub mod glob;
pub mod policy;

/// The name to register our middleware under.
pub const MIDDLEWARE_NAME: &str = "tenuo/authorization";

/// The audience of a gateway's tokens for a middleware, unless its registration names another.
pub fn audience(middleware: &str) -> String {
    format!("urn:openshell:extension:middleware:{middleware}")
}
