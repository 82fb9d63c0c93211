//! Unpacks Debian 12's packages under `target/tools`, whatever the host runs, and installs nothing.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::{host, tools};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Unpacks `packages` and all that they depend on into `target/tools/<name>`.
pub fn root(sh: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
    tools::cached(sh, name, &packages.join(" "), |dir| {
        let apt = Apt::update(sh)?;
        let download = ["install", "-qq", "--download-only", "--no-install-recommends"];
        apt.command("apt-get").args(download).args(packages).run()?;
        apt.unpack(dir)
    })
}

/// Unpacks the package that `meta` stands for, without its dependencies.
pub fn behind(sh: &Shell, name: &str, meta: &str) -> Result<PathBuf> {
    tools::cached(sh, name, meta, |dir| {
        let apt = Apt::update(sh)?;
        let listed = apt.command("apt-cache").args(["depends", meta]).read()?;
        let package = listed.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        let package = package.with_context(|| format!("Debian 12 has no {meta}"))?;
        let _inside = sh.push_dir(apt.dir.path().join("archives"));
        apt.command("apt-get").args(["download", "-qq", "-oAPT::Sandbox::User=root", package]).run()?;
        apt.unpack(dir)
    })
}

/// apt with sources, lists and a cache of its own, on a system with nothing installed.
struct Apt<'a> {
    sh: &'a Shell,
    dir: xshell::TempDir,
}

impl<'a> Apt<'a> {
    fn update(sh: &'a Shell) -> Result<Self> {
        host::need(sh, &[("apt-get", "apt")])?;
        if !sh.path_exists(KEYRING) {
            host::install(sh, &["debian-archive-keyring"])?;
        }
        let apt = Self { sh, dir: sh.create_temp_dir()? };
        let sources =
            [("debian", "bookworm"), ("debian-security", "bookworm-security")].map(|(path, suite)| {
                format!("deb [arch=amd64 signed-by={KEYRING}] http://deb.debian.org/{path} {suite} main\n")
            });
        sh.write_file(apt.dir.path().join("sources.list"), sources.concat())?;
        sh.create_dir(apt.dir.path().join("lists/partial"))?;
        sh.create_dir(apt.dir.path().join("archives/partial"))?;
        apt.command("apt-get").args(["update", "-qq", "--error-on=any"]).run()?;
        Ok(apt)
    }

    fn command(&self, program: &str) -> Cmd<'a> {
        let dir = self.dir.path().display();
        let options = [
            format!("Dir::Etc::sourcelist={dir}/sources.list"),
            "Dir::Etc::sourceparts=-".into(),
            format!("Dir::State::lists={dir}/lists"),
            "Dir::State::status=/dev/null".into(),
            format!("Dir::Cache={dir}"),
            format!("Dir::Cache::archives={dir}/archives"),
            "Debug::NoLocking=1".into(),
        ];
        self.sh.cmd(program).quiet().env("LC_ALL", "C").args(options.map(|option| format!("-o{option}")))
    }

    fn unpack(&self, into: &Path) -> Result<()> {
        let files = self.sh.read_dir(self.dir.path().join("archives"))?;
        for package in files.iter().filter(|file| file.extension().is_some_and(|ending| ending == "deb")) {
            cmd!(self.sh, "dpkg-deb --extract {package} {into}").quiet().run()?;
        }
        Ok(())
    }
}
