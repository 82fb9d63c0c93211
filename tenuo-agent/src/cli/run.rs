//! `run` and `config`

use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use super::exit::{Failure, OrExit, Outcome, Status};
use super::output::{self, Output};
use crate::agent::{self, Config, Ending, Error, Places};
use crate::fence::Mode;
use crate::middleware::Options;
use crate::paths;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Whether to block, or only to record [default: the configuration's, or enforce]
    #[arg(long, value_enum, ignore_case = true)]
    mode: Option<Mode>,
    /// Be the child that serves the middleware
    #[arg(long, hide = true)]
    confined_middleware: bool,
}

#[derive(clap::Args)]
pub struct ConfigFile {
    /// The agent's configuration [default: /etc/tenuo-agent/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl ConfigFile {
    pub fn load(&self) -> Result<Config, Failure> {
        Config::load(self.config.as_deref()).or_usage()
    }
}

pub fn run(args: Args) -> Outcome {
    let mut config = args.config.load()?;
    config.mode = args.mode.unwrap_or(config.mode);
    let state_dir = std::path::absolute(paths::state_dir()).or_usage()?;
    if args.confined_middleware {
        let failure = |error: Box<dyn std::error::Error + Send + Sync>| {
            Failure::new(Status::Child(agent::child_exit_status(&*error)), error)
        };
        return agent::confined::run(config, &state_dir).map(|()| Status::Yes).map_err(failure);
    }
    config.check(&state_dir).or_usage()?;
    match agent::run(config, &Places { state_dir, pin_dir: paths::pin_dir() }) {
        Ok(Ending::Stop) => Ok(Status::Yes),
        // The fences are in the kernel, so starting over is the simplest reload that applies everything.
        Ok(Ending::Reload) => {
            tracing::info!("reloading");
            let mut arguments = std::env::args_os();
            let mut again = std::process::Command::new("/proc/self/exe");
            Err(again.arg0(arguments.next().unwrap_or_default()).args(arguments).exec()).or_unknown()
        }
        Err(Error::Fence(error)) => Err(error.into()),
        Err(error @ Error::Start(_)) => Err(error).or_unknown(),
        Err(error) => Err(error).or_usage(),
    }
}

#[derive(clap::Subcommand)]
pub enum ConfigCommand {
    /// Check the configuration, and the keys and policy that it names
    Check {
        #[command(flatten)]
        config: ConfigFile,
        #[command(flatten)]
        output: Output,
    },
    /// Print the configuration's JSON Schema
    Schema,
}

pub fn config(command: ConfigCommand) -> Outcome {
    match command {
        ConfigCommand::Check { config, output } => {
            let config = config.load()?;
            config.check(&paths::state_dir()).or_usage()?;
            // No error, since that would hold up each reload, and with it a change that cannot wait.
            if let Some(problem) = config.middleware.as_ref().and_then(Options::certificate_problem) {
                tracing::warn!("{problem}");
            }
            output.print(&Checked { valid: true, file: config.path })?;
        }
        ConfigCommand::Schema => {
            output::line(serde_json::to_string_pretty(&schemars::schema_for!(Config)).or_unknown()?)?
        }
    }
    Ok(Status::Yes)
}

#[derive(serde::Serialize)]
struct Checked {
    valid: bool,
    file: Option<PathBuf>,
}

impl std::fmt::Display for Checked {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.file {
            Some(file) => write!(f, "{} is valid.", file.display()),
            None => write!(f, "There is no {}, so the defaults apply.", agent::config::DEFAULT_PATH),
        }
    }
}
