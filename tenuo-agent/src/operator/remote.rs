//! The holder inside a sandbox, reached by running its commands there.

use std::error::Error;
use std::io;
use std::time::Duration;

use tenuo::PublicKey;
use tokio::process::Command;

use super::{Listing, parse_listing};
use crate::holder::call::Report;
use crate::openshell::cli::{self, Captured, Cli, CliError};
use crate::warrant::{Chain, Narrowing};
use crate::{keys, paths, sandbox};

/// A running sandbox: an embedded one if there is one with this id, and otherwise OpenShell's of this name.
#[derive(Clone, Debug)]
pub struct Remote {
    name: String,
    openshell: Cli,
    agent: String,
}

#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    #[error(
        "cannot run `{command}` in sandbox {sandbox}; check its name, which goes to `openshell` unless it is \
         an embedded sandbox's id (see `sudo tenuo-agent fence list`)"
    )]
    Unreachable { sandbox: String, command: String, source: CliError },
    #[error("cannot tell whether {sandbox} is an embedded sandbox; check the state folder")]
    Lookup { sandbox: String, source: io::Error },
    #[error("sandbox {sandbox} has no `{agent}`; add it to the image, or name it with --sandbox-agent")]
    NoAgent { sandbox: String, agent: String },
    #[error("`{command}` failed in sandbox {sandbox}")]
    Refused { sandbox: String, command: String, source: CliError },
    #[error("sandbox {sandbox} gave an answer that cannot be used")]
    Answer { sandbox: String, source: Box<dyn Error + Send + Sync> },
}

impl Remote {
    /// `agent` is the name or path of this program in the sandbox, or of `tenuo-openshell-agent`.
    pub fn new(name: &str, openshell: Cli, agent: &str) -> Self {
        Self { name: name.into(), openshell, agent: agent.into() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The holder's public key. The secret one is made, if need be, and stays in the sandbox.
    pub async fn keygen(&self) -> Result<PublicKey, RemoteError> {
        keys::parse_public(last_line(&self.holder(&["keygen"], "").await?))
            .map_err(|error| self.unusable(error))
    }

    pub async fn install_warrant(&self, chain: &Chain) -> Result<(), RemoteError> {
        self.holder(&["install-warrant", "-"], chain.encoded()).await.map(drop)
    }

    pub async fn install_approval(&self, encoded: &str) -> Result<(), RemoteError> {
        self.holder(&["install-approval", "-"], encoded).await.map(drop)
    }

    pub async fn pending(&self) -> Result<Listing, RemoteError> {
        parse_listing(last_line(&self.holder(&["pending", "--json"], "").await?))
            .map_err(|error| self.unusable(error))
    }

    pub async fn delegate(&self, narrowing: &Narrowing, child: &PublicKey) -> Result<Chain, RemoteError> {
        let Narrowing { tools, tightened, ttl, terminal } = narrowing;
        let mut arguments = vec!["delegate".into(), format!("--child-pub={}", keys::to_hex(child))];
        arguments.push(format!("--ttl={}", ttl.as_secs()));
        arguments.extend(tools.iter().map(|tool| format!("--tools={tool}")));
        arguments.extend((!tightened.is_empty()).then(|| "--capabilities=-".into()));
        arguments.extend(terminal.then(|| "--terminal".into()));
        let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
        let output = self.holder(&arguments, tightened.as_json()).await?;
        Chain::decode(last_line(&output).as_bytes()).map_err(|error| self.unusable(error))
    }

    /// Runs `call` in the sandbox with these arguments.
    pub async fn call(&self, arguments: &[String], timeout: Duration) -> Result<Report, RemoteError> {
        let words = ["call", "--format=json"].into_iter().chain(arguments.iter().map(String::as_str));
        let ran = self.run(&words.collect::<Vec<_>>(), "", timeout.saturating_add(cli::TIMEOUT)).await?;
        match ran.stdout.find('{') {
            Some(start) => serde_json::from_str(&ran.stdout[start..]).map_err(|error| self.unusable(error)),
            None => Err(self.refused("call", &ran)),
        }
    }

    async fn holder(&self, arguments: &[&str], input: &str) -> Result<String, RemoteError> {
        let group: &[_] = if self.agent.ends_with("tenuo-openshell-agent") { &[] } else { &["holder"] };
        let ran = self.run(&[group, arguments].concat(), input, cli::TIMEOUT).await?;
        if ran.status == Some(0) { Ok(ran.stdout) } else { Err(self.refused(arguments[0], &ran)) }
    }

    async fn run(&self, arguments: &[&str], input: &str, timeout: Duration) -> Result<Captured, RemoteError> {
        let mut command = self.enter()?;
        command.arg(&self.agent).args(arguments);
        match cli::capture(command, input.as_bytes(), timeout).await {
            Ok(Captured { status: Some(127), .. }) => {
                Err(RemoteError::NoAgent { sandbox: self.name.clone(), agent: self.agent.clone() })
            }
            ran => ran.map_err(|source| RemoteError::Unreachable {
                sandbox: self.name.clone(),
                command: self.agent.clone(),
                source,
            }),
        }
    }

    fn enter(&self) -> Result<Command, RemoteError> {
        match self.name.parse().map_or(Ok(None), |id| sandbox::find(&paths::state_dir(), &id)) {
            Ok(Some(embedded)) => Ok(embedded.command().into()),
            // Embedded sandboxes are root's. Any other failure must not lead to OpenShell's namesake.
            Err(source) if source.kind() != io::ErrorKind::PermissionDenied => {
                Err(RemoteError::Lookup { sandbox: self.name.clone(), source })
            }
            _ => Ok(self.openshell.exec(&self.name)),
        }
    }

    /// The OpenShell CLI ends with 1 for its own failures too, so the holder is known by how it complains.
    fn refused(&self, command: &str, ran: &Captured) -> RemoteError {
        let (sandbox, command, source) = (self.name.clone(), command.into(), ran.failure());
        let by_holder =
            |line: &str| line.starts_with("error: ") || line.starts_with("tenuo-openshell-agent: ");
        if ran.stderr.lines().any(by_holder) {
            RemoteError::Refused { sandbox, command, source }
        } else {
            RemoteError::Unreachable { sandbox, command, source }
        }
    }

    fn unusable(&self, source: impl Error + Send + Sync + 'static) -> RemoteError {
        RemoteError::Answer { sandbox: self.name.clone(), source: source.into() }
    }
}

/// An image's shell profile may print before the command does.
fn last_line(output: &str) -> &str {
    output.trim_end().lines().next_back().unwrap_or_default()
}
