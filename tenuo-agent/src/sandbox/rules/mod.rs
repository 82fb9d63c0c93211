//! A policy's network rules, compiled: who may connect where, and which requests may follow.

mod address;
mod request;
mod route;
mod target;
mod validate;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::address::Addresses;
pub use self::request::{Inspection, McpBody};
use self::route::Route;
pub use self::target::{BadTarget, RESERVED, Target};
pub use self::validate::{Provided, Unenforceable};
use crate::openshell::policy::{Policy, Protocol, Tls};

#[derive(Debug)]
pub struct Rules {
    policy: Policy,
    routes: Vec<Route>,
}

/// The process behind a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    /// As the host sees it.
    pub pid: u32,
    pub binary: String,
    /// Every name of its binary and of its ancestors' that the policy lists.
    pub names: Vec<String>,
}

/// The endpoints that let one caller connect to one host and port. There is at least one.
#[derive(Clone, Debug)]
pub struct Admission<'a> {
    routes: Vec<&'a Route>,
}

impl Rules {
    /// Refuses, by name, whatever in the policy would not be enforced.
    pub fn compile(policy: Policy, provided: &Provided) -> Result<Arc<Self>, Unenforceable> {
        validate::check(&policy, provided)?;
        let routes = policy.endpoints().map(|(key, rule, endpoint)| Route::compile(key, rule, endpoint));
        Ok(Arc::new(Self { routes: routes.collect::<Result<_, _>>()?, policy }))
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Decides a connection, before its host's name is resolved. The error is the reason.
    pub fn admit(&self, caller: &Caller, host: &str, port: u16) -> Result<Admission<'_>, String> {
        let (routes, others): (Vec<_>, Vec<_>) = (self.routes.iter())
            .filter(|route| route.endpoint.admits(host, port))
            .partition(|route| route.serves(caller));
        match others.first() {
            _ if !routes.is_empty() => Ok(Admission { routes }),
            Some(route) => Err(format!("binary '{}' not allowed in policy '{}'", caller.binary, route.rule)),
            None if self.routes.is_empty() => Err("network connections not allowed by policy".into()),
            None => Err(format!("endpoint {host}:{port} is not allowed by any policy")),
        }
    }

    /// Whether a middleware must see every request to this host.
    pub fn needs_middleware(&self, host: &str) -> bool {
        self.policy.middlewares_for(host).iter().any(|(_, entry)| entry.fails_closed())
    }
}

impl Admission<'_> {
    /// The key of the first rule that admits the connection.
    pub fn rule(&self) -> &str {
        self.routes.first().map_or("", |route| &route.rule)
    }

    pub fn addresses(&self) -> Addresses {
        Addresses::of(self.routes.iter().map(|route| &route.endpoint))
    }

    /// Whether bytes that are not HTTP may pass.
    pub fn allows_opaque(&self) -> bool {
        self.routes.iter().all(|route| route.endpoint.protocol == Protocol::None)
    }

    pub fn skips_tls(&self) -> bool {
        self.allows_opaque() && self.routes.iter().any(|route| route.endpoint.tls == Tls::Skip)
    }

    /// Whether this provider's credentials may be sent to a path here.
    pub fn binds(&self, provider: &str, target: &Target) -> bool {
        self.routes.iter().any(|route| {
            route.endpoint.credential_binding.as_ref().is_some_and(|binding| binding.provider == provider)
                && route.covers(target.path())
        })
    }
}

#[cfg(test)]
mod tests;
