//! `cargo xtask soak`

use anyhow::Result;
use xshell::Shell;

use crate::{guest, host, tools};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// Step the clock, in a QEMU guest, instead of causing the other faults
    #[arg(long)]
    guest: bool,
    /// Passed on to the soak: `--seed`, `--rounds`, `--churn` and `--help`
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<String>,
}

pub fn run(sh: &Shell, args: Args) -> Result<()> {
    let (valkey, built) = (tools::valkey(sh)?, host::build(sh, &["--all-targets"])?);
    let soak = built.agent.with_file_name("examples/soak");
    let mut arguments: Vec<_> = args.arguments.iter().map(String::as_str).collect();
    if args.guest {
        arguments.extend(["--faults=clock-forward,clock-back", "--pause=400"]);
        return guest::soak(sh, &built, &soak, &valkey, &arguments);
    }
    host::need(sh, &[("ip", "iproute2"), ("prlimit", "util-linux")])?;
    tools::docker(sh)?;
    Ok(host::as_root(sh, soak)?.args(arguments).quiet().run()?)
}
