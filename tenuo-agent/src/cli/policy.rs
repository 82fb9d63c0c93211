//! `tenuo-agent policy`

use std::fmt;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use serde::Serialize;
use tenuo::SigningKey;
use url::Url;

use super::exit::{Failure, OrExit, Outcome, Status};
use super::output::Output;
use crate::authority::policy::edit::Editor;
use crate::authority::policy::{Destination, ForwardProof, Name, PathProof, PolicyFile};
use crate::clock::unix_now;
use crate::keys;
use crate::sandbox_id::SandboxId;
use crate::warrant::ANY;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Start a policy with no sandboxes
    Init(Init),
    /// Let a sandbox use an issuer's warrants at an MCP server; what it has already stays
    Add(Box<Add>),
    /// Take a sandbox out of the policy
    Remove(Remove),
    /// Sign the policy as it is
    Sign(Sign),
    /// Say whether a policy is valid, and whether an OpenShell policy lets traffic go around it
    Check(super::policy_check::Args),
    /// The same as `keygen`
    #[command(hide = true)]
    Keygen(super::keygen::Args),
}

/// The flags of every command that changes a policy.
#[derive(clap::Args)]
pub struct Target {
    /// The trust policy
    #[arg(long, value_name = "FILE")]
    pub policy: PathBuf,
    /// Sign the new policy with this secret key
    #[arg(long, value_name = "FILE")]
    sign_with: Option<PathBuf>,
    #[command(flatten)]
    pub output: Output,
}

#[derive(clap::Args)]
struct Init {
    #[command(flatten)]
    target: Target,
    /// The longest life that any warrant may have
    #[arg(long, value_name = "SECS", default_value = "3600")]
    max_warrant_lifetime_secs: NonZeroU64,
}

#[derive(clap::Args)]
struct Add {
    #[command(flatten)]
    target: Target,
    /// The sandbox's id, not its name
    #[arg(long, value_name = "ID")]
    sandbox_id: SandboxId,
    /// An issuer's public key, or its file; repeatable
    #[arg(long, value_name = "KEY")]
    trusted_root: Vec<String>,
    /// The MCP server, such as https://mcp.example.com/mcp
    #[arg(long, value_name = "URL")]
    mcp: Url,
    /// The tools that may be called there, or * for all
    #[arg(long, value_name = "A,B", value_delimiter = ',', required = true)]
    tools: Vec<Name>,
    /// Tools whose signed calls may be repeated
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    idempotent: Vec<Name>,
    /// Whether the server gets the warrant and proof, to check them again [default: strip]
    #[arg(long, value_enum)]
    forward_proof: Option<ForwardProof>,
    /// Whether the sandbox's calls need a proof that its other paths are closed
    #[arg(long, value_enum, ignore_case = true)]
    path_proof: Option<PathProof>,
    /// The longest life that any warrant may have [default: as it is, or 3600]
    #[arg(long, value_name = "SECS")]
    max_warrant_lifetime_secs: Option<NonZeroU64>,
    /// Tools that are idempotent no longer, or * for all
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    single_use: Vec<Name>,
}

#[derive(clap::Args)]
struct Remove {
    #[command(flatten)]
    target: Target,
    /// The sandbox's id
    #[arg(long, value_name = "ID")]
    sandbox_id: SandboxId,
}

