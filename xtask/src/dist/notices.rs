//! The licences of the crates in the binary, which ask to be shipped with it.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

const PREAMBLE: &str =
    "tenuo-agent is linked statically with Rust's standard library (MIT OR Apache-2.0), the GNU C Library
(LGPL-2.1-or-later; building tenuo-agent from its source links it with another) and the crates below.\n";

pub fn collect(sh: &Shell) -> Result<String> {
    let format = "{p}";
    let tree = cmd!(
        sh,
        "cargo tree --locked -p tenuo-agent -e normal,no-proc-macro --prefix none --format {format}"
    )
    .read()?;
    let linked: HashSet<_> = tree.lines().filter_map(|line| line.split(" (").next()).collect();
    let metadata =
        cmd!(sh, "cargo metadata --locked --format-version 1 --filter-platform host-tuple").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;

    // Each text is given once, under all the crates that use it.
    let mut texts = BTreeMap::<String, Vec<String>>::new();
    for package in metadata["packages"].as_array().context("cargo listed no packages")? {
        let [name, version, licence, manifest] = ["name", "version", "license", "manifest_path"]
            .map(|key| package[key].as_str().unwrap_or_default());
        if name == "tenuo-agent" || !linked.contains(format!("{name} v{version}").as_str()) {
            continue;
        }
        let mut files = sh.read_dir(Path::new(manifest).with_file_name(""))?;
        files.retain(|file| {
            let name = file.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
            file.is_file() && ["LICEN", "COPYING", "NOTICE"].iter().any(|start| name.starts_with(start))
        });
        let mut found = files.iter().map(|file| sh.read_file(file)).collect::<Result<Vec<_>, _>>()?;
        if found.is_empty() {
            found.push("These crates name their licence, and ship no text of it.\n".into());
        }
        for text in found {
            texts.entry(text).or_default().push(format!("{name} {version} ({licence})"));
        }
    }
    let rule = "=".repeat(80);
    let section =
        |(text, crates): (String, Vec<String>)| format!("\n{rule}\n{}\n{rule}\n{text}", crates.join("\n"));
    Ok(PREAMBLE.to_owned() + &texts.into_iter().map(section).collect::<String>())
}
