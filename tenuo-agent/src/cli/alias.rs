//! Lets a link with the name of one of tenuo-openshell's programs stand in for that program.

use std::ffi::OsString;
use std::path::Path;

/// The command line, with the subcommand that the program's name stands for.
pub fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let name = arguments.first().and_then(|program| Path::new(program).file_name()?.to_str());
    let subcommand = match (name, arguments.get(1).and_then(|first| first.to_str())) {
        (_, Some("--version" | "-V" | "receipts")) => return arguments,
        (Some("tenuo-openshell-agent"), _) => "holder",
        (Some("tenuo-openshell-middleware"), _) => "serve",
        _ => return arguments,
    };
    arguments.insert(1, subcommand.into());
    arguments
}
