//! All automation of this repository: `cargo xtask --help`.

mod bench;
mod debian;
mod demo;
mod dist;
mod ebpf;
mod fuzz;
mod guest;
mod host;
mod soak;
mod test;
mod tools;

use std::path::Path;

use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build in release, and measure the agent against its comparisons
    Bench(bench::Args),
    /// Rebuild the committed eBPF object
    BuildEbpf(ebpf::Args),
    /// Build the agent and run its demo
    Demo(demo::Args),
    /// Build the static binary, the .deb, the .rpm and the container image
    Dist,
    /// Fuzz the parsers and the packet logic
    Fuzz(fuzz::Args),
    /// Cause faults under load, and check that the agent keeps its promises
    Soak(soak::Args),
    /// Build and run the tests
    Test(test::Args),
}

fn main() -> anyhow::Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    sh.change_dir(sh.current_dir().canonicalize()?);
    match Task::parse() {
        Task::Bench(args) => bench::run(&sh, args),
        Task::BuildEbpf(args) => ebpf::run(&sh, args),
        Task::Demo(args) => demo::run(&sh, args),
        Task::Dist => dist::run(&sh),
        Task::Fuzz(args) => fuzz::run(&sh, args),
        Task::Soak(args) => soak::run(&sh, args),
        Task::Test(args) => test::run(&sh, args),
    }
}
