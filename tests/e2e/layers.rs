//! The modules of `tenuo-agent` depend on each other in one direction, as `docs/architecture.md` lists them.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;

use tenuo_tests::{Page, tools};

#[test]
fn each_module_uses_only_lower_layers() {
    let page = Page::read("docs/architecture.md").text;
    let mut layers = HashMap::new();
    for row in page.lines().map(|row| row.split('|').map(str::trim).collect::<Vec<_>>()) {
        if let ["", layer, modules, _, ""] = row[..]
            && let Ok(layer) = layer.parse::<u8>()
        {
            layers.extend(modules.split('`').skip(1).step_by(2).map(|module| (module, layer)));
        }
    }
    let mut uses = 0;
    for entry in fs::read_dir(tools::repo("tenuo-agent/src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if matches!(module, "lib" | "main") {
            continue;
        }
        let layer = layers.get(module).unwrap_or_else(|| panic!("the table lacks {module}"));
        for used in modules_used(&path).iter().filter(|used| *used != module) {
            assert!(layers[&**used] < *layer, "{module} uses {used}, which is not below it");
            uses += 1;
        }
    }
    assert!(uses > layers.len());
}

/// What follows `crate::`, alone or in braces, outside tests.
fn modules_used(path: &Path) -> BTreeSet<String> {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|entry| modules_used(&entry.unwrap().path())).collect();
    }
    let name = path.to_str().unwrap();
    if !name.ends_with(".rs") || name.ends_with("tests.rs") {
        return BTreeSet::new();
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    let first_word =
        |path: &str| path.trim().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    paths.map(first_word).filter(|word: &String| !word.is_empty()).collect()
}
