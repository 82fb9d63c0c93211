//! Finds the binary under test, and what `cargo xtask test` installed for the tests.

use std::path::{Path, PathBuf};

use crate::Run;

/// The `tenuo-agent` that was built with this test.
pub fn agent() -> PathBuf {
    built("tenuo-agent")
}

/// The workload that tests put in sandboxes: `src/bin/probe.rs`.
pub fn probe() -> PathBuf {
    built("probe")
}

/// Cargo puts programs in a folder above tests, benchmarks and examples, at a depth that it does not promise.
fn built(name: &str) -> PathBuf {
    let this = std::env::current_exe().unwrap();
    let found = this.ancestors().map(|dir| dir.join(name)).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built; run the tests with `cargo xtask test`"))
}

/// A path in the repository.
pub fn repo(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// The Python that has the packages of `tests/python/requirements-<name>.txt`.
pub fn python(name: &str) -> PathBuf {
    installed(&format!("python-{name}/bin/python"))
}

/// A path below `target/tools`.
pub fn installed(path: &str) -> PathBuf {
    existing(repo("target/tools").join(path))
}

fn existing(path: PathBuf) -> PathBuf {
    assert!(path.exists(), "{} is missing; run the tests with `cargo xtask test`", path.display());
    path
}

/// Another process does it, since a child that we fork meanwhile would keep the copy busy.
pub fn copy_program(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    std::process::Command::new("cp").args([from.as_ref(), to.as_ref()]).run().ok();
}
