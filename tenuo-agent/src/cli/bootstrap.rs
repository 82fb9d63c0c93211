//! `bootstrap`

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::Serialize;
use serde_json::json;

use super::exit::{Failure, OrExit, Outcome, Status};
use super::output::Output;
use super::register;
use crate::bootstrap::{self, Error, Installation, Request, Step};
use crate::preflight;

#[derive(clap::Args)]
pub struct Args {
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Remove the service and every fence. Keys, configuration, receipts and events stay
    #[arg(long, conflicts_with = "Install")]
    uninstall: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    install: Install,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Installing")]
struct Install {
    /// The name or address by which the gateway and its supervisors reach this host
    #[arg(long, value_name = "NAME", default_value = bootstrap::HOST_NAME, value_parser = url::Host::parse)]
    host: url::Host,
    /// Where the middleware listens [default: 0.0.0.0:50051]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// The account that runs the gateway and its CLI [default: whoever ran sudo, or root]
    #[arg(long, value_name = "NAME")]
    gateway_user: Option<String>,
    /// The gateway's jwt/public.pem [default: that account's, or else a new key for the gateway to use]
    #[arg(long, value_name = "FILE")]
    gateway_key: Option<PathBuf>,
    /// The gateway's id [default: openshell]
    #[arg(long, value_name = "ID")]
    gateway_id: Option<String>,
    /// A host whose calls need a warrant, for the printed block; repeatable
    #[arg(long, value_name = "HOST", value_delimiter = ',', value_parser = register::host)]
    #[arg(default_value = "mcp.example.com")]
    mcp_host: Vec<String>,
}

#[derive(Serialize)]
struct Done {
    dry_run: bool,
    steps: Vec<String>,
    gateway: Option<String>,
    sandbox: Option<String>,
}

pub fn run(args: Args) -> Outcome {
    let mut readiness = Ok(Status::Yes);
    let (steps, blocks) = if args.uninstall {
        (bootstrap::uninstall()?, None)
    } else {
        let report = preflight::run();
        if report.worst() != preflight::Status::Pass {
            eprintln!("{report}\n");
        }
        if !report.ready {
            readiness = Err("nothing was changed; mend the checks above that did not pass")
                .or_exit(super::preflight::status(&report));
            // Only root sees what is there already.
            if !args.dry_run || !nix::unistd::geteuid().is_root() {
                return readiness;
            }
        }
        let Install { host, listen, gateway_user, gateway_key, gateway_id, mcp_host } = args.install;
        let request = Request { host, listen, gateway_id, gateway_user, gateway_key };
        let installation = bootstrap::install(&request)?;
        let blocks = blocks(&installation, &request.host, &mcp_host);
        (installation.steps, blocks)
    };
    if !args.dry_run {
        steps.iter().try_for_each(Step::apply)?;
    }
    let (steps, (gateway, sandbox)) = (steps.iter().map(Step::to_string).collect(), blocks.unzip());
    args.output.print(&Done { dry_run: args.dry_run, steps, gateway, sandbox })?;
    readiness
}

fn blocks(installation: &Installation, host: &url::Host, protected: &[String]) -> Option<(String, String)> {
    let options = installation.config.middleware.as_ref()?;
    let name = &installation.config.openshell.middleware_name;
    let endpoint = format!("https://{host}:{}", options.listen.port());
    let trust = register::trusting(&installation.ca.to_string_lossy());
    let mut gateway = register::gateway_block(name, &endpoint, &trust, &options.audience);
    if let Some([secret, public, id]) = &installation.gateway_jwt {
        gateway += &[
            "\n\n# The gateway had no key for its tokens yet. If it has one, run bootstrap with --gateway-key instead.".into(),
            "[openshell.gateway.gateway_jwt]".into(),
            format!("signing_key_path = {}", json!(secret)),
            format!("public_key_path = {}", json!(public)),
            format!("kid_path = {}", json!(id)),
            format!("gateway_id = {}", json!(options.openshell_gateway_id)),
        ]
        .join("\n");
    }
    Some((gateway, register::sandbox_block(name, protected, register::ORDER, None)))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::NotReady(_) | Error::Systemctl(..) => Status::No,
            Error::Usage(_) | Error::Config(_) | Error::Key(_) | Error::Policy(_) => Status::Usage,
            Error::File(_) | Error::Fence(_) | Error::Events(_) | Error::Generate(_) => Status::Unknown,
        };
        Self::new(status, error)
    }
}

impl fmt::Display for Done {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (self.steps.is_empty(), self.dry_run) {
            (true, _) => "Nothing needs to change.",
            (false, true) => "Without --dry-run, this would be done:",
            (false, false) => "Done:",
        })?;
        self.steps.iter().try_for_each(|step| write!(f, "\n  {step}"))?;
        self.gateway.iter().chain(&self.sandbox).try_for_each(|block| write!(f, "\n\n{block}"))
    }
}
