//! Sums events up for a security team, in memory that does not grow with their number.

mod page;
mod tally;
mod timeline;

use std::collections::BTreeMap;

use serde::Serialize;

use super::event::{Event, Outcome, cut};
use tally::Tally;
use timeline::Timeline;

/// Later sandboxes are counted together.
const MAX_SANDBOXES: usize = 20_000;

#[derive(Default)]
pub struct Report {
    pub totals: Totals,
    /// The times of the first and the last event.
    period: Option<(i64, i64)>,
    /// How many events came from OpenShell's logs.
    imported: u64,
    timeline: Timeline,
    /// Each has tallies of its own, so that one's flood cannot crowd out another's rows.
    sandboxes: BTreeMap<String, Sandbox>,
    programs: Tally<String>,
    destinations: Tally<String>,
    reasons: Tally<Reason>,
}

/// Events by kind, each merged event with its whole count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Totals {
    /// Refused by the fence.
    pub fenced: u64,
    /// Refused by a proxy, a warrant or OpenShell.
    pub denied: u64,
    pub audited: u64,
    pub allowed: u64,
    pub findings: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Fenced,
    Denied,
    Audited,
    Allowed,
    Finding,
}

#[derive(Default)]
struct Sandbox {
    totals: Totals,
    attempts: Tally<Attempt>,
    /// By severity, so that many small findings cannot crowd out a grave one.
    findings: BTreeMap<u8, Tally<Finding>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Attempt {
    program: String,
    destination: String,
    tool: Option<String>,
    reason: Reason,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Reason {
    text: String,
    /// What a code of the fence means.
    meaning: Option<String>,
    kind: Kind,
    /// Who decided.
    source: String,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Finding {
    title: String,
    remedy: String,
    is_imported: bool,
}

impl Report {
    pub fn add(&mut self, event: &Event) {
        let Some(kind) = Kind::of(event) else { return };
        let (count, last) = (event.occurrences(), event.end_time.unwrap_or(event.time));
        self.totals.add(kind, count);
        self.period =
            Some(self.period.map_or((event.time, last), |(from, to)| (from.min(event.time), to.max(last))));
        self.imported = self.imported.saturating_add(if event.is_imported() { count } else { 0 });
        self.timeline.add(event.time, kind, count);

        let mut id = cut(event.sandbox().unwrap_or("(host)"));
        if self.sandboxes.len() >= MAX_SANDBOXES && !self.sandboxes.contains_key(&id) {
            id = "(others)".into();
        }
        let sandbox = self.sandboxes.entry(id).or_default();
        sandbox.totals.add(kind, count);
        if let Some(finding) = &event.finding_info {
            let remedy = event.remediation.as_ref().map_or(String::new(), |remedy| cut(&remedy.desc));
            let finding = Finding { title: cut(&finding.title), remedy, is_imported: event.is_imported() };
            sandbox.findings.entry(event.severity_id).or_default().add(finding, event);
        } else if kind != Kind::Allowed {
            let attempt = Attempt::of(event, kind);
            self.programs.add(attempt.program.clone(), event);
            self.destinations.add(attempt.destination.clone(), event);
            self.reasons.add(attempt.reason.clone(), event);
            sandbox.attempts.add(attempt, event);
        }
    }
}

impl Attempt {
    fn of(event: &Event, kind: Kind) -> Self {
        let known = |text: Option<&str>| cut(text.unwrap_or("(unknown)"));
        let source = match event.engine() {
            _ if event.is_imported() => "OpenShell".into(),
            Some("ebpf") => "fence".into(),
            engine => known(engine),
        };
        let meaning = event.message.as_deref().filter(|_| source == "fence").map(cut);
        Self {
            program: known(event.program()),
            destination: known(event.destination().as_deref()),
            tool: event.fact("tool").map(cut),
            reason: Reason { text: known(event.reason()), meaning, kind, source },
        }
    }
}

impl Kind {
    const ALL: [Self; 5] = [Self::Fenced, Self::Denied, Self::Audited, Self::Allowed, Self::Finding];

    /// `None` for what decides nothing about traffic, such as OpenShell's notes on its configuration.
    fn of(event: &Event) -> Option<Self> {
        if event.finding_info.is_some() {
            return Some(Self::Finding);
        }
        match event.outcome()? {
            Outcome::Denied if event.engine() == Some("ebpf") && !event.is_imported() => Some(Self::Fenced),
            Outcome::Denied => Some(Self::Denied),
            Outcome::Audited => Some(Self::Audited),
            Outcome::Allowed => event.is_traffic().then_some(Self::Allowed),
        }
    }

    fn label(self) -> &'static str {
        ["Stopped by the fence", "Denied by policy", "Let through in audit mode", "Allowed", "Findings"]
            [self as usize]
    }

    fn class(self) -> &'static str {
        ["fenced", "denied", "audited", "allowed", "finding"][self as usize]
    }
}

impl Totals {
    /// All that was denied, or would have been.
    pub fn attempts(&self) -> u64 {
        self.fenced.saturating_add(self.denied).saturating_add(self.audited)
    }

    fn of(&self, kind: Kind) -> u64 {
        [self.fenced, self.denied, self.audited, self.allowed, self.findings][kind as usize]
    }

    fn add(&mut self, kind: Kind, count: u64) {
        let Self { fenced, denied, audited, allowed, findings } = self;
        let total = &mut *[fenced, denied, audited, allowed, findings][kind as usize];
        *total = total.saturating_add(count);
    }
}
