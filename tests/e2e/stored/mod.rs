//! What each release stored must open today. `docs/formats.md` says how a release's fixture is recorded.

mod files;
mod pins;
mod record;
mod replay;

use std::fs;
use std::path::Path;

use serde_json::Value;
use tenuo_tests::{Lab, Run, tools};

const FIXTURES: &str = "tests/fixtures/stored";
const CONFIG: &str = "[openshell]\npolicy_file = 'openshell.yaml'\n\
    [middleware]\ninsecure_dev = true\npolicy = 'trust.json'\npolicy_signing_key = 'issuer.pub'\n";
const REVOKED: &str = "tnu_wrt_0123456789abcdef0123456789abcdef";
const UPGRADE: &str = "a newer tenuo-agent";

/// Runs `test` in a copy of each release's files.
fn each_release(test: impl Fn(&Lab)) {
    let releases: Vec<_> = fs::read_dir(tools::repo(FIXTURES)).unwrap().collect();
    assert!(!releases.is_empty());
    for release in releases {
        let lab = Lab::new();
        lab.command("cp").arg("-r").arg(release.unwrap().path().join(".")).arg(".").run().ok();
        test(&lab);
    }
}

fn text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

fn json(path: impl AsRef<Path>) -> Value {
    serde_json::from_str(&text(path)).unwrap()
}

/// The one file that matches a shell's pattern.
fn only(lab: &Lab, pattern: &str) -> std::path::PathBuf {
    let found = lab.command("sh").arg("-c").arg(format!("ls {pattern}")).run().ok().stdout;
    assert_eq!(found.lines().count(), 1, "{found}");
    lab.path(found.trim())
}

#[test]
fn each_format_in_the_source_has_a_fixture_and_a_row_in_the_manual() {
    let marks = |dir: &str| {
        let mut grep = std::process::Command::new("grep");
        grep.args(["-rhoE", r"tenuo-agent\.[a-z-]+\.v[0-9]+"]).arg(tools::repo(dir)).run().ok().stdout
    };
    let (recorded, listed) = (marks(FIXTURES), marks("docs/formats.md"));
    for mark in marks("tenuo-agent/src").lines() {
        assert!(recorded.contains(mark) && listed.contains(mark), "{mark}: see docs/formats.md");
    }
}
