//! Runs the `openshell` command, which holds the operator's gateway settings and credentials.

use std::ffi::OsString;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use super::policy::{InvalidPolicy, Policy};
use crate::account::Account;
use crate::sandbox_id::SandboxId;

/// A sandbox decides how much a command in it prints, so there is a limit.
const MAX_OUTPUT_MIB: u64 = 64;
const MAX_COMPLAINT_MIB: u64 = 1;
const DEFAULT_WORKSPACE: &str = "default";
pub const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Cli {
    pub program: OsString,
    pub gateway_endpoint: Option<String>,
    /// Whose gateway settings to use, if not ours. The command then runs as that account.
    pub user: Option<Account>,
}

impl Default for Cli {
    fn default() -> Self {
        Self { program: "openshell".into(), gateway_endpoint: None, user: None }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CliError {
    #[error(
        "cannot run `{program}`; install OpenShell's CLI or name it with --openshell. An embedded sandbox must be running, and takes root"
    )]
    Start { program: String, source: io::Error },
    #[error("cannot read the command's output")]
    Output(#[from] io::Error),
    #[error("the command did not end within {} seconds", .0.as_secs())]
    Timeout(Duration),
    #[error("the command failed: {0}")]
    Failed(String),
    #[error("OpenShell gave a policy that cannot be read")]
    Policy(#[from] InvalidPolicy),
    #[error("OpenShell's answer does not say which sandbox it is about")]
    Anonymous(#[source] serde_json::Error),
    #[error(
        "the sandbox of that name has the id {0}, so it is another one; if the CLI asks another gateway, set `gateway_endpoint` in [openshell]"
    )]
    Namesake(SandboxId),
}

impl Cli {
    /// The command that runs a program, yet to be appended, inside a sandbox.
    pub fn exec(&self, sandbox: &str) -> Command {
        let mut command = self.command();
        command.args(["sandbox", "exec", "--name", sandbox, "--no-tty", "--"]);
        command
    }

    /// A sandbox's effective policy, with its providers' rules. Its lines are those of the export.
    ///
    /// `sandbox` is a name from [`full_name`]. Names repeat across gateways, so the answer must have this `id`.
    pub async fn policy(&self, sandbox: &str, id: &SandboxId) -> Result<Policy, CliError> {
        #[derive(Deserialize)]
        struct Answer {
            id: SandboxId,
        }

        let (workspace, sandbox) = sandbox.split_once('/').unwrap_or((DEFAULT_WORKSPACE, sandbox));
        let mut command = self.command();
        command.env("OPENSHELL_WORKSPACE", workspace);
        // `policy get` prints the same policy, but not whose it is.
        command.args(["sandbox", "get", "--output", "json", "--", sandbox]);
        let export = capture(command, &[], TIMEOUT).await?.success()?;
        match serde_json::from_str(&export).map_err(CliError::Anonymous)? {
            Answer { id: other } if other != *id => Err(CliError::Namesake(other)),
            Answer { .. } => Ok(Policy::parse(&export)?),
        }
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(self.gateway_endpoint.iter().flat_map(|endpoint| ["--gateway-endpoint", endpoint]));
        if let Some(user) = &self.user {
            // The agent's own variables can hold a store's password.
            command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "PATH"));
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw()).env("HOME", &user.dir).current_dir("/");
        }
        command
    }
}

/// Names repeat across workspaces, so outside the default one a sandbox goes by `WORKSPACE/NAME`.
pub fn full_name(workspace: Option<&str>, name: &str) -> String {
    match workspace {
        None | Some("" | DEFAULT_WORKSPACE) => name.into(),
        Some(workspace) => format!("{workspace}/{name}"),
    }
}

/// A command that has ended.
#[derive(Debug)]
pub struct Captured {
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Captured {
    /// Its output, or its complaint.
    pub fn success(self) -> Result<String, CliError> {
        if self.status == Some(0) { Ok(self.stdout) } else { Err(self.failure()) }
    }

    pub fn failure(&self) -> CliError {
        // OpenShell colours its errors even into a pipe.
        let complaint = anstream::adapter::strip_str(self.stderr.trim()).to_string();
        CliError::Failed(format!("{:.2000}", complaint.trim_start_matches("error: ")))
    }
}

/// Runs a command with `input` on its stdin, and kills it if it takes too long or prints too much.
pub async fn capture(mut command: Command, input: &[u8], timeout: Duration) -> Result<Captured, CliError> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let program = command.as_std().get_program().display().to_string();
    let mut child = command.spawn().map_err(|source| CliError::Start { program, source })?;
    let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let feed = async move {
        if let Some(mut stdin) = stdin {
            // A command that ends without reading says why in its status.
            let _ = stdin.write_all(input).await;
        }
        Ok(())
    };
    let run = async {
        tokio::try_join!(feed, read(stdout, MAX_OUTPUT_MIB), read(stderr, MAX_COMPLAINT_MIB), child.wait())
    };
    let ((), stdout, stderr, status) =
        tokio::time::timeout(timeout, run).await.map_err(|_| CliError::Timeout(timeout))??;
    Ok(Captured { status: status.code(), stdout, stderr })
}

async fn read(pipe: Option<impl AsyncRead + Unpin>, max_mib: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take((max_mib << 20) + 1).read_to_end(&mut bytes).await?;
    }
    if bytes.len() as u64 > max_mib << 20 {
        return Err(io::Error::other(format!("it printed more than {max_mib} MiB")));
    }
    Ok(String::from_utf8_lossy_owned(bytes))
}
