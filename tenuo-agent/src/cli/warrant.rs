//! `warrant issue` and `warrant inspect`

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;
use tenuo::PublicKey;

use super::exit::{Failure, OrExit, Outcome, Status};
use super::grant::{IssuerArgs, mint_status};
use super::input;
use super::output::{self, Output};
use crate::text::Printable;
use crate::userfile;
use crate::warrant::{Chain, Summary};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Mint a warrant for a holder's key, and print it
    Issue(Box<IssueArgs>),
    /// Show what a warrant allows, and whether it is valid now
    Inspect(InspectArgs),
}

#[derive(clap::Args)]
pub struct IssueArgs {
    /// The holder's public key, or its file
    #[arg(long, value_name = "KEY", value_parser = input::public_key)]
    holder: PublicKey,
    #[command(flatten)]
    issuer: IssuerArgs,
    /// Write the warrant to this file, and print what it allows
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub struct InspectArgs {
    /// The warrant, its file, or - for stdin
    #[arg(allow_hyphen_values = true)]
    warrant: String,
    /// Also check that the chain starts at this public key; repeatable
    #[arg(long, value_name = "KEY", value_parser = input::public_key)]
    trusted_root: Vec<PublicKey>,
    #[command(flatten)]
    output: Output,
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::Issue(args) => issue(*args),
        Command::Inspect(args) => {
            let chain = Chain::decode(&input::token(&args.warrant).or_usage()?).or_exit(Status::No)?;
            Inspection::of(&chain, &args.trusted_root).print(args.output)
        }
    }
}

fn issue(args: IssueArgs) -> Outcome {
    let chain =
        args.issuer.load()?.issue(&args.holder).map_err(|error| Failure::new(mint_status(&error), error))?;
    let Some(path) = args.out else { return Minted::token(&chain).print(args.output) };
    output::check_replaceable(&path, "a warrant", || Chain::read(&path).is_ok())?;
    userfile::replace(&path, format!("{}\n", chain.encoded()).as_bytes(), 0o644).or_usage()?;
    Minted::stored(&chain, "file", path.display()).print(args.output)
}

/// A new warrant. As text it is the warrant alone, for a pipe, unless it has been stored somewhere.
#[derive(Serialize)]
pub struct Minted {
    #[serde(flatten)]
    place: std::collections::BTreeMap<&'static str, String>,
    #[serde(flatten)]
    summary: Summary,
    warrant: String,
}

impl Minted {
    pub fn token(chain: &Chain) -> Self {
        Self { place: [].into(), summary: Summary::of(chain), warrant: chain.encoded().into() }
    }

    pub fn stored(chain: &Chain, kind: &'static str, name: impl ToString) -> Self {
        Self { place: [(kind, name.to_string())].into(), ..Self::token(chain) }
    }

    pub fn print(&self, output: Output) -> Outcome {
        output.print(self).map(|()| Status::Yes)
    }
}

impl fmt::Display for Minted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.place.first_key_value() {
            Some((kind, name)) => write!(f, "{kind:8} {}\n{}", Printable(name), self.summary),
            None => f.write_str(&self.warrant),
        }
    }
}

/// A chain, and whether it is valid now. Revocation is not known here.
#[derive(Serialize)]
pub struct Inspection {
    valid: bool,
    /// Whether the root was held against trusted keys.
    root_checked: bool,
    problem: Option<String>,
    #[serde(flatten)]
    summary: Summary,
}

impl Inspection {
    pub fn of(chain: &Chain, roots: &[PublicKey]) -> Self {
        let verdict = if roots.is_empty() { chain.verify_links() } else { chain.verify(roots) };
        Self {
            valid: verdict.is_ok(),
            root_checked: !roots.is_empty(),
            problem: verdict.err().map(|error| error.to_string()),
            summary: Summary::of(chain),
        }
    }

    pub fn print(&self, output: Output) -> Outcome {
        output.print(self).map(|()| self.valid.into())
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\nvalid    ", self.summary)?;
        match (&self.problem, self.root_checked) {
            (Some(problem), _) => write!(f, "no: {}", Printable(problem)),
            (None, true) => f.write_str("yes, unless it is revoked"),
            (None, false) => f.write_str("yes, where its root is trusted and it is not revoked"),
        }
    }
}
