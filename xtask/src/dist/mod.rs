//! `cargo xtask dist`: everything that a release ships, in `target/dist`.

mod image;
mod notices;
mod packages;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use xshell::{Shell, cmd};

use crate::host;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const SUMMARY: &str = "Fences OpenShell sandboxes with eBPF and checks Tenuo warrants";
/// Makes an archive depend on nothing but its files' names, modes and contents.
const PLAIN_TAR: [&str; 5] = ["--sort=name", "--owner=0", "--group=0", "--numeric-owner", "--mtime=@0"];

pub fn run(sh: &Shell) -> Result<()> {
    let agent = host::build(sh, &["--release", "--bin", "tenuo-agent"])?.agent;
    let out = sh.current_dir().join("target/dist");
    package(sh, &agent, &out)?;
    print!("{}", sh.read_file(out.join("SHA256SUMS"))?);
    println!("These are in {}", out.display());
    Ok(())
}

/// Replaces the folder `out` with the packages of a built `agent`.
pub fn package(sh: &Shell, agent: &Path, out: &Path) -> Result<()> {
    host::need(sh, &[("strip", "binutils"), ("dpkg-deb", "dpkg"), ("rpmbuild", "rpm")])?;
    sh.remove_path(out)?;
    sh.create_dir(out)?;
    let work = sh.create_temp_dir()?;
    let (root, arch) = (stage(sh, agent, work.path())?, std::env::consts::ARCH);

    let name = format!("tenuo-agent-{VERSION}-{arch}-linux");
    sh.copy_file(root.join("usr/bin/tenuo-agent"), out.join(&name))?;
    cmd!(sh, "tar {PLAIN_TAR...} -czf {out}/{name}.tar.gz -C {root}/usr bin share").quiet().run()?;
    packages::rpm(sh, &root, work.path(), out)?;
    packages::deb(sh, &root, out)?;
    image::build(sh, &root, work.path(), out)?;

    let _inside = sh.push_dir(out);
    let files: Vec<_> =
        sh.read_dir(".")?.iter().filter_map(|path| Some(path.file_name()?.to_owned())).collect();
    Ok(sh.write_file("SHA256SUMS", cmd!(sh, "sha256sum {files...}").read()? + "\n")?)
}

/// Lays the files out as they are installed.
fn stage(sh: &Shell, agent: &Path, work: &Path) -> Result<PathBuf> {
    let root = work.join("root");
    let (program, share) = (sh.create_dir(root.join("usr/bin"))?.join("tenuo-agent"), root.join("usr/share"));
    cmd!(sh, "strip {agent} -o {program}").quiet().run()?;
    cmd!(sh, "{program} man-pages {share}/man/man1").quiet().run()?;
    cmd!(sh, "gzip -9nr {share}/man").quiet().run()?;
    for (shell, path) in [
        ("bash", "bash-completion/completions/tenuo-agent"),
        ("fish", "fish/vendor_completions.d/tenuo-agent.fish"),
        ("zsh", "zsh/vendor-completions/_tenuo-agent"),
    ] {
        sh.write_file(share.join(path), cmd!(sh, "{program} completions {shell}").read()? + "\n")?;
    }
    let doc = sh.create_dir(share.join("doc/tenuo-agent"))?;
    cmd!(sh, "cp -r LICENSE SECURITY.md CHANGELOG.md docs policies {doc}").quiet().run()?;
    sh.write_file(doc.join("THIRD-PARTY-NOTICES"), notices::collect(sh)?)?;
    cmd!(sh, "chmod -R u=rwX,go=rX {root}").quiet().run()?;
    Ok(root)
}

/// This machine's architecture, as Debian and container images name it.
fn debian_arch() -> Result<&'static str> {
    match std::env::consts::ARCH {
        "x86_64" => Ok("amd64"),
        "aarch64" => Ok("arm64"),
        other => bail!("there are no packages for {other}"),
    }
}
