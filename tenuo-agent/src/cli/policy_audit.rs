//! The flags of the policy audit, for the commands that run it.

use std::net::IpAddr;

use crate::openshell::policy::Policy;
use crate::proof::policy::{self, Addresses, Audit, Protected, Question};

#[derive(clap::Args)]
#[command(next_help_heading = "Auditing an OpenShell policy")]
pub struct AuditArgs {
    /// The middleware's name in the gateway's configuration
    #[arg(long, value_name = "NAME", default_value = policy::REGISTRATION)]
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

fn address(argument: &str) -> Result<(String, IpAddr), &'static str> {
    let parsed = argument
        .split_once('=')
        .and_then(|(name, ip)| Some((name.trim().to_ascii_lowercase(), ip.trim().parse().ok()?)));
    parsed.ok_or("write NAME=IP, such as mcp.internal=10.0.0.5")
}
