//! The manual says what the program does.

mod reference;
mod walks;

use clap::Parser;
use clap::error::ErrorKind;
use tenuo_agent::cli::Cli;
use tenuo_agent::keys;
use tenuo_tests::Page;

/// The `tenuo-agent` commands in a line of shell.
fn commands(line: &str) -> Vec<Vec<String>> {
    let inner = line.split("$(").skip(1).flat_map(|rest| commands(rest.split(')').next().unwrap()));
    let words = shlex::split(line).unwrap_or_default();
    let is_operator = |word: &String| word.starts_with(['|', '&', ';', '<', '>']) || word.starts_with("2>");
    let outer = words.split(is_operator).filter_map(|words| {
        let start = words.iter().position(|word| word != "sudo" && !word.contains('='))?;
        (words[start].rsplit('/').next() == Some("tenuo-agent")).then(|| words[start..].to_vec())
    });
    outer.chain(inner).collect()
}

/// What the real parser has against a command. Prose may leave arguments out, and a placeholder has no type.
fn objection(words: &[String], is_whole: bool) -> Option<clap::Error> {
    let is_placeholder = |word: &String| word.contains(['$', '…']) || word.chars().all(char::is_uppercase);
    // The parser reads key files, which only the reader has.
    let key = keys::to_hex(&tenuo::SigningKey::generate().public_key());
    let typed =
        words.iter().filter(|word| *word != "…").map(|word| if word.ends_with(".pub") { &key } else { word });
    Cli::try_parse_from(typed).err().filter(|error| match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => false,
        ErrorKind::UnknownArgument | ErrorKind::InvalidSubcommand => true,
        ErrorKind::ValueValidation => is_whole && !words.iter().any(is_placeholder),
        _ => is_whole,
    })
}

#[test]
fn every_command_that_is_shown_parses() {
    let (mut seen, mut faults) = (0, Vec::new());
    for page in Page::all().iter().filter(|page| page.name != "docs/commands.md") {
        let scripts = page.scripts();
        let whole = scripts.iter().flat_map(|script| script.lines()).map(|line| (line, true));
        for (line, is_whole) in whole.chain(page.spans().map(|span| (span, false))) {
            for words in commands(line) {
                seen += 1;
                faults.extend(
                    objection(&words, is_whole).map(|error| format!("{}: {line}\n{error}", page.name)),
                );
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(seen > 40, "only {seen} commands were found");

    let misspelt = commands("cat x | sudo tenuo-agent events --sinse 5m > out");
    assert!(objection(&misspelt[0], true).is_some());
}
