//! `cargo xtask bench`

use anyhow::{Context, Result};
use xshell::Shell;

use crate::{host, tools};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// Passed on to the benchmark: name filters, `--quick`, `--openshell DIR` and `--help`
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<String>,
}

pub fn run(sh: &Shell, args: Args) -> Result<()> {
    host::need(sh, &[("ip", "iproute2"), ("nft", "nftables")])?;
    if host::has(sh, "micromamba") {
        tools::valkey(sh)?;
    }
    let built = host::build(sh, &["--release", "--bins", "--bench", "speed"])?;
    let benchmark = built.benchmark.context("the build made no benchmark")?;
    Ok(host::as_root(sh, benchmark)?.args(args.arguments).quiet().run()?)
}
