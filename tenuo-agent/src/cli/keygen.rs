//! `keygen`

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::exit::{OrExit, Outcome, Status};
use super::output::Output;
use crate::keys::{self, Encoding};

#[derive(clap::Args)]
pub struct Args {
    /// The new file for the secret key; an existing file is never replaced
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Also write the public key to this new file
    #[arg(long, value_name = "FILE")]
    public_out: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
pub struct Generated {
    pub public_key: String,
}

impl fmt::Display for Generated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.public_key)
    }
}

pub fn run(args: Args) -> Outcome {
    let public = keys::create_secret(&args.out, Encoding::Hex).or_usage()?.public_key();
    if let Some(Err(error)) = args.public_out.map(|path| keys::create_public(&path, &public)) {
        // Nobody has seen the new key, and leaving it would make the corrected command fail.
        let _ = std::fs::remove_file(&args.out);
        return Err(error).or_usage();
    }
    args.output.print(&Generated { public_key: keys::to_hex(&public) })?;
    Ok(Status::Yes)
}
