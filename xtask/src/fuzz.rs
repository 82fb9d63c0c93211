//! `cargo xtask fuzz`

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::host;

/// Those of `tests/src/fuzz`.
const TARGETS: [&str; 7] = ["mcp", "http", "packets", "openshell", "files", "events", "stored"];

#[derive(clap::Args)]
pub struct Args {
    /// Without one, each is run in turn
    #[arg(value_parser = TARGETS)]
    target: Option<String>,
    /// How long each target runs
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub fn run(sh: &Shell, args: Args) -> Result<()> {
    host::need(sh, &[("c++", "build-essential"), ("ip", "iproute2")])?;
    let built = host::build(sh, &["--all-targets"])?;
    cmd!(sh, "cargo build --locked --workspace --example fuzz --features libfuzzer-sys")
        .env("RUSTC_WORKSPACE_WRAPPER", sh.current_dir().join("tests/fuzz/instrument.sh"))
        .run()?;
    let fuzzer = built.agent.with_file_name("examples/fuzz");
    for name in TARGETS.into_iter().filter(|name| args.target.as_ref().is_none_or(|only| only == name)) {
        let dir = sh.create_dir(format!("target/fuzz/{name}/corpus"))?.with_file_name("");
        let _inside = sh.push_dir(&dir);
        // On a disk, the product's syncs would take most of the time.
        let settings = ["TMPDIR=/dev/shm".into(), format!("TENUO_FUZZ={name}")];
        let env = if name == "packets" { host::as_root(sh, "env")? } else { sh.cmd("env") };
        let fuzz = env.args(settings).arg(&fuzzer).arg(format!("-max_total_time={}", args.seconds));
        fuzz.args(["-dict=words", "-max_len=8192", "-timeout=60", "-print_final_stats=1", "corpus"])
            .run()
            .with_context(|| format!("the input that {name} failed on is in {}", dir.display()))?;
    }
    Ok(())
}
