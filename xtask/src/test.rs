//! `cargo xtask test`

use anyhow::{Result, ensure};
use xshell::Shell;

use crate::{host, tools};

#[derive(clap::Args)]
pub struct Args {
    /// Also run the slow tests, which are otherwise reported as ignored
    #[arg(long)]
    full: bool,
    /// Passed on to each test program: name filters, `--nocapture` and so on
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<String>,
}

pub fn run(sh: &Shell, args: Args) -> Result<()> {
    let built = host::build(sh, &["--all-targets"])?;
    tools::install(sh, args.full)?;
    let mut failed = Vec::new();
    for program in &built.tests {
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        let command = if name.starts_with("e2e-") { host::as_root(sh, program)? } else { sh.cmd(program) };
        let command = command.args(args.full.then_some("--include-ignored")).args(&args.arguments);
        if command.run().is_err() {
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "tests failed in {}", failed.join(", "));
    Ok(())
}
