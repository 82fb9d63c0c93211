//! Installs what the tests need. Whatever can live under `target/tools` goes there.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{debian, host};

const KUBERNETES: &[&str] = &[
    "kubernetes-server=1.34.3",
    "kubernetes-node=1.34.3",
    "kubernetes-client=1.34.3",
    "kubernetes-helm=4.2.0",
    "etcd=3.4.16",
    "cni-plugins=1.3.0",
    "coredns=1.8.4",
];

/// Installs the tools of the everyday tests, and with `full` those of the slow ones.
pub fn install(sh: &Shell, full: bool) -> Result<()> {
    host::need(
        sh,
        &[("ip", "iproute2"), ("curl", "curl"), ("/usr/bin/git", "git"), ("/usr/bin/python3", "python3")],
    )?;
    for file in sh.read_dir("tests/python")? {
        let stem = file.file_stem().unwrap_or_default().to_string_lossy();
        if let Some(name) = stem.strip_prefix("requirements-") {
            python(sh, name, &file)?;
        }
    }
    if full {
        conda(sh, "kubernetes", KUBERNETES)?;
        host::need(sh, &[("nft", "nftables"), ("openssl", "openssl")])?;
        host::need(sh, &[("chromium", "chromium")])?;
        conda(sh, "javascript", &["deno=2.8.0", "nodejs=26"])?;
        crate::debian::root(sh, "prometheus", &["prometheus"])?;
        conda(sh, "podman", &["podman=5.8.2"])?;
        docker(sh)?;
        debian::root(
            sh,
            "image",
            &["coreutils", "curl", "dash", "bash", "iproute2", "nftables", "util-linux"],
        )?;
        valkey(sh)?;
    }
    Ok(())
}

pub fn docker(sh: &Shell) -> Result<PathBuf> {
    // Docker's resolver needs it inside each container's namespace.
    host::need(sh, &[("iptables", "iptables")])?;
    debian::root(sh, "docker", &["docker.io"])
}

pub fn valkey(sh: &Shell) -> Result<PathBuf> {
    conda(sh, "valkey", &["valkey-server=9.1.0"])
}

/// Makes `target/tools/<name>` with `make`, unless it was already made from the same `recipe`.
pub fn cached(
    sh: &Shell,
    name: &str,
    recipe: &str,
    make: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let dir = sh.create_dir("target/tools")?.canonicalize()?.join(name);
    let stamp = dir.join(".recipe");
    if sh.read_file(&stamp).ok().as_deref() != Some(recipe) {
        sh.remove_path(&dir)?;
        make(&dir)?;
        sh.write_file(stamp, recipe)?;
    }
    Ok(dir)
}

/// Makes the virtual environment `python-<name>` from a requirements file.
pub fn python(sh: &Shell, name: &str, requirements: &Path) -> Result<PathBuf> {
    cached(sh, &format!("python-{name}"), &sh.read_file(requirements)?, |dir| {
        if cmd!(sh, "python3 -c 'import ensurepip'").quiet().ignore_stderr().run().is_err() {
            host::install(sh, &["python3-venv"])?;
        }
        cmd!(sh, "python3 -m venv {dir}").run()?;
        Ok(cmd!(sh, "{dir}/bin/pip install --quiet --requirement {requirements}").run()?)
    })
}

/// Installs conda-forge packages into `target/tools/<name>`.
pub fn conda(sh: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
    cached(sh, name, &packages.join(" "), |dir| {
        ensure!(
            host::has(sh, "micromamba"),
            "install micromamba (https://mamba.readthedocs.io), which fetches {}",
            packages.join(" and ")
        );
        Ok(cmd!(sh, "micromamba create --quiet --yes --prefix {dir} --channel conda-forge {packages...}")
            .run()?)
    })
}
