//! `events` and `report`.

mod events;
mod openshell;
mod report;
mod schema;

use tenuo_agent::audit::{Activity, Event, Finding, Log, Outcome, Severity};
use tenuo_tests::{Lab, Run, tools};

fn log(lab: &Lab) -> Log {
    Log::open(&lab.state_dir())
}

fn attempt(sandbox: &str, port: u16) -> Event {
    let event = Event::new(Some(&sandbox.parse().unwrap()), Activity::Network, Outcome::Denied, "ebpf");
    event.to("192.0.2.1", Some(port)).by(7, Some(1000), "/usr/bin/curl").because("destination")
}

fn finding(sandbox: Option<&str>, severity: Severity, title: &str) -> Event {
    let finding = Finding { code: "test", severity, title: title.into(), remedy: title.into() };
    Event::finding(sandbox.map(|id| id.parse().unwrap()).as_ref(), finding)
}

/// Holds every event of the lab against the official schema, and gives how many there are.
#[track_caller]
pub fn check_schema(lab: &Lab) -> usize {
    let file = lab.write("all-events.jsonl", lab.agent("events --format json").run().ok().stdout);
    checker(lab).arg(file).run().ok().stdout.trim().parse().unwrap()
}

fn checker(lab: &Lab) -> std::process::Command {
    let mut command = lab.command(tools::python("current"));
    command.arg(tools::repo("tests/python/check_ocsf.py"));
    command
}
