//! The repository's Markdown pages, as something to run.

use std::fs;

use crate::{Lab, Ran, Run, tools};

pub struct Page {
    pub name: String,
    pub text: String,
}

impl Page {
    /// `name` is a path in the repository.
    pub fn read(name: &str) -> Self {
        Self { name: name.into(), text: fs::read_to_string(tools::repo(name)).unwrap() }
    }

    /// The pages at the top, and those in `docs`.
    pub fn all() -> Vec<Self> {
        let names = |dir: &'static str| {
            let entries = fs::read_dir(tools::repo(dir)).unwrap();
            entries.map(move |entry| format!("{dir}/{}", entry.unwrap().file_name().display()))
        };
        names(".")
            .chain(names("docs"))
            .filter(|name| name.ends_with(".md"))
            .map(|name| Self::read(&name))
            .collect()
    }

    /// The contents of each code block in this language.
    pub fn blocks(&self, language: &str) -> Vec<&str> {
        let blocks = self.text.split("```").skip(1).step_by(2);
        blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
    }

    /// Each `sh` block, and the commands of each `console` block, with continued lines joined.
    pub fn scripts(&self) -> Vec<String> {
        let joined = |language| self.blocks(language).into_iter().map(|block| block.replace("\\\n", " "));
        let typed = |block: String| {
            block.lines().filter_map(|line| line.trim().strip_prefix("$ ")).collect::<Vec<_>>().join("\n")
        };
        joined("sh").chain(joined("bash")).chain(joined("console").map(typed)).collect()
    }

    /// The code spans outside of blocks.
    pub fn spans(&self) -> impl Iterator<Item = &str> {
        self.text.split("```").step_by(2).flat_map(|prose| prose.split('`').skip(1).step_by(2))
    }

    /// Runs the first script that holds `text` in the lab, where every command of it must succeed.
    #[track_caller]
    pub fn follow(&self, lab: &Lab, text: &str) -> Ran {
        let script = self.scripts().into_iter().find(|script| script.contains(text));
        let script = script.unwrap_or_else(|| panic!("{} shows no {text:?}", self.name));
        let start = r#"PATH="$0:$PATH"; sudo() { "$@"; }; set -exo pipefail"#;
        let programs = tools::agent().with_file_name("");
        lab.command("bash").arg("-c").arg(format!("{start}\n{script}")).arg(programs).run().ok()
    }
}
