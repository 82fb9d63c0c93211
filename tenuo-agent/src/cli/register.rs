//! `register`

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;
use serde_json::json;
use url::Url;

use super::exit::{Failure, OrExit, Outcome, Status};
use super::output::Output;
use super::policy_audit::AuditArgs;
use crate::authority::MAX_BODY_BYTES;
use crate::openshell::glob::HostGlob;
use crate::openshell::policy::Policy;
use crate::proof::Verdict;
use crate::proof::policy::{Audit, Cause, Mistake, Protected};

const ENTRY: &str = "tenuo-task-authority";
pub const ORDER: i32 = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// The URL at which the gateway and its supervisors reach the middleware
    #[arg(long, value_name = "URL")]
    middleware_endpoint: Option<Url>,
    /// The CA certificate of the middleware's TLS, as a path on the gateway's machine
    #[arg(long, value_name = "FILE", conflicts_with = "insecure_dev")]
    ca: Option<String>,
    /// Register an http:// endpoint, for `serve --insecure-dev`. OpenShell then sends no token
    #[arg(long)]
    insecure_dev: bool,
    /// Print only one of the two blocks
    #[arg(long, value_enum)]
    only: Option<Block>,
    /// A host whose calls need a warrant; repeatable
    #[arg(long, value_name = "HOST", value_delimiter = ',', value_parser = host)]
    mcp_host: Vec<String>,
    /// The audience of the gateway's tokens [default: OpenShell's, from the middleware's name]
    #[arg(long)]
    audience: Option<String>,
    /// Add a reminder that the proof is forwarded by the trust policy, not by this block
    #[arg(long)]
    preserve_meta: bool,
    /// Audit this sandbox policy with the block added, and print nothing if a path goes around the middleware
    #[arg(long, value_name = "FILE", requires = "mcp_host")]
    openshell_policy: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    audit: AuditArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Block {
    /// TOML for the gateway's configuration
    Gateway,
    /// YAML for a sandbox's policy
    Sandbox,
}

#[derive(Serialize)]
struct Blocks {
    gateway: Option<String>,
    sandbox: Option<String>,
}

pub fn run(args: Args) -> Outcome {
    let mut policy = args.openshell_policy.as_deref().map(Policy::read).transpose().or_usage()?;
    // Ours goes last, so that no other stage can change a call that it has checked.
    let others =
        policy.iter().flat_map(|policy| &policy.network_middlewares).filter(|(key, _)| *key != ENTRY);
    let order = others.map(|(_, entry)| entry.order.saturating_add(10)).fold(ORDER, i32::max);
    let blocks = Blocks {
        gateway: (args.only != Some(Block::Sandbox)).then(|| args.gateway()).transpose()?,
        sandbox: (args.only != Some(Block::Gateway)).then(|| args.sandbox(order)).transpose()?,
    };
    if let Some(policy) = &mut policy {
        if args.mcp_host.iter().any(|host| host.contains('*')) {
            return Err("the audit needs each --mcp-host by its name, not as a pattern").or_usage();
        }
        let block = Policy::parse(&format!("version: 1\n{}", args.sandbox(order)?)).or_usage()?;
        policy.network_middlewares.extend(block.network_middlewares);
        let audit =
            args.audit.audit(policy, args.mcp_host.iter().map(|host| Protected::new(host, None, None)));
        eprintln!("{audit}");
        if refuses(&audit) {
            return Err("the policy lets traffic reach a protected host unchecked; fix the lines above")
                .or_exit(Status::No);
        }
    }
    args.output.print(&blocks).map(|()| Status::Yes)
}

/// Besides an open path, an endpoint that asks for more than HTTP to a protected host is refused, although
/// OpenShell should stop that traffic. What else is unknown is only shown.
fn refuses(audit: &Audit) -> bool {
    audit.verdict == Verdict::Open
        || audit
            .findings
            .iter()
            .any(|it| matches!(it.cause, Cause::TlsSkip | Cause::RawTcp | Cause::Websocket))
        || audit.warnings.iter().any(|it| it.protected && it.mistake == Mistake::NoProtocol)
}

impl Args {
    fn gateway(&self) -> Result<String, Failure> {
        let endpoint = self.middleware_endpoint.as_ref();
        let endpoint = endpoint.ok_or("give --middleware-endpoint, or --only sandbox").or_usage()?;
        let transport = match (endpoint.scheme(), self.insecure_dev, &self.ca) {
            ("https", false, Some(ca)) => Ok(trusting(ca)),
            ("https", false, None) => Err("give --ca, the certificate that the gateway should trust"),
            ("http", true, _) => {
                Ok("allow_insecure_transport = true # No TLS and no token: development only.".into())
            }
            (_, true, _) => Err("--insecure-dev is for an http:// endpoint"),
            _ => Err("the endpoint must start with https://; for `serve --insecure-dev`, add --insecure-dev"),
        };
        let name = &self.audit.middleware_name;
        let audience = self.audience.clone().unwrap_or(crate::openshell::audience(name));
        Ok(gateway_block(name, endpoint.as_str().trim_end_matches('/'), &transport.or_usage()?, &audience))
    }

    fn sandbox(&self, order: i32) -> Result<String, Failure> {
        if self.mcp_host.is_empty() {
            return Err("give --mcp-host, or --only gateway").or_usage();
        }
        let note = r#"# To forward proofs, set "forward_proof": "preserve" in the trust policy."#;
        Ok(sandbox_block(
            &self.audit.middleware_name,
            &self.mcp_host,
            order,
            self.preserve_meta.then_some(note),
        ))
    }
}

// Values are written as JSON strings, which both TOML and YAML read as they are meant.
pub fn gateway_block(name: &str, endpoint: &str, transport: &str, audience: &str) -> String {
    [
        "# Add to the gateway's configuration, and restart it while the middleware is running.".into(),
        "[[openshell.supervisor.middleware]]".into(),
        format!("name = {}", json!(name)),
        format!("grpc_endpoint = {}", json!(endpoint)),
        transport.into(),
        format!("audience = {}", json!(audience)),
        format!("max_payload_bytes = {MAX_BODY_BYTES}"),
        "timeout = \"2s\"".into(),
    ]
    .join("\n")
}

/// The transport of a gateway's block that uses TLS.
pub fn trusting(ca: &str) -> String {
    format!("tls_ca_cert_path = {}", json!(ca))
}

pub fn sandbox_block(name: &str, hosts: &[String], order: i32, note: Option<&str>) -> String {
    let mut lines = vec!["# Add to the sandbox's policy.".into()];
    lines.extend(note.map(String::from));
    lines.extend([
        format!("network_middlewares:\n  {ENTRY}:"),
        format!("    middleware: {}", json!(name)),
        format!("    order: {order}\n    on_error: fail_closed\n    endpoints:\n      include:"),
    ]);
    lines.extend(hosts.iter().map(|host| format!("        - {}", json!(host))));
    lines.join("\n")
}

pub fn host(argument: &str) -> Result<String, String> {
    let host = argument.trim().parse::<HostGlob>().map_err(|error| error.to_string())?;
    if host.as_str().matches(':').count() == 1 {
        return Err("give the host without a port; OpenShell selects middleware by host alone".into());
    }
    Ok(host.to_string())
}

impl fmt::Display for Blocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.gateway.iter().chain(&self.sandbox).cloned().collect::<Vec<_>>().join("\n\n"))
    }
}
