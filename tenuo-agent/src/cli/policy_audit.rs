//! The flags of the policy audit, for the commands that run it.

use std::net::IpAddr;
use std::path::Path;

use super::exit::{Failure, OrExit, Status};
use crate::authority::policy::Policy as TrustPolicy;
use crate::openshell::policy::Policy;
use crate::proof::Verdict;
use crate::proof::policy::{self, Addresses, Audit, Protected, Question};
use crate::sandbox_id::SandboxId;

#[derive(clap::Args)]
#[command(next_help_heading = "Auditing an OpenShell policy")]
pub struct AuditArgs {
    /// The middleware's name in the gateway's configuration
    #[arg(long, value_name = "NAME", default_value = crate::middleware::NAME)]
    pub middleware_name: String,
    /// Also fail on paths to other hosts that the middleware does not see
    #[arg(long, requires = "openshell_policy")]
    strict: bool,
    /// The address that a name has for the sandbox, instead of asking DNS; repeatable
    #[arg(long, value_name = "NAME=IP", value_parser = address, requires = "openshell_policy")]
    resolve: Vec<(String, IpAddr)>,
    /// Look up no name. A name without --resolve is then unknown
    #[arg(long, requires = "openshell_policy")]
    no_dns: bool,
}

impl AuditArgs {
    /// Audits a file against the destinations of one sandbox, or of all.
    pub fn audit_file(
        &self,
        path: &Path,
        trust: &TrustPolicy,
        only: Option<&SandboxId>,
    ) -> Result<Audit, Failure> {
        if let Some(id) = only.filter(|id| trust.sandbox(id).is_none()) {
            return Err(format!("the trust policy has no sandbox {id}; check --sandbox-id")).or_usage();
        }
        let sandboxes = trust.sandboxes().filter(|(id, _)| only.is_none_or(|only| only == *id));
        let destinations = sandboxes.flat_map(|(_, sandbox)| &sandbox.entry.destinations);
        Ok(self.audit(&Policy::read(path).or_usage()?, destinations.map(Protected::from)))
    }

    pub fn audit(&self, policy: &Policy, protected: impl IntoIterator<Item = Protected>) -> Audit {
        let question = Question {
            registration: self.middleware_name.clone(),
            strict: self.strict,
            ..Question::new(protected)
        };
        policy::audit(policy, &question, |mut names| {
            let mut addresses = Addresses::new();
            for (name, ip) in &self.resolve {
                addresses.entry(name.clone()).or_default().insert(*ip);
            }
            names.retain(|name| !self.no_dns && !addresses.contains_key(name));
            addresses.extend(policy::resolve(names));
            addresses
        })
    }
}

impl From<Verdict> for Status {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Closed => Self::Yes,
            Verdict::Open => Self::No,
            Verdict::Unknown => Self::Unknown,
        }
    }
}

fn address(argument: &str) -> Result<(String, IpAddr), &'static str> {
    let parsed = argument
        .split_once('=')
        .and_then(|(name, ip)| Some((name.trim().to_ascii_lowercase(), ip.trim().parse().ok()?)));
    parsed.ok_or("write NAME=IP, such as mcp.internal=10.0.0.5")
}
