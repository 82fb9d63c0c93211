//! `exec --warrant`

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use tenuo::SigningKey;
use url::Url;

use super::exit::{Failure, OrExit};
use super::{grant, input};
use crate::authority::policy::Name;
use crate::openshell::cli::Cli;
use crate::openshell::policy::Policy;
use crate::operator::{self, Issuer, Remote};
use crate::sandbox::verifier::{self, Trust, Verifier};
use crate::sandbox::{self, KeyFile, KeyHolder, Sandbox, SandboxError, Spec, Tether, Variable};
use crate::sandbox_id::SandboxId;
use crate::text::error_chain;
use crate::warrant::Grant;
use crate::{holder, middleware, paths};

#[derive(clap::Args)]
#[command(next_help_heading = "A warrant for the command")]
pub struct WarrantArgs {
    /// Give the command a warrant for these tools and constraints (JSON or @FILE), and the signing proxy
    /// at $TENUO_MCP_URL. Without --middleware, a middleware of the sandbox's own checks each call
    #[arg(long, value_name = "CAPABILITIES")]
    warrant: Option<String>,
    /// The secret key that signs the warrant [default: issuer.key in the state folder, made if missing]
    #[arg(long, value_name = "FILE", requires = "warrant")]
    issuer_key: Option<PathBuf>,
    /// The warrant's lifetime: seconds, or a span like 15m [default: 1h]
    #[arg(long, value_parser = input::lifetime, requires = "warrant")]
    ttl: Option<Duration>,
    /// The MCP server [default: the policy's protected `mcp` endpoint, over https unless its port is 80]
    #[arg(long, value_name = "URL", requires = "warrant")]
    mcp_url: Option<Url>,
    /// Tools whose identical calls may be repeated within 30 seconds
    #[arg(long, value_name = "A,B", value_delimiter = ',', requires = "warrant")]
    idempotent: Vec<Name>,
}

pub struct Warrant {
    issuer: KeyHolder,
    own_middleware: Option<(Verifier, Trust)>,
}

impl WarrantArgs {
    /// Adds what a warrant needs to a sandbox that has not started yet.
    pub fn load(self, spec: &mut Spec) -> Result<Option<Warrant>, Failure> {
        let Some(capabilities) = self.warrant.as_deref().map(grant::capabilities).transpose()? else {
            return Ok(None);
        };
        let server = verifier::protected_server(&Policy::read(&spec.policy_file).or_usage()?, self.mcp_url)?;
        let ttl = self.ttl.unwrap_or(Duration::from_secs(3600));
        let grant = Grant { capabilities, gate: None, ttl, terminal: false };
        let given = self.issuer_key.as_deref().map(KeyFile::open).transpose()?;
        let default = paths::state_dir().join("issuer.key");
        let (issuer, root) = KeyHolder::start(given, &default, |key| provision(&spec.id, key, grant))?;
        spec.secret_files.extend(self.issuer_key);
        let urls = [
            ("TENUO_MCP_UPSTREAM", server.to_string()),
            ("TENUO_MCP_URL", format!("http://{}/mcp", holder::DEFAULT_LISTEN)),
        ];
        spec.environment.extend(urls.map(|(name, value)| Variable { name: name.into(), value }));

        let mut own_middleware = None;
        if !spec.middlewares.iter().any(|registration| registration.name == middleware::NAME) {
            let verifier = Verifier::bind(&spec.signer.id)?;
            spec.signer.required = true;
            spec.middlewares.push(verifier.registration()?);
            spec.extra_roots.extend(verifier.ca_pem().as_bytes());
            let max_lifetime_secs = NonZeroU64::new(ttl.as_secs().max(3600)).unwrap_or(NonZeroU64::MIN);
            own_middleware =
                Some((verifier, Trust { root, server, idempotent: self.idempotent, max_lifetime_secs }));
        } else if !self.idempotent.is_empty() {
            return Err(
                "with --middleware, its trust policy says which tools are idempotent; see `policy add`",
            )
            .or_usage();
        }
        Ok(Some(Warrant { issuer, own_middleware }))
    }
}

impl Warrant {
    /// Gives the sandbox's own middleware, if it has one, which runs until it is dropped.
    pub fn give(self, sandbox: &Sandbox) -> Result<Option<Tether>, Failure> {
        let start = |(verifier, trust): (Verifier, _)| verifier.start(&paths::state_dir(), sandbox, trust);
        let middleware = self.own_middleware.map(start).transpose()?;
        self.issuer.finish()?;
        sandbox::start_signing_proxy(sandbox.running())?;
        Ok(middleware)
    }
}

fn provision(id: &SandboxId, key: SigningKey, grant: Grant) -> Result<(), SandboxError> {
    let failed = |error: &(dyn std::error::Error + 'static)| {
        SandboxError::Host(format!("cannot give the sandbox its warrant: {}", error_chain(error)))
    };
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(|it| failed(&it))?;
    let unused = Cli::default();
    let (remote, issuer) = (Remote::new(id.as_str(), unused, "tenuo-agent"), Issuer::Root { key, grant });
    runtime.block_on(operator::provision(&remote, &issuer)).map(drop).map_err(|error| failed(&error))
}
