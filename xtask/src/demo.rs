//! `cargo xtask demo`

use anyhow::Result;
use xshell::Shell;

use crate::host;

#[derive(clap::Args)]
pub struct Args {
    /// Passed on to `tenuo-agent demo`, such as `--keep`
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<String>,
}

pub fn run(sh: &Shell, args: Args) -> Result<()> {
    let agent = host::build(sh, &[])?.agent;
    let demo = host::as_root(sh, agent)?.arg("demo").args(args.arguments);
    let status = std::process::Command::from(demo).status()?;
    std::process::exit(status.code().unwrap_or(1));
}
