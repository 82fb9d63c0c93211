//! `tenuo-agent demo`

use std::net::SocketAddr;
use std::path::PathBuf;

use nix::sys::signal::{SigSet, Signal};
use serde_json::json;

use super::exit::{OrExit, Outcome, Status};
use super::output::{self, Format, Output};
use crate::demo::probe::Probe;
use crate::demo::{self, Line, Stage};
use crate::userfile;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Args {
    /// Leave the demo up, and print commands to try
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    output: Output,
    #[command(subcommand)]
    part: Option<Part>,
}

/// The demo starts these itself.
#[derive(clap::Subcommand)]
enum Part {
    #[command(hide = true)]
    McpServer { address: SocketAddr, token_file: PathBuf },
    #[command(hide = true, subcommand)]
    Probe(Probe),
}

pub fn run(args: Args) -> Outcome {
    match args.part {
        None => play(args.keep, args.output.format),
        Some(Part::McpServer { address, token_file }) => super::block_on(async {
            let token = userfile::read_text(&token_file, 4096).or_usage()?;
            demo::server::serve(address, token.trim()).await.map(|()| Status::Yes).or_unknown()
        }),
        Some(Part::Probe(probe)) => {
            let result = probe.attempt();
            output::line(result.as_ref().map_or_else(ToString::to_string, |()| "it got through".into()))?;
            Ok(result.is_ok().into())
        }
    }
}

fn play(keep: bool, format: Format) -> Outcome {
    let stage = Stage::build().or_unknown()?;
    let mut lines: Vec<Line> = Vec::new();
    let mut show = |line: Line| {
        if format == Format::Text {
            let heading =
                lines.last().is_none_or(|last| last.chapter != line.chapter).then_some(line.chapter);
            let heading = heading.map(|chapter| format!("\n{chapter}\n")).unwrap_or_default();
            output::line(format!("{heading}{line}")).map_err(|_| "cannot print")?;
        }
        lines.push(line);
        Ok(())
    };
    demo::tell(&stage, &mut show).or_exit(Status::No)?;
    let surprises = lines.iter().filter(|line| !line.as_expected).count();
    output::line(match (format, surprises) {
        (Format::Json, _) => format!("{:#}", json!({ "as_expected": surprises == 0, "lines": lines })),
        (Format::Text, 0) => format!("\nAll {} outcomes were as expected.", lines.len()),
        (Format::Text, _) => format!("\n{surprises} of {} outcomes were NOT as expected.", lines.len()),
    })?;
    if keep {
        let ends = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
        ends.thread_block().or_unknown()?;
        eprintln!("\n{}", stage.invitation().or_unknown()?);
        ends.wait().or_unknown()?;
    }
    Ok((surprises == 0).into())
}
