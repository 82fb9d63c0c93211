//! What a sandbox is started with, besides its policy.

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use super::error::{Result, SandboxError};
use super::rules::Provided;
use super::secret_key::{KeyFile, TokenSigner};
use crate::middleware::TokenIssuer;
use crate::sandbox_id::SandboxId;

/// The start of what a workload sees in place of a credential. The variable's name follows.
pub(super) const PLACEHOLDER: &str = "openshell:resolve:env:";

pub struct Spec {
    pub id: SandboxId,
    pub policy_file: PathBuf,
    pub workdir: PathBuf,
    pub environment: Vec<Variable>,
    pub credentials: Vec<Credential>,
    pub middlewares: Vec<Registration>,
    /// Signs the tokens that a middleware asks of its callers, as OpenShell's gateway would.
    pub signer: TokenSigner,
    /// PEM certificates that the proxy trusts for upstreams and middleware, besides the host's roots.
    pub extra_roots: Vec<u8>,
    /// Files that the workload must not read, even where its policy allows.
    pub secret_files: Vec<PathBuf>,
}

impl Spec {
    pub(super) fn provided(&self) -> Provided {
        Provided {
            providers: self.credentials.iter().map(|credential| credential.provider.clone()).collect(),
            middlewares: self.middlewares.iter().map(|registration| registration.name.clone()).collect(),
        }
    }

    pub(super) fn credential_files(&self) -> impl Iterator<Item = Arc<File>> {
        self.credentials.iter().flat_map(|credential| &credential.file).map(|it| it.file.clone())
    }

    /// The `authorization` value with which this sandbox calls one of its middlewares.
    pub(super) fn token(&self, issuer: &TokenIssuer, middleware: &str) -> Option<String> {
        self.middlewares.iter().find(|registration| registration.name == middleware)?;
        let audience = crate::openshell::audience(middleware);
        Some(issuer.bearer(&audience, Some(&self.id)).ok()?.to_str().ok()?.into())
    }
}

/// `NAME=VALUE`, or `NAME` for the value that the caller has.
#[derive(Clone, Debug)]
pub struct Variable {
    pub name: String,
    pub value: String,
}

impl FromStr for Variable {
    type Err = SandboxError;

    fn from_str(text: &str) -> Result<Self> {
        let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
        let name = variable_name(name)?;
        let value = value.map_or_else(|| callers_value(&name), |value| Ok(value.into()))?;
        Ok(Self { name, value })
    }
}

/// `PROVIDER:NAME` for the caller's variable `NAME`, or `PROVIDER:NAME=FILE` for a file's contents.
///
/// It holds no secret, since each child starts with a copy of it. Only the proxy reads that.
#[derive(Clone)]
pub struct Credential {
    pub provider: String,
    pub variable: String,
    pub file: Option<KeyFile>,
    /// Whether the operator lets it be sent without TLS.
    pub over_http: bool,
}

impl Credential {
    const MAX_BYTES: u64 = 16 << 10;

    pub fn open(text: &str) -> Result<Self> {
        let (names, file) = text.split_once('=').map_or((text, None), |(names, file)| (names, Some(file)));
        let Some((provider, variable)) = names.split_once(':').filter(|(provider, _)| !provider.is_empty())
        else {
            return Err(SandboxError::Config(
                "write a credential as PROVIDER:NAME or PROVIDER:NAME=FILE".into(),
            ));
        };
        let (variable, file) = (variable_name(variable)?, file.map(Path::new));
        // The message leaves the path out, in case the secret itself was typed there.
        if file.is_some_and(|file| !file.exists()) {
            return Err(SandboxError::Config(format!(
                "no such file for {variable}; `=` takes a file's path"
            )));
        }
        Ok(Self {
            provider: provider.into(),
            variable,
            file: file.map(KeyFile::open).transpose()?,
            over_http: false,
        })
    }

    pub(super) fn read_secret(&self) -> Result<String> {
        let secret = match &self.file {
            Some(file) => file.read_text(Self::MAX_BYTES)?,
            None => callers_value(&self.variable)?,
        };
        let secret = secret.trim();
        if secret.is_empty() || secret.contains(char::is_control) {
            let problem = format!("credential {} must be one line, and not empty", self.variable);
            return Err(SandboxError::Config(problem));
        }
        Ok(secret.into())
    }
}

/// `NAME=URL`: where the middleware that a policy calls `NAME` listens.
#[derive(Clone, Debug)]
pub struct Registration {
    pub name: String,
    pub url: url::Url,
}

impl FromStr for Registration {
    type Err = SandboxError;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = text.split_once('=').and_then(|(name, url)| Some((name, url::Url::parse(url).ok()?)));
        let loopback = |url: &url::Url| url.host_str().is_some_and(crate::holder::is_loopback);
        match parsed {
            Some((name, url)) if url.scheme() == "https" || (url.scheme() == "http" && loopback(&url)) => {
                Ok(Self { name: name.into(), url })
            }
            _ => {
                Err(SandboxError::Config("write NAME=https://HOST:PORT; http:// is for loopback only".into()))
            }
        }
    }
}

fn variable_name(name: &str) -> Result<String> {
    let valid = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let invalid = || SandboxError::Config("a variable's name takes only letters, digits and `_`".into());
    valid.then(|| name.into()).ok_or_else(invalid)
}

fn callers_value(name: &str) -> Result<String> {
    let unset = |_| format!("{name} is not set; under sudo, pass it on with `sudo --preserve-env={name}`");
    env::var(name).map_err(unset).map_err(SandboxError::Config)
}
