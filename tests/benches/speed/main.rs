//! The benchmark behind `cargo xtask bench`. `docs/performance.md` says what each row means.

mod agent;
mod calls;
mod decision;
mod exec;
mod fence;
mod grpc;
mod host;
mod http;
mod logs;
mod neighbour;
mod samples;
mod shell;
mod signing;
mod stock;
mod table;
mod usage;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use tenuo_tests::Lab;

/// Each runs in a lab of its own.
type Group = fn(&Lab, &Options);

const GROUPS: [(&str, Group); 13] = [
    ("decision", decision::usual),
    ("grpc", grpc::embedded),
    ("valkey", grpc::with_valkey),
    ("unusual", decision::unusual),
    ("state", decision::large_state),
    ("bodies", decision::bodies),
    ("neighbour", neighbour::beside_hostile_input),
    ("signing", signing::proxy),
    ("fence-latency", fence::latency),
    ("fence-scale", fence::scale),
    ("host", host::many_sandboxes),
    ("exec", exec::against_openshell),
    ("logs", logs::long_logs),
];

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
pub struct Options {
    /// Run only the groups whose name contains one of these
    filters: Vec<String>,
    /// A tenth of the rounds, sandboxes and entries
    #[arg(long)]
    quick: bool,
    /// A checkout of OpenShell 0.0.x that has target/release/openshell-sandbox
    #[arg(long, value_name = "DIR")]
    openshell: Option<PathBuf>,
}

impl Options {
    pub fn scaled(&self, count: usize) -> usize {
        if self.quick { (count / 10).max(3) } else { count }
    }
}

fn main() -> ExitCode {
    match std::env::args().nth(1).as_deref() {
        Some(stock::ROLE) => stock::serve(),
        Some(http::ROLE) => http::obey(),
        _ => return measure(&Options::parse()),
    }
    ExitCode::SUCCESS
}

fn measure(options: &Options) -> ExitCode {
    let is_wanted =
        |name: &str| options.filters.is_empty() || options.filters.iter().any(|it| name.contains(it));
    let groups: Vec<_> = GROUPS.into_iter().filter(|(name, _)| is_wanted(name)).collect();
    if groups.is_empty() {
        eprintln!("no group has such a name; they are {}", GROUPS.map(|(name, _)| name).join(", "));
        return ExitCode::from(2);
    }
    tenuo_agent::sys::process::raise_descriptor_limit().unwrap();
    table::print_head();
    let mut status = ExitCode::SUCCESS;
    for (name, group) in groups {
        if std::thread::scope(|scope| scope.spawn(|| group(&Lab::new(), options)).join()).is_err() {
            table::unmeasured(name, "**failed**");
            status = ExitCode::FAILURE;
        }
    }
    status
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}
