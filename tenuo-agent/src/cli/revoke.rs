//! `tenuo-agent revoke`

use std::fmt;
use std::num::NonZeroU64;
use std::path::PathBuf;

use serde::Serialize;
use tenuo::WarrantId;

use super::exit::{OrExit, Outcome, Status};
use super::policy::{Saved, Target, check_takes_effect};
use crate::authority::policy::edit::Editor;
use crate::keys;

#[derive(clap::Args)]
pub struct Args {
    /// The warrants' ids, as `warrant inspect` and `receipts export` show them
    #[arg(value_name = "WARRANT_ID", value_parser = warrant_id, required_unless_present = "refresh")]
    ids: Vec<WarrantId>,
    /// The secret key of the issuer at the root of their chains
    #[arg(long, value_name = "FILE")]
    issuer_key: PathBuf,
    #[command(flatten)]
    target: Target,
    /// Sign the issuer's lists anew, so that they are not stale
    #[arg(long)]
    refresh: bool,
    /// From now on, deny calls once the list is older than this
    #[arg(long, value_name = "SECS")]
    max_staleness_secs: Option<NonZeroU64>,
}

fn warrant_id(text: &str) -> Result<WarrantId, &'static str> {
    WarrantId::from_string(text.trim().to_lowercase()).or(Err("expected tnu_wrt_ and 32 hex digits"))
}

pub fn run(args: Args) -> Outcome {
    let issuer = keys::read_secret(&args.issuer_key).or_usage()?;
    let mut editor = Editor::open(&args.target.policy).or_usage()?;
    let signer =
        args.target.signer()?.or_else(|| editor.is_signed_by(&issuer.public_key()).then(|| issuer.clone()));
    check_takes_effect(&editor, signer.is_some())?;
    let list = editor.revoke(&issuer, &args.ids).or_usage()?;
    list.max_staleness_secs = args.max_staleness_secs.or(list.max_staleness_secs);
    let covered = editor.document.sandboxes.values().filter(|it| it.trusts(&issuer.public_key())).count();
    let policy = args.target.save(editor, signer.as_ref())?;
    let revoked = args.ids.iter().map(WarrantId::to_string).collect();
    args.target.output.print(&Revoked { revoked, sandboxes_covered: covered, policy })?;
    Ok(Status::Yes)
}

#[derive(Serialize)]
struct Revoked {
    revoked: Vec<String>,
    /// How many sandboxes trust the issuer, and so heed its list.
    sandboxes_covered: usize,
    #[serde(flatten)]
    policy: Saved,
}

impl fmt::Display for Revoked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for id in &self.revoked {
            writeln!(f, "revoked {id} in the {} sandbox(es) that trust this issuer", self.sandboxes_covered)?;
        }
        self.policy.fmt(f)
    }
}
