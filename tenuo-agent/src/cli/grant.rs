//! The flags that say what a warrant gives, shared by the commands that mint one.

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use tenuo::PublicKey;

use super::exit::{Failure, OrExit, Status};
use super::input;
use crate::keys;
use crate::operator::Issuer;
use crate::warrant::{Capabilities, Chain, Gate, Grant, MintError, Narrowing};

const DEMO_CAPABILITIES: &str = r#"{
    "read_logs": {"service": "payments", "environment": {"one_of": ["staging", "dev"]}},
    "restart_service": {"service": "payments", "environment": "staging", "replicas": {"range": {"max": 5}}}
}"#;

/// Who signs a warrant, and what it allows.
#[derive(clap::Args)]
pub struct IssuerArgs {
    /// The issuer's secret key, which mints a root warrant
    #[arg(long, value_name = "FILE", required_unless_present = "parent_key", conflicts_with = "parent_key")]
    issuer_key: Option<PathBuf>,
    /// The secret key that holds --parent-warrant, which mints a narrower one below it
    #[arg(long, value_name = "FILE", requires = "parent_warrant")]
    parent_key: Option<PathBuf>,
    /// The chain to narrow
    #[arg(long, value_name = "FILE", requires = "parent_key", conflicts_with = "issuer_key")]
    parent_warrant: Option<PathBuf>,
    /// Tools and the constraints on their arguments: JSON, @FILE, or - for stdin
    #[arg(long, value_name = "JSON", required_unless_present = "preset", conflicts_with = "preset")]
    capabilities: Option<String>,
    /// A ready-made grant instead of --capabilities
    #[arg(long, value_enum)]
    preset: Option<Preset>,
    /// A tool whose every call waits for approval; repeatable
    #[arg(long, value_name = "TOOL", value_delimiter = ',', value_parser = input::name, requires = "approver")]
    require_approval: Vec<String>,
    /// An approver's public key, or its file; repeatable
    #[arg(long, value_name = "KEY", value_parser = input::public_key, conflicts_with = "parent_key")]
    approver: Vec<PublicKey>,
    /// How many different approvers must sign each call [default: 1]
    #[arg(long, value_name = "N", requires = "approver")]
    min_approvals: Option<u32>,
    /// The warrant's lifetime: seconds, or a span like 15m
    #[arg(long, default_value = "3600", value_parser = input::lifetime)]
    ttl: Duration,
    /// Bar the holder from delegating
    #[arg(long)]
    terminal: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Preset {
    /// Read the logs of payments in staging or dev, and restart it in staging with up to 5 replicas once approved
    Demo,
}

impl IssuerArgs {
    pub fn load(self) -> Result<Issuer, Failure> {
        let Self { ttl, terminal, require_approval: mut gated, .. } = self;
        let capabilities = capabilities(self.capabilities.as_deref().unwrap_or(DEMO_CAPABILITIES))?;
        if let (Some(key), Some(chain)) = (&self.parent_key, &self.parent_warrant) {
            return Ok(Issuer::Parent {
                key: keys::read_secret(key).or_usage()?,
                chain: Chain::read(chain).or_usage()?,
                narrowing: Narrowing { tools: Vec::new(), tightened: capabilities, ttl, terminal },
            });
        }
        gated.extend(self.preset.map(|Preset::Demo| "restart_service".into()));
        let gate = match (gated.is_empty(), self.approver.is_empty()) {
            (true, true) => None,
            (true, false) => return Err("--approver needs --require-approval TOOL").or_usage(),
            (false, true) => {
                return Err("this preset needs approval for a tool; add --approver KEY").or_usage();
            }
            (false, false) => Some(Gate {
                tools: gated.into_iter().collect(),
                approvers: self.approver,
                threshold: self.min_approvals.unwrap_or(1),
            }),
        };
        let key = keys::read_secret(&self.issuer_key.unwrap_or_default()).or_usage()?;
        Ok(Issuer::Root { key, grant: Grant { capabilities, gate, ttl, terminal } })
    }
}

/// What a holder passes on.
#[derive(clap::Args)]
pub struct NarrowingArgs {
    /// Tools to pass on with the parent's constraints, separated by commas
    #[arg(long, value_delimiter = ',', value_parser = input::name, required_unless_present = "capabilities")]
    tools: Vec<String>,
    /// Tools to pass on with tighter constraints: JSON, @FILE, or - for stdin. An argument that is left out
    /// keeps the parent's constraint
    #[arg(long, value_name = "JSON")]
    capabilities: Option<String>,
    /// The child's lifetime, which ends with the parent's at the latest: seconds, or a span like 15m
    #[arg(long, default_value = "300", value_parser = input::lifetime)]
    ttl: Duration,
    /// Bar the child from delegating further
    #[arg(long)]
    terminal: bool,
}

impl NarrowingArgs {
    pub fn load(self) -> Result<Narrowing, Failure> {
        let tightened = self.capabilities.as_deref().map(capabilities).transpose()?.unwrap_or_default();
        Ok(Narrowing { tools: self.tools, tightened, ttl: self.ttl, terminal: self.terminal })
    }
}

/// A refusal to widen a warrant is a "no". Any other error in minting is a mistake in the flags.
pub fn mint_status(error: &MintError) -> Status {
    match error {
        MintError::Terminal | MintError::ToolNotHeld { .. } | MintError::Wider { .. } => Status::No,
        MintError::Tenuo(tenuo::Error::WarrantExpired { .. }) => Status::No,
        _ => Status::Usage,
    }
}

pub fn capabilities(argument: &str) -> Result<Capabilities, Failure> {
    let parse = || -> Result<_, Box<dyn Error + Send + Sync>> {
        let inline = argument.trim_start().starts_with(['{', '[']);
        let bytes = input::bytes(argument, inline, Capabilities::MAX_BYTES)?;
        Ok(crate::userfile::as_text(argument.as_ref(), &bytes)?.parse()?)
    };
    parse().or_usage()
}
