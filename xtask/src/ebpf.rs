//! `cargo xtask build-ebpf`: rebuilds the committed eBPF object with stable Rust.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{host, tools};

const OBJECT: &str = "tenuo-agent/src/fence/programs.o";
/// The object's bytes depend on both.
const RUST: &str = "1.100.1";
const LINKER: &str = "bpf-linker@0.13.0";

#[derive(clap::Args)]
pub struct Args {
    /// Change nothing: lint the programs, and fail if the committed object differs from their source
    #[arg(long)]
    check: bool,
}

pub fn run(sh: &Shell, args: Args) -> Result<()> {
    let version = cmd!(sh, "rustc --version").quiet().read()?;
    ensure!(
        version.split(' ').nth(1) == Some(RUST),
        "the object is built with Rust {RUST}, not {version}: run `cargo +{RUST} xtask build-ebpf`"
    );
    host::need(sh, &[("cc", "build-essential")])?;
    cargo(sh, "build")?.run()?;
    let built = sh.read_binary_file("target/ebpf-build/bpfel-unknown-none/ebpf/fence")?;
    if !args.check {
        return Ok(sh.write_file(OBJECT, built)?);
    }
    let is_same = without_crate_hash(sh, &built)? == without_crate_hash(sh, &sh.read_binary_file(OBJECT)?)?;
    ensure!(is_same, "{OBJECT} is stale: run `cargo xtask build-ebpf`");
    Ok(cargo(sh, "clippy")?.args(["--", "-D", "warnings"]).run()?)
}

/// Local symbols' names hold a hash that depends on where the standard library's source is. Nothing else does.
fn without_crate_hash(sh: &Shell, object: &[u8]) -> Result<Vec<u8>> {
    let names = object.split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok());
    let rename = |name: &str| Some(format!("--redefine-sym={name}={}", name.split_once("_5fence")?.1));
    let renames: Vec<_> = names.filter(|name| name.starts_with("_R")).filter_map(rename).collect();
    let libraries = PathBuf::from(cmd!(sh, "rustc --print target-libdir").quiet().read()?);
    let objcopy = cmd!(sh, "{libraries}/../bin/rust-objcopy {renames...} - -");
    Ok(objcopy.env("LD_LIBRARY_PATH", libraries.join("../../..")).stdin(object).output()?.stdout)
}

fn cargo<'a>(sh: &'a Shell, verb: &str) -> Result<Cmd<'a>> {
    let sysroot = PathBuf::from(cmd!(sh, "rustc --print sysroot").quiet().read()?);
    let library = sysroot.join("lib/rustlib/src/rust/library");
    if !library.exists() {
        cmd!(sh, "rustup component add rust-src").run()?;
    }
    let cargo_home = sh.var("CARGO_HOME").or_else(|_| sh.var("HOME").map(|home| home + "/.cargo"))?;
    let flags = [
        format!("-Clinker={}", linker(sh, &sysroot)?.display()),
        "-Ctarget-cpu=v3".into(),
        format!("--remap-path-prefix={}=/src", sh.current_dir().display()),
        format!("--remap-path-prefix={cargo_home}=/cargo"),
        format!("--remap-path-prefix={}=/library", library.display()),
    ];
    let command = cmd!(sh, "cargo {verb} --locked --package tenuo-ebpf --features kernel --profile ebpf")
        .args(["--target", "bpfel-unknown-none", "--target-dir", "target/ebpf-build", "-Zbuild-std=core"])
        // The BPF target has no prebuilt `core`, and building it is not stable yet.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(command)
}

/// The linker reads the compiler's bitcode, so it is built on the compiler's own LLVM, under the name that it expects.
fn linker(sh: &Shell, sysroot: &Path) -> Result<PathBuf> {
    let llvm = sh.read_dir(sysroot.join("lib"))?.into_iter().find(|file| {
        file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libLLVM.so."))
    });
    let llvm = llvm.with_context(|| format!("{} has no LLVM: use rustup's Rust", sysroot.display()))?;
    let dir = tools::cached(sh, "bpf-linker", &format!("{LINKER} {}", llvm.display()), |dir| {
        let libraries = sh.create_dir(dir.join("lib"))?;
        cmd!(sh, "ln --symbolic {llvm} {libraries}").run()?;
        cmd!(sh, "ln --symbolic {llvm} {libraries}/libLLVM.so").run()?;
        let install = cmd!(sh, "cargo install {LINKER} --locked --debug --root {dir}");
        Ok(install.env("RUSTFLAGS", "").env("LLVM_PREFIX", dir).run()?)
    })?;
    Ok(dir.join("bin/bpf-linker"))
}
