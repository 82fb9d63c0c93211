//! The files that are made from the program. `TENUO_UPDATE=1 cargo xtask test is_current` rewrites them.

use std::fs;

use clap::{Arg, Command, CommandFactory};
use serde_json::Value;
use tenuo_agent::cli::Cli;
use tenuo_tests::{Lab, Page, Ran, Run, tools};

const MARK: &str = "<!-- generated -->\n";

#[track_caller]
fn check_file(name: &str, wanted: &str) {
    if std::env::var_os("TENUO_UPDATE").is_some() {
        fs::write(tools::repo(name), wanted).unwrap();
    }
    let is_current = fs::read_to_string(tools::repo(name)).is_ok_and(|text| text == wanted);
    assert!(is_current, "{name} is out of date; run `TENUO_UPDATE=1 cargo xtask test is_current`");
}

#[track_caller]
fn check_page(name: &str, generated: &str) {
    check_file(name, &[Page::read(name).text.split_once(MARK).unwrap().0, MARK, generated].concat());
}

fn cell(text: &str) -> String {
    text.replace('\n', " ").replace('|', "\\|").replace('*', "\\*")
}

fn schema() -> Ran {
    Lab::new().agent("config schema").run().ok()
}

#[test]
fn the_schema_is_current() {
    check_file("policies/config.schema.json", &schema().stdout);
}

#[test]
fn the_configuration_reference_is_current() {
    let schema = schema().json();
    check_page("docs/configuration.md", &table(&schema, &schema, ""));
}

/// A table's keys, and then its own tables.
fn table(schema: &Value, node: &Value, name: &str) -> String {
    let (mut rows, mut below) = (String::new(), String::new());
    for (key, property) in node["properties"].as_object().unwrap() {
        let reference = property["$ref"].as_str().or(property["anyOf"][0]["$ref"].as_str());
        let target = reference.and_then(|it| schema.pointer(&it[1..])).unwrap_or(property);
        let about =
            cell(property["description"].as_str().or(target["description"].as_str()).unwrap_or_default());
        if target["properties"].is_object() {
            let name = format!("{name}.{key}");
            below += &format!("\n## `[{}]`\n\n{about}\n{}", &name[1..], table(schema, target, &name));
            continue;
        }
        let default = Some(&property["default"]).filter(|it| !it.is_null());
        let choices = target["oneOf"].as_array().into_iter().flatten().map(|choice| {
            format!("<br>`{}`: {}", choice["const"], cell(choice["description"].as_str().unwrap_or_default()))
        });
        let (default, choices) = (default.map(|it| format!("`{it}`")), choices.collect::<String>());
        rows += &format!("| `{key}` | {} | {about}{choices} |\n", default.unwrap_or_default());
    }
    let heading = if name.is_empty() { "\n## Top level\n" } else { "" };
    format!("{heading}\n| Key | Default | |\n|---|---|---|\n{rows}{below}")
}

#[test]
fn the_command_reference_is_current() {
    let mut cli = Cli::command();
    cli.build();
    check_page("docs/commands.md", &sections(&cli, ""));
}

fn sections(parent: &Command, above: &str) -> String {
    let mut page = String::new();
    for command in parent.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help") {
        let name = format!("{above}{}", command.get_name());
        let level = if above.is_empty() { "##" } else { "###" };
        page += &format!("\n{level} {name}\n\n{}.\n", command.get_about().unwrap());
        let is_shown = |it: &&Arg| !it.is_hide_set() && it.get_id() != "help";
        let rows: String = command.get_arguments().filter(is_shown).map(row).collect();
        if !rows.is_empty() {
            page += &format!("\n| Argument | |\n|---|---|\n{rows}");
        }
        page += &sections(command, &format!("{name} "));
    }
    page
}

fn row(argument: &Arg) -> String {
    let mut notes = vec![argument.get_help().map(ToString::to_string).unwrap_or_default()];
    notes.extend(argument.is_required_set().then(|| "[required]".into()));
    if argument.get_action().takes_values() {
        let choices: Vec<_> =
            argument.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
        notes.extend((!choices.is_empty()).then(|| format!("[{}]", choices.join(", "))));
        notes.extend(argument.get_default_values().iter().map(|it| format!("[default: {}]", it.display())));
    }
    notes.extend(argument.get_env().map(|name| format!("[env: {}]", name.display())));
    format!("| `{}` | {} |\n", cell(&argument.to_string()), cell(notes.join(" ").trim()))
}
