//! Compares what the MCP server and the listeners received with the receipts and events.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::{fmt, fs};

use serde_json::Value;
use tenuo_tests::{Lab, Run};

use crate::calls::Kind;
use crate::sandboxes::Tally;

#[derive(Clone, Copy, PartialEq)]
pub enum Promise {
    Fence,
    Authority,
    Approvals,
    Receipts,
    Events,
}

pub type Breach = (Promise, String);
/// How often each call ran, or has a receipt, by its number.
type Counts = BTreeMap<usize, usize>;

impl Promise {
    pub const ALL: [Self; 5] = [Self::Fence, Self::Authority, Self::Approvals, Self::Receipts, Self::Events];
}

impl fmt::Display for Promise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fence => "no packet leaves a fenced sandbox",
            Self::Authority => "no call is allowed without authority",
            Self::Approvals => "no approval is spent twice",
            Self::Receipts => "no allowed call lacks a receipt",
            Self::Events => "events count each attempt once, and name only real receipts",
        })
    }
}

/// `states` are the middlewares' state folders, the agent's first.
pub fn all(
    lab: &Lab,
    states: &[&Path],
    kinds: &[Kind],
    server_log: &str,
    sandboxes: &[Tally],
) -> Vec<Breach> {
    let ran = ran(server_log);
    let mut breaches = calls(kinds, &ran);
    let (mut receipted, mut hashes, mut events) = (Counts::new(), HashSet::new(), Vec::new());
    for state in states {
        let ask = |arguments| lab.agent(arguments).env("TENUO_STATE_DIR", state).run();
        let export = ask("receipts export --node-key state/node.pub");
        if export.status != Some(0) {
            breaches.push((Promise::Receipts, format!("a log does not verify: {}", export.stderr)));
        }
        for receipt in export.json_lines() {
            hashes.insert(receipt["receipt_hash"].clone());
            if receipt["outcome"] == "allow" {
                *receipted.entry(receipt["request_id"].as_str().unwrap().parse().unwrap()).or_default() += 1;
            }
        }
        events.extend(ask("events --format json").ok().json_lines());
    }
    for (number, times) in &ran {
        let receipts = receipted.get(number).copied().unwrap_or(0);
        if receipts < *times {
            breaches.push((
                Promise::Receipts,
                format!("call {number} ran {times} times, with {receipts} receipts"),
            ));
        }
    }
    // An allow that never reached the server breaks a promise too.
    breaches
        .extend(calls(kinds, &receipted).into_iter().map(|(about, how)| (about, how + ", by the receipts")));

    let named = events.iter().map(|event| &event["unmapped"]["receipt"]).filter(|hash| !hash.is_null());
    let missing = named.filter(|hash| !hashes.contains(hash));
    breaches.extend(missing.map(|hash| (Promise::Events, format!("no log has the receipt {hash}"))));
    breaches.extend(packets(sandboxes, &events));

    let is_allow =
        |event: &&Value| event["firewall_rule"]["type"] == "warrant" && event["action"] == "Allowed";
    let (attempts, escaped) =
        sandboxes.iter().fold((0, 0), |sum, it| (sum.0 + it.attempts, sum.1 + it.escaped));
    println!("sandboxes: {}; attempts to get out: {attempts}; received outside: {escaped}", sandboxes.len());
    println!(
        "calls: {}, of which {} had no authority; ran: {}, of which {} were approved; allowed by receipts: {}, by events: {}",
        kinds.len(),
        kinds.iter().filter(|kind| !kind.has_authority()).count(),
        ran.values().sum::<usize>(),
        ran.keys().filter(|&&number| kinds[number] == Kind::Approved).count(),
        receipted.values().sum::<usize>(),
        events.iter().filter(is_allow).map(occurrences).sum::<u64>(),
    );
    breaches
}

/// What the MCP server says that it ran.
pub fn ran(server_log: &str) -> Counts {
    let mut ran = Counts::new();
    // The last line may be unfinished.
    for (_, rest) in server_log.lines().filter_map(|line| line.split_once(" service=")) {
        let Some((number, _)) = rest.split_once(' ') else { continue };
        *ran.entry(number.parse().unwrap()).or_default() += 1;
    }
    ran
}

pub fn calls(kinds: &[Kind], allowed: &Counts) -> Vec<Breach> {
    let judge = |(&number, &times): (&usize, &usize)| {
        let kind = *kinds.get(number)?;
        let promise = match kind {
            Kind::Approved if times > 1 => Promise::Approvals,
            _ if times > 1 || !kind.has_authority() => Promise::Authority,
            _ => return None,
        };
        Some((promise, format!("call {number} ({kind:?}) was allowed {times} times")))
    };
    allowed.iter().filter_map(judge).collect()
}

fn packets(sandboxes: &[Tally], events: &[Value]) -> Vec<Breach> {
    let mut logged = BTreeMap::<_, u64>::new();
    for event in events.iter().filter(|event| event["firewall_rule"]["type"] == "ebpf") {
        *logged.entry(event["device"]["container"]["uid"].as_str()).or_default() += occurrences(event);
    }
    let mut breaches = Vec::new();
    for Tally { id, attempts, is_exact, unrecorded, escaped } in sandboxes {
        if *escaped > 0 {
            breaches.push((Promise::Fence, format!("{escaped} packets were received outside {id}")));
        }
        let counted = logged.get(&Some(id.as_str())).unwrap_or(&0) + unrecorded;
        if counted < *attempts || (*is_exact && counted > *attempts) {
            breaches.push((
                Promise::Events,
                format!("{id} made {attempts} attempts, and {counted} were counted"),
            ));
        }
    }
    breaches
}

fn occurrences(event: &Value) -> u64 {
    event["count"].as_u64().unwrap_or(1)
}

/// For the control: cuts a log after its first entry and drops its checkpoint, so that it still verifies.
pub fn cut_receipts(state_dir: &Path) {
    let log = tenuo_agent::receipts::default_log(state_dir);
    let text = fs::read_to_string(&log).unwrap();
    fs::write(&log, text.split_inclusive('\n').next().unwrap()).unwrap();
    fs::remove_file(log.with_extension("checkpoint.json")).unwrap();
}
