//! `cargo xtask test`

use anyhow::{Result, ensure};
use xshell::Shell;

use crate::{dist, guest, host, tools};

/// Names the folder with OpenShell's programs, which no package provides.
const OPENSHELL: &str = "TENUO_TEST_OPENSHELL";

#[derive(clap::Args)]
pub struct Args {
    /// Also run the slow tests, which are otherwise reported as ignored
    #[arg(long)]
    full: bool,
    /// Run the tests that depend on the kernel in a QEMU guest with this one
    #[arg(long, conflicts_with = "full")]
    kernel: Option<guest::Kernel>,
    /// Bootstrap a QEMU guest that has systemd and Docker, and test the service
    #[arg(long, conflicts_with_all = ["full", "kernel", "arguments"])]
    systemd: bool,
    /// Passed on to each test program: name filters, `--nocapture` and so on
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<String>,
}

pub fn run(sh: &Shell, args: Args) -> Result<()> {
    let built = host::build(sh, &["--all-targets"])?;
    if let Some(kernel) = args.kernel {
        return guest::test(sh, kernel, &built, &args.arguments);
    }
    if args.systemd {
        return guest::systemd::test(sh, &built);
    }
    tools::install(sh, args.full)?;
    // Packaging takes a while, so it is left out where names select only other tests.
    let mut names = args.arguments.iter().filter(|word| !word.starts_with('-')).peekable();
    if args.full && (names.peek().is_none() || names.any(|name| name.contains("dist"))) {
        dist::package(sh, &built.agent, &sh.current_dir().join("target/dist-test"))?;
    }
    let lacks_openshell = args.full && sh.var_os(OPENSHELL).is_none();
    let mut failed = Vec::new();
    for program in &built.tests {
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        let command = if host::is_e2e(program) { host::as_root(sh, program)? } else { sh.cmd(program) };
        let command = command.args(args.full.then_some("--include-ignored")).args(&args.arguments);
        let command = command.args(lacks_openshell.then_some("--skip=real_openshell::"));
        if command.run().is_err() {
            failed.push(name);
        }
    }
    if lacks_openshell {
        eprintln!(
            "skipped the real_openshell tests: set {OPENSHELL} to the folder with OpenShell's programs"
        );
    }
    ensure!(failed.is_empty(), "tests failed in {}", failed.join(", "));
    Ok(())
}
