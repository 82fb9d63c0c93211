//! The flags that say how to reach a sandbox.

use std::ffi::OsString;

use super::exit::{Failure, Status};
use super::grant::mint_status;
use crate::openshell::cli::Cli;
use crate::operator::{OperatorError, Remote, RemoteError};

#[derive(clap::Args)]
#[command(next_help_heading = "Reaching a sandbox")]
pub struct RemoteArgs {
    /// The OpenShell CLI, for sandboxes that are not embedded ones
    #[arg(long, value_name = "PROGRAM", default_value = "openshell")]
    openshell: OsString,
    /// Passed on to the OpenShell CLI
    #[arg(long, value_name = "URL")]
    gateway_endpoint: Option<String>,
    /// This program's name or path in the sandbox, or tenuo-openshell-agent for an image that has that
    #[arg(long, value_name = "PROGRAM", default_value = "tenuo-agent", env = "TENUO_SANDBOX_AGENT")]
    sandbox_agent: String,
}

impl RemoteArgs {
    pub fn reach(&self, sandbox: &str) -> Remote {
        let cli = Cli {
            program: self.openshell.clone(),
            gateway_endpoint: self.gateway_endpoint.clone(),
            user: None,
        };
        Remote::new(sandbox, cli, &self.sandbox_agent)
    }
}

impl From<RemoteError> for Failure {
    fn from(error: RemoteError) -> Self {
        let status = match error {
            RemoteError::Refused { .. } => Status::No,
            RemoteError::NoAgent { .. } => Status::Usage,
            RemoteError::Unreachable { .. } | RemoteError::Lookup { .. } | RemoteError::Answer { .. } => {
                Status::Unknown
            }
        };
        Self::new(status, error)
    }
}

impl From<OperatorError> for Failure {
    fn from(error: OperatorError) -> Self {
        match error {
            OperatorError::Remote(error) => error.into(),
            OperatorError::Mint(error) => Self::new(mint_status(&error), error),
            OperatorError::NotAsAsked(_) => Self::new(Status::No, error),
            OperatorError::SameHolder => Self::new(Status::Usage, error),
        }
    }
}
