//! `exec --warrant`

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use tenuo::SigningKey;
use url::Url;

use super::exit::{Failure, OrExit, Status};
use super::{grant, input};
use crate::authority::policy::Name;
use crate::openshell::cli::Cli;
use crate::openshell::policy::Policy;
use crate::operator::{self, Issuer, Remote};
use crate::sandbox::verifier::{self, Trust, Verifier};
use crate::sandbox::{self, Running, Spec, Tether, Variable};
use crate::warrant::Grant;
use crate::{holder, keys, middleware, paths};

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

/// What signs the tokens with which the proxy calls a middleware.
pub struct TokenSigner {
    pub id: String,
    pub key: Option<SigningKey>,
}

pub struct Warrant {
    issuer: Issuer,
    own_middleware: Option<(Verifier, Trust)>,
}

impl WarrantArgs {
    /// Adds what a warrant needs to a sandbox that has not started yet.
    pub fn load(self, spec: &mut Spec, signer: &mut TokenSigner) -> Result<Option<Warrant>, Failure> {
        let Some(capabilities) = self.warrant.as_deref().map(grant::capabilities).transpose()? else {
            return Ok(None);
        };
        let server = verifier::protected_server(&Policy::read(&spec.policy_file).or_usage()?, self.mcp_url)?;
        let key = match &self.issuer_key {
            Some(file) => keys::read_secret(file),
            None => keys::read_or_create_secret(&paths::state_dir().join("issuer.key")),
        };
        let (key, ttl) = (key.or_usage()?, self.ttl.unwrap_or(Duration::from_secs(3600)));
        spec.secret_files.extend(self.issuer_key);
        let urls = [
            ("TENUO_MCP_UPSTREAM", server.to_string()),
            ("TENUO_MCP_URL", format!("http://{}/mcp", holder::DEFAULT_LISTEN)),
        ];
        spec.environment.extend(urls.map(|(name, value)| Variable { name: name.into(), value }));

        let mut own_middleware = None;
        if !spec.middlewares.iter().any(|registration| registration.name == middleware::NAME) {
            let verifier = Verifier::bind(&signer.id, signer.key.get_or_insert_with(SigningKey::generate))?;
            spec.middlewares.push(verifier.registration()?);
            spec.extra_roots.extend(verifier.ca_pem().as_bytes());
            let max_lifetime_secs = NonZeroU64::new(ttl.as_secs().max(3600)).unwrap_or(NonZeroU64::MIN);
            own_middleware = Some((
                verifier,
                Trust { root: key.public_key(), server, idempotent: self.idempotent, max_lifetime_secs },
            ));
        } else if !self.idempotent.is_empty() {
            return Err(
                "with --middleware, its trust policy says which tools are idempotent; see `policy add`",
            )
            .or_usage();
        }
        let issuer = Issuer::Root { key, grant: Grant { capabilities, gate: None, ttl, terminal: false } };
        Ok(Some(Warrant { issuer, own_middleware }))
    }
}

impl Warrant {
    /// Gives the sandbox's own middleware, if it has one, which runs until it is dropped.
    pub fn give(self, sandbox: &Running) -> Result<Option<Tether>, Failure> {
        let start =
            |(verifier, trust): (Verifier, _)| verifier.start(&paths::state_dir(), &sandbox.id, trust);
        let middleware = self.own_middleware.map(start).transpose()?;
        let unused = Cli::default();
        let remote = Remote::new(sandbox.id.as_str(), unused, "tenuo-agent");
        super::block_on(async {
            Ok(operator::provision(&remote, &self.issuer).await.map(|_| Status::Yes)?)
        })?;
        sandbox::start_signing_proxy(sandbox)?;
        Ok(middleware)
    }
}
