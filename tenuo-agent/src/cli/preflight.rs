//! `tenuo-agent preflight`

use super::exit::{Outcome, Status};
use super::output::Output;
use crate::preflight;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Outcome {
    let report = preflight::run();
    args.output.print(&report)?;
    Ok(status(&report))
}

pub fn status(report: &preflight::Report) -> Status {
    match report.worst() {
        preflight::Status::Unknown => Status::Unknown,
        _ => report.ready.into(),
    }
}
