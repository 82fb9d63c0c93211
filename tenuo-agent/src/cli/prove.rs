//! `prove` and `verify`

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

use super::exit::{Failure, OrExit, Outcome, Status};
use super::input;
use super::output::{self, Output};
use super::run::ConfigFile;
use crate::agent::policies;
use crate::agent::status::Row;
use crate::authority::policy::PolicySource;
use crate::fence::Fences;
use crate::openshell::policy::Policy;
use crate::proof::kernel::{KernelPart, Prover};
use crate::proof::{Claims, Host, NOT_CLAIMED, NodeKey, PolicyPart, Proof, Verdict};
use crate::sandbox_id::SandboxId;
use crate::text::Printable;
use crate::{keys, paths, userfile};

/// How far ahead of ours a signer's clock may be.
const CLOCK_TOLERANCE: chrono::TimeDelta = chrono::TimeDelta::seconds(60);

#[derive(clap::Args)]
pub struct ProveArgs {
    /// The sandbox's id, or its name while the agent runs
    id: SandboxId,
    /// The sandbox's effective OpenShell policy [default: ask the `openshell` CLI]
    #[arg(long, value_name = "FILE")]
    openshell_policy: Option<PathBuf>,
    /// The sandbox's name in OpenShell, or WORKSPACE/NAME [default: the one that the agent saw]
    #[arg(long, value_name = "NAME", conflicts_with = "openshell_policy")]
    name: Option<String>,
    /// The trust policy, which says what is protected [default: the agent's; else every MCP endpoint is]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Also fail on paths to other hosts that the middleware does not see
    #[arg(long)]
    strict: bool,
    /// Write the signed proof here
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    output: Output,
}

pub fn prove(mut args: ProveArgs) -> Outcome {
    if let Some(path) = &args.out {
        let json = || serde_json::from_slice::<Value>(&userfile::read(path, Proof::MAX_BYTES).ok()?).ok();
        output::check_replaceable(path, "a proof", || json().is_some_and(|json| json["seal"].is_object()))?;
    }
    let (state_dir, host, reported) = (paths::state_dir(), Host::probe(), input::agent_status());
    args.id = input::sandbox(args.id, &reported);
    let row = reported.sandboxes.iter().find(|row| row.id == args.id);
    let kernel = kernel_part(&args.id, row)?;
    let policy = policy_part(&args, args.name.as_deref().or(row.and_then(|row| row.name.as_deref())))?;
    let proof = NodeKey::open(&state_dir).or_unknown()?.prove(Claims::new(args.id, kernel, policy, host));
    if let Some(path) = &args.out {
        userfile::replace(path, proof.to_json().as_bytes(), 0o644).or_usage()?;
        tracing::info!(
            "wrote {}; verify it with the key in {}",
            path.display(),
            state_dir.join("node.pub").display()
        );
    }
    args.output.print(&Shown(&proof))?;
    Ok(proof.claims.verdict.into())
}

fn kernel_part(id: &SandboxId, reported: Option<&Row>) -> Result<KernelPart, Failure> {
    if let Some(fences) = Fences::open_existing(&paths::pin_dir())? {
        let mut prover = Prover::default();
        let parts = fences.find(id)?.into_iter().map(|record| prover.prove_recorded(&fences, &record));
        if let Some(worst) = parts.max_by_key(|part| part.verdict) {
            return Ok(worst);
        }
    }
    Ok(match reported {
        Some(row) => {
            KernelPart::without_fence(Verdict::Open, format!("the agent knows it, as {}", row.state))
        }
        None => KernelPart::without_fence(Verdict::Open, "no sandbox of this id is fenced on this host"),
    })
}

fn policy_part(args: &ProveArgs, name: Option<&str>) -> Result<PolicyPart, Failure> {
    let config = args.config.load()?;
    let named = |path| PolicySource { allow_reusable_approvals: true, ..PolicySource::new(path) };
    let trust = args.policy.as_ref().map(named).or(config.trust().or_usage()?);
    let protected = trust
        .map(|source| source.read(true))
        .transpose()
        .or_usage()?
        .map(|trust| policies::protected(&trust, &args.id).unwrap_or_default());
    let fetched = match &args.openshell_policy {
        Some(path) => Ok((format!("the file {}", path.display()), Policy::read(path).or_usage()?.into())),
        None => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().or_unknown()?;
            runtime.block_on(policies::fetch(&config.openshell, &paths::state_dir(), &args.id, name))
        }
    };
    Ok(match fetched {
        Ok((source, policy)) => {
            PolicyPart::of(source, &policy, protected, &config.openshell.middleware_name, args.strict)
        }
        Err(why) => PolicyPart::unknown(format!("{why}; pass --openshell-policy FILE")),
    })
}

#[derive(Serialize)]
struct Shown<'a>(&'a Proof);

impl fmt::Display for Shown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seal = &self.0.seal;
        write!(f, "{}\nSigned at {} by {}", self.0.claims, seal.issued_at, const_hex::encode(seal.signer))
    }
}

#[derive(clap::Args)]
pub struct VerifyArgs {
    file: PathBuf,
    /// The node's public key, or its file (`node.pub` in the node's state folder); repeatable
    #[arg(long, value_name = "KEY", required = true)]
    key: Vec<String>,
    /// How old the proof may be
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = humantime::parse_duration)]
    max_age: Duration,
    #[command(flatten)]
    output: Output,
}

pub fn verify(args: VerifyArgs) -> Outcome {
    let keys = keys::public_arguments(&args.key).or_usage()?;
    let json = userfile::read_text(&args.file, Proof::MAX_BYTES).or_usage()?;
    let checked =
        Proof::verify(&json, Some(&keys)).map_err(|invalid| invalid.to_string()).and_then(|proof| {
            let (issued_at, now) = (proof.seal.issued_at, chrono::Utc::now());
            match (now - issued_at).to_std() {
                Ok(age) if age > args.max_age => Err(format!(
                    "it is genuine, but was made at {issued_at}; get a new one, or raise --max-age"
                )),
                _ if issued_at > now + CLOCK_TOLERANCE => {
                    Err(format!("it is dated {issued_at}, in the future; check the clocks"))
                }
                _ => Ok(proof),
            }
        });
    let status = checked.as_ref().map_or(Status::No, |proof| proof.claims.verdict.into());
    let (problem, proof) = (checked.as_ref().err().cloned(), checked.ok());
    args.output.print(&Verified { valid: proof.is_some(), problem, proof, not_claimed: NOT_CLAIMED })?;
    Ok(status)
}

#[derive(Serialize)]
struct Verified {
    valid: bool,
    problem: Option<String>,
    #[serde(flatten)]
    proof: Option<Proof>,
    not_claimed: [&'static str; NOT_CLAIMED.len()],
}

impl fmt::Display for Verified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(proof) = &self.proof else {
            return write!(f, "INVALID: {}", Printable(self.problem.as_deref().unwrap_or_default()));
        };
        write!(f, "The proof is genuine and fresh. It claims:\n\n{}\n\nIt does not claim:", Shown(proof))?;
        self.not_claimed.iter().try_for_each(|limit| write!(f, "\n  - {limit}"))
    }
}
