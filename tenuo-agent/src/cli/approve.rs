//! `approve`

use std::fmt;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::termios::{FlushArg, tcflush};
use serde::Serialize;
use serde_json::{Value, json};
use tenuo::PublicKey;

use super::exit::{Failure, OrExit, Outcome, Status};
use super::input;
use super::output::Output;
use super::remote::RemoteArgs;
use crate::operator::{self, Review};
use crate::text::Printable;
use crate::{keys, userfile};

const MAX_LISTING_BYTES: u64 = 64 << 20;
/// A sandbox can find two calls whose hashes share fewer digits, and swap one for the other.
const MIN_UNSEEN_DIGITS: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// The sandbox whose call waits: an OpenShell name, or an embedded one's id
    #[arg(long, value_name = "NAME", required_unless_present = "pending")]
    sandbox: Option<String>,
    /// Read the output of `holder pending --json` from this file, and print the approval
    #[arg(long, value_name = "FILE", conflicts_with = "sandbox")]
    pending: Option<PathBuf>,
    /// The request's hash, or at least its first 8 digits (32 with --yes); needed if several calls wait
    #[arg(long, value_name = "HASH")]
    request: Option<String>,
    /// The approver's secret key
    #[arg(long, value_name = "FILE")]
    approver_key: PathBuf,
    /// A public key that the warrant's chain must start at, or its file; repeatable
    #[arg(long, value_name = "KEY", required = true, value_parser = input::public_key)]
    trusted_root: Vec<PublicKey>,
    /// How long the approval can be used: seconds, or a span like 15m
    #[arg(long, default_value = "300", value_parser = input::lifetime)]
    ttl: Duration,
    /// Sign without asking
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    remote: RemoteArgs,
}

#[derive(Serialize)]
struct Approved {
    request_hash: String,
    tool: String,
    arguments: Value,
    min_approvals: u32,
    /// Where the approval is installed, if anywhere.
    sandbox: Option<String>,
    approval: String,
}

pub fn run(args: Args) -> Outcome {
    if args.yes && args.request.as_ref().is_some_and(|hash| hash.trim().len() < MIN_UNSEEN_DIGITS) {
        return Err(format!(
            "with --yes, give at least {MIN_UNSEEN_DIGITS} digits of the request's hash; fewer could match another call"
        ))
        .or_usage();
    }
    let key = keys::read_secret(&args.approver_key).or_usage()?;
    let sandbox = args.sandbox.as_deref().map(|name| args.remote.reach(name));
    super::block_on(async {
        let records = match &sandbox {
            Some(sandbox) => sandbox.pending().await?,
            None => {
                let listing = userfile::read_text(&args.pending.unwrap_or_default(), MAX_LISTING_BYTES);
                operator::parse_listing(&listing.or_usage()?).or_usage()?
            }
        };
        let record = operator::choose(records, args.request.as_deref()).or_exit(Status::No)?;
        let review = Review::new(record, &args.trusted_root, &key).or_exit(Status::No)?;
        eprintln!("{review}");
        if !args.yes {
            confirm(&review, args.ttl)?;
        }
        let name = std::env::var("USER").unwrap_or_else(|_| "operator".into());
        let approval = review.sign(&name, args.ttl).or_exit(Status::No)?;
        if let Some(sandbox) = &sandbox {
            sandbox.install_approval(&approval).await?;
        }
        let request = review.request();
        args.output.print(&Approved {
            request_hash: const_hex::encode(request.request_hash),
            tool: request.tool.clone(),
            arguments: json!(request.args),
            min_approvals: request.min_approvals,
            sandbox: args.sandbox,
            approval,
        })?;
        Ok(Status::Yes)
    })
}

fn confirm(review: &Review<'_>, ttl: Duration) -> Result<(), Failure> {
    let stdin = io::stdin();
    if !stdin.is_terminal() {
        return Err("there is no terminal to ask on; add --yes to sign without asking").or_usage();
    }
    // Keys that were typed before the call was shown are no answer.
    tcflush(&stdin, FlushArg::TCIFLUSH).or_unknown()?;
    // A long argument can scroll the others away, so the question repeats how many there are.
    let (tool, count) = (Printable(&review.request().tool), review.request().args.len());
    let within = humantime::format_duration(ttl);
    eprint!("Allow {tool} once within {within}, with the {count} argument(s) above? [y/N] ");
    let mut answer = String::new();
    stdin.read_line(&mut answer).or_unknown()?;
    match answer.trim().to_ascii_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err("not approved").or_exit(Status::No),
    }
}

impl fmt::Display for Approved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.sandbox {
            Some(sandbox) => write!(f, "approved {} in sandbox {}", self.request_hash, Printable(sandbox)),
            None => f.write_str(&self.approval),
        }
    }
}