#[derive(clap::Args)]
struct Sign {
    /// The trust policy
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// The secret key; `serve` gets its public key as --policy-signing-key
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Outcome {
    match args.command {
        Command::Keygen(args) => super::keygen::run(args),
        Command::Init(args) => init(&args),
        Command::Add(args) => add(*args),
        Command::Remove(args) => remove(&args),
        Command::Sign(args) => sign(&args),
        Command::Check(args) => super::policy_check::run(&args),
    }
}

fn init(args: &Init) -> Outcome {
    let mut editor = Editor::open_or_start(&args.target.policy).or_usage()?;
    if !editor.is_new() {
        return Err(format!("{} exists; change it with `policy add`", args.target.policy.display()))
            .or_usage();
    }
    editor.document.max_warrant_lifetime_secs = args.max_warrant_lifetime_secs;
    args.target.save_and_print(editor)
}

fn add(args: Add) -> Outcome {
    let roots = keys::public_arguments(&args.trusted_root).or_usage()?;
    let destination = Destination::from_url(&args.mcp, args.tools.into_iter().collect()).or_usage()?;
    let mut editor = Editor::open_or_start(&args.target.policy).or_usage()?;
    if let Some(secs) = args.max_warrant_lifetime_secs {
        editor.document.max_warrant_lifetime_secs = secs;
    }
    let entry = editor.add(args.sandbox_id, &roots, destination);
    if entry.trusted_roots.is_empty() {
        return Err("a new sandbox needs --trusted-root").or_usage();
    }
    let is_served = |tool: &&Name| entry.destinations.iter().any(|it| it.serves(&tool.to_string()));
    if let Some(tool) = args
        .idempotent
        .iter()
        .chain(args.single_use.iter().filter(|it| it.to_string() != ANY))
        .find(|tool| !is_served(tool))
    {
        return Err(format!(
            "{tool} is not among the sandbox's tools; add it to --tools, or check the spelling"
        ))
        .or_usage();
    }
    let is_single_use = |tool: &Name| args.single_use.iter().any(|it| it == tool || it.to_string() == ANY);
    let withdraws = entry.idempotent_tools.iter().any(is_single_use)
        || (entry.path_proof, args.path_proof) == (PathProof::Exempt, Some(PathProof::Required));
    entry.idempotent_tools.retain(|tool| !is_single_use(tool));
    for tool in args.idempotent {
        if is_single_use(&tool) {
            return Err(format!("{tool} is named by both --idempotent and --single-use; choose one"))
                .or_usage();
        }
        entry.single_use_tools.remove(&tool);
        entry.idempotent_tools.insert(tool);
    }
    entry.path_proof = args.path_proof.unwrap_or(entry.path_proof);
    entry.forward_proof = args.forward_proof.unwrap_or(entry.forward_proof);
    if withdraws {
        check_takes_effect(&editor, args.target.sign_with.is_some())?;
    }
    args.target.save_and_print(editor)
}

fn remove(args: &Remove) -> Outcome {
    let mut editor = Editor::open(&args.target.policy).or_usage()?;
    if editor.document.sandboxes.remove(&args.sandbox_id).is_none() {
        return Err(format!("the policy has no sandbox {}", args.sandbox_id)).or_exit(Status::No);
    }
    check_takes_effect(&editor, args.target.sign_with.is_some())?;
    args.target.save_and_print(editor)
}

fn sign(args: &Sign) -> Outcome {
    let key = keys::read_secret(&args.key).or_usage()?;
    let file = PolicyFile::read(&args.policy).or_usage()?;
    let policy = file.policy(unix_now()).or_usage()?;
    file.sign(&key).or_usage()?;
    args.output.print(&Saved::new(&args.policy, policy.version, policy.sandboxes().len(), Some(&key)))?;
    Ok(Status::Yes)
}

/// For a change that withdraws authority, and so must not wait for a signature.
pub fn check_takes_effect(editor: &Editor, has_signer: bool) -> Result<(), Failure> {
    if editor.is_signed() && !has_signer {
        return Err("the policy is signed, and an unsigned change would withdraw nothing; add --sign-with")
            .or_usage();
    }
    Ok(())
}

impl Target {
    pub fn signer(&self) -> Result<Option<SigningKey>, Failure> {
        self.sign_with.as_deref().map(keys::read_secret).transpose().or_usage()
    }

    pub fn save(&self, editor: Editor, signer: Option<&SigningKey>) -> Result<Saved, Failure> {
        let outdates_signature = editor.is_signed() && signer.is_none();
        let document = editor.save(signer).or_usage()?;
        if outdates_signature {
            tracing::warn!(
                "the signature no longer matches, so this change has no effect until you run `policy sign`"
            );
        }
        Ok(Saved::new(&self.policy, document.version.get(), document.sandboxes.len(), signer))
    }

    fn save_and_print(&self, editor: Editor) -> Outcome {
        self.output.print(&self.save(editor, self.signer()?.as_ref())?)?;
        Ok(Status::Yes)
    }
}

#[derive(Serialize)]
pub struct Saved {
    policy: PathBuf,
    version: u64,
    sandboxes: usize,
    signed_by: Option<String>,
}

impl Saved {
    fn new(policy: &Path, version: u64, sandboxes: usize, signer: Option<&SigningKey>) -> Self {
        Self {
            policy: policy.into(),
            version,
            sandboxes,
            signed_by: signer.map(|key| keys::to_hex(&key.public_key())),
        }
    }
}

impl fmt::Display for Saved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let signed = self.signed_by.as_ref().map_or("not signed".into(), |key| format!("signed by {key}"));
        write!(
            f,
            "{}: version {}, {}, {signed}",
            self.policy.display(),
            self.version,
            sandboxes(self.sandboxes)
        )
    }
}

pub fn sandboxes(count: usize) -> String {
    format!("{count} sandbox{}", if count == 1 { "" } else { "es" })
}
