//! `tenuo-agent exec`

use std::ffi::OsString;
use std::path::PathBuf;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::exec_warrant::WarrantArgs;
use super::exit::{Failure, OrExit, Outcome, Status};
use crate::middleware::Gateway;
use crate::sandbox::{
    self, Credential, KeyFile, Registration, Sandbox, SandboxError, Spec, TokenSigner, Variable,
};
use crate::sandbox_id::SandboxId;
use crate::{paths, userfile};

const MAX_PEM_BYTES: u64 = 4 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// An OpenShell policy. Saving it applies its network rules to the running sandbox
    #[arg(long, value_name = "FILE", required_unless_present = "sandbox")]
    policy: Option<PathBuf>,
    /// Run the command in this embedded sandbox, which is already up, instead of a new one
    #[arg(long, value_name = "ID", conflicts_with_all = ["policy", "NewSandbox", "WarrantArgs"])]
    sandbox: Option<SandboxId>,
    #[command(flatten)]
    new: NewSandbox,
    #[command(flatten)]
    warrant: WarrantArgs,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "A new sandbox")]
struct NewSandbox {
    /// Its id in events, proofs and the trust policy [default: a random UUID]
    #[arg(long, value_name = "ID")]
    sandbox_id: Option<SandboxId>,
    /// Set a variable, or pass one on; repeatable
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    env: Vec<Variable>,
    /// A secret for the endpoints whose credential_binding names PROVIDER, from your variable NAME or from
    /// FILE. In the sandbox, NAME holds a placeholder; repeatable
    #[arg(long, value_name = "PROVIDER:NAME[=FILE]")]
    credential: Vec<String>,
    /// Let this provider's credentials be sent without TLS, to a server that is not verified; repeatable
    #[arg(long, value_name = "PROVIDER")]
    allow_http_credential: Vec<String>,
    /// Where the middleware that the policy calls NAME listens; repeatable
    #[arg(long, value_name = "NAME=URL")]
    middleware: Vec<Registration>,
    /// The secret key that signs tokens for the middleware, as an OpenShell gateway's does
    #[arg(long, value_name = "FILE", requires = "middleware")]
    gateway_key: Option<PathBuf>,
    /// The gateway id in those tokens [default: tenuo-agent]
    #[arg(long, value_name = "ID", requires = "gateway_key")]
    gateway_id: Option<String>,
    /// Certificates, in PEM, to trust for upstreams and middleware besides the host's; repeatable
    #[arg(long, value_name = "FILE")]
    ca: Vec<PathBuf>,
}

pub fn run(args: Args) -> Outcome {
    let (program, arguments) = args.command.split_first().ok_or("name a command").or_usage()?;
    let exit = match args.sandbox {
        Some(id) => {
            let found = sandbox::find(&paths::state_dir(), &id).or_unknown()?;
            let absent = || {
                format!(
                    "no embedded sandbox {id} is running, as far as this user can see; `sudo tenuo-agent fence list` shows them"
                )
            };
            sandbox::enter(&found.ok_or_else(absent).or_usage()?, program, arguments)?
        }
        None => {
            let mut spec = args.new.spec(args.policy.unwrap_or_default())?;
            let warrant = args.warrant.load(&mut spec)?;
            // Declared first, so that it stops last: the middleware finishes once its callers have gone.
            let _middleware;
            let sandbox = Sandbox::start(spec)?;
            _middleware = warrant.map(|warrant| warrant.give(&sandbox)).transpose()?;
            sandbox::enter(sandbox.running(), program, arguments)?
        }
    };
    Ok(Status::Child(exit.imitate()))
}

impl NewSandbox {
    fn spec(self, policy_file: PathBuf) -> Result<Spec, Failure> {
        let key = self.gateway_key.as_deref().map(KeyFile::open).transpose()?;
        let mut credentials: Vec<_> =
            self.credential.iter().map(|text| Credential::open(text)).collect::<Result<_, _>>()?;
        let is_unknown = |name: &&String| credentials.iter().all(|credential| credential.provider != **name);
        if let Some(name) = self.allow_http_credential.iter().find(is_unknown) {
            return Err(format!(
                "--allow-http-credential names {name:?}, and no --credential has that provider"
            ))
            .or_usage();
        }
        for credential in &mut credentials {
            credential.over_http = self.allow_http_credential.contains(&credential.provider);
        }
        Ok(Spec {
            id: self.sandbox_id.map_or_else(|| uuid::Uuid::new_v4().to_string().parse(), Ok).or_unknown()?,
            policy_file,
            workdir: std::env::current_dir().or_unknown()?,
            environment: self.env,
            credentials,
            middlewares: self.middleware,
            signer: TokenSigner {
                id: self.gateway_id.unwrap_or_else(|| Gateway::ID.into()),
                key,
                required: false,
            },
            extra_roots: self
                .ca
                .iter()
                .map(|file| certificates(file))
                .collect::<Result<Vec<_>, _>>()?
                .concat()
                .into(),
            secret_files: self.gateway_key.into_iter().collect(),
        })
    }
}

/// Only the certificates: the result is shown to the workload, and the file may hold a key too.
fn certificates(file: &std::path::Path) -> Result<String, Failure> {
    let text = userfile::read_text(file, MAX_PEM_BYTES).or_usage()?;
    let found: Vec<_> = CertificateDer::pem_slice_iter(text.as_bytes()).flatten().collect();
    if found.is_empty() {
        return Err(format!("{} holds no certificate in PEM", file.display())).or_usage();
    }
    Ok(found.iter().map(|der| pem::encode(&pem::Pem::new("CERTIFICATE", der.to_vec()))).collect())
}

impl From<SandboxError> for Failure {
    fn from(error: SandboxError) -> Self {
        let status = match error {
            SandboxError::Config(_) => Status::Usage,
            SandboxError::Host(_) => Status::Unknown,
            SandboxError::CommandNotRunnable(_) => Status::Child(126),
            SandboxError::CommandNotFound(_) => Status::Child(127),
        };
        Self::new(status, error)
    }
}
