//! `completions` and `man-pages`

use std::path::PathBuf;

use clap::CommandFactory;

use super::exit::{OrExit, Outcome, Status};
use super::{Cli, output};

#[derive(clap::Args)]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct ManPages {
    /// The folder to write them to, such as `/usr/local/share/man/man1`
    dir: PathBuf,
}

pub fn completions(args: Completions) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "tenuo-agent", &mut script);
    output::line(String::from_utf8_lossy(&script).trim_end())?;
    Ok(Status::Yes)
}

pub fn man_pages(args: ManPages) -> Outcome {
    let written =
        std::fs::create_dir_all(&args.dir).and_then(|()| clap_mangen::generate_to(Cli::command(), &args.dir));
    written.map_err(|error| format!("cannot write to {}: {error}", args.dir.display())).or_usage()?;
    Ok(Status::Yes)
}
