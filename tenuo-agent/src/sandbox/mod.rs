//! The embedded supervisor behind `exec` and `demo`.
//!
//! ```text
//! exec ─┬─ the command   confined; in the sandbox's namespaces and cgroup
//!       └─ keeper        root; sets up, names callers, reloads, and cleans up however `exec` ends
//!            ├─ init     confined; PID 1 of the sandbox
//!            └─ proxy    confined; the only process that reads the sandbox's requests
//! ```

mod account;
mod enter;
mod environment;
mod error;
mod job;
mod keeper;
mod layout;
mod link;
pub mod proxy;
mod registry;
pub mod rules;
mod secret_key;
mod spec;
mod tether;
pub mod verifier;

use std::net::{Ipv4Addr, SocketAddrV4};

pub use enter::{enter, start_signing_proxy};
pub use error::SandboxError;
pub use job::Exit;
pub use keeper::Sandbox;
pub use registry::{Running, find};
pub use secret_key::{KeyFile, KeyHolder, TokenSigner};
pub use spec::{Credential, Registration, Spec, Variable};
pub use tether::Tether;

/// Where a workload finds its proxy.
pub const PROXY: SocketAddrV4 = crate::fence::Topology::DEFAULT_PROXY;

const WORKLOAD: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 2);

/// Paths inside every sandbox.
mod inside {
    pub const HOME: &str = "/sandbox";
    /// Holds the rest.
    pub const OURS: &str = "/run/tenuo";
    pub const BIN: &str = "/run/tenuo/bin";
    pub const AGENT: &str = "/run/tenuo/bin/tenuo-agent";
    pub const CA: &str = "/run/tenuo/ca.pem";
    /// The host's roots and the sandbox's CA.
    pub const CA_BUNDLE: &str = "/run/tenuo/ca-bundle.pem";
}
