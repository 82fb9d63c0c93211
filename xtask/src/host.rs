//! The machine that a task runs on: root, system packages and builds.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

/// A command that runs as root, through `sudo` unless we are root already.
pub fn as_root<'a>(sh: &'a Shell, program: impl AsRef<OsStr>) -> Result<Cmd<'a>> {
    if cmd!(sh, "id -u").quiet().read()? == "0" {
        return Ok(sh.cmd(program.as_ref()));
    }
    ensure!(has(sh, "sudo"), "this step needs root: install sudo, or run it as root");
    Ok(cmd!(sh, "sudo --preserve-env {program}"))
}

pub fn has(sh: &Shell, program: &str) -> bool {
    let script = r#"PATH="$PATH:/usr/sbin:/sbin" command -v "$0""#;
    cmd!(sh, "sh -c {script} {program}").quiet().ignore_stdout().run().is_ok()
}

/// Installs those Debian packages whose program is missing. Each pair is a program and its package.
pub fn need(sh: &Shell, programs: &[(&str, &str)]) -> Result<()> {
    let missing = programs.iter().filter(|(program, _)| !has(sh, program));
    install(sh, &missing.map(|&(_, package)| package).collect::<Vec<_>>())
}

pub fn install(sh: &Shell, packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    ensure!(has(sh, "apt-get"), "install these packages, then try again: {}", packages.join(" "));
    as_root(sh, "apt-get")?.args(["update", "-qq"]).run()?;
    let install = as_root(sh, "apt-get")?.env("DEBIAN_FRONTEND", "noninteractive");
    Ok(install.args(["install", "-qq", "--no-install-recommends"]).args(packages).run()?)
}

/// What a build made.
pub struct Built {
    pub agent: PathBuf,
    pub tests: Vec<PathBuf>,
    pub benchmark: Option<PathBuf>,
}

/// Whether a test program is the end-to-end one, which needs root.
pub fn is_e2e(program: &Path) -> bool {
    program.file_name().unwrap_or_default().to_string_lossy().starts_with("e2e-")
}

/// Runs `cargo build` as the user.
pub fn build(sh: &Shell, flags: &[&str]) -> Result<Built> {
    need(sh, &[("cc", "build-essential")])?;
    let format = "--message-format=json-render-diagnostics";
    let messages = cmd!(sh, "cargo build --locked --workspace {flags...} {format}").read()?;
    let (mut agent, mut benchmark, mut tests) = (None, None, Vec::new());
    for line in messages.lines() {
        let message: serde_json::Value = serde_json::from_str(line)?;
        let Some(path) = message["executable"].as_str() else { continue };
        if message["target"]["kind"][0] == "bench" {
            benchmark = Some(path.into());
        } else if message["profile"]["test"] == true {
            tests.push(path.into());
        } else if message["target"]["name"] == "tenuo-agent" {
            agent = Some(path.into());
        }
    }
    tests.sort();
    Ok(Built { agent: agent.context("the build made no tenuo-agent")?, tests, benchmark })
}
