//! Faults under load, behind `cargo xtask soak`. `docs/reliability.md` says what it checks.

mod calls;
mod check;
mod faults;
mod load;
mod maps;
mod routes;
mod sandboxes;
mod services;
mod soak;
mod trust;
mod usage;

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use clap::Parser;
use tenuo_tests::Lab;
use tokio::signal::unix::{SignalKind, signal};

use check::Promise;
use faults::Fault;
use soak::Soak;

#[derive(Parser)]
#[command(bin_name = "cargo xtask soak")]
pub struct Options {
    /// Chooses the faults, their order and length, and each lane's calls
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many faults to cause, one after another
    #[arg(long, default_value_t = 200)]
    rounds: usize,
    /// Cause only these, separated by commas [default: all but the clock's]
    #[arg(long, value_delimiter = ',')]
    faults: Vec<Fault>,
    /// Then start and end sandboxes for this many minutes, in which nothing may grow
    #[arg(long, value_name = "MINUTES", default_value_t = 0)]
    churn: u64,
    /// The pause between a sandbox's calls, and between its attempts to get out
    #[arg(long, value_name = "MS", default_value_t = 100)]
    pause: u64,
    /// Kill nothing during other faults, and do not wait until every single-use call is allowed again
    #[arg(long)]
    brief: bool,
    /// Break each promise on purpose, and succeed only if the checker says so
    #[arg(long)]
    control: bool,
}

/// The run then panics at its next wait, which ends its containers and removes its files.
static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

fn main() -> ExitCode {
    let options = Options::parse();
    let lab = Lab::new();
    note_interrupts();
    let mut soak = Soak::start(&lab, &options);
    let mut samples = Vec::new();
    if options.control {
        soak.sabotage();
    } else {
        soak.faults(&options);
        samples = soak.churn(Duration::from_secs(60 * options.churn));
    }
    let (grown, broken) = (usage::growth(&samples), soak.finish(&options));
    grown.iter().for_each(|how| println!("BROKEN  nothing grows under churn: {how}"));

    for promise in Promise::ALL {
        let breaches: Vec<_> = broken.iter().filter(|(about, _)| *about == promise).collect();
        if breaches.is_empty() {
            println!("held    {promise}");
        }
        breaches.iter().take(10).for_each(|(_, how)| println!("BROKEN  {promise}: {how}"));
    }
    let is_as_expected = |promise| broken.iter().any(|(about, _)| *about == promise) == options.control;
    if !grown.is_empty() || !Promise::ALL.into_iter().all(is_as_expected) {
        return ExitCode::FAILURE;
    }
    if options.control {
        println!("The checker noticed each promise that was broken on purpose.");
    }
    ExitCode::SUCCESS
}

fn note_interrupts() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let kinds = [SignalKind::interrupt(), SignalKind::terminate()];
    let [mut interrupt, mut terminate] = runtime.block_on(async { kinds.map(|kind| signal(kind).unwrap()) });
    std::thread::spawn(move || {
        runtime.block_on(async {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        });
        IS_INTERRUPTED.store(true, Relaxed);
    });
}
