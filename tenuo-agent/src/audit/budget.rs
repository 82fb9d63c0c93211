//! Holds each sandbox to a rate of lines. Events past it are merged, and their counts stay exact.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::event::{Event, Outcome};
use super::ocsf::{FirewallRule, HttpRequest};

/// A share may write this many lines at once...
pub const BURST: u32 = 1000;
/// ...and after that one in this time.
pub const INTERVAL: Duration = Duration::from_millis(50);
/// How many merged events of a share keep their details, between two flushes.
pub const DETAILED: usize = 16;

/// Each sandbox has a share for each outcome, so that a flood of allowed calls hides no denial.
#[derive(Default)]
pub struct Budget {
    shares: HashMap<(Option<String>, Option<Outcome>), Share>,
}

pub struct Share {
    /// When the whole burst will be free again.
    rested: Instant,
    /// By what the merged events have in common.
    held: HashMap<String, Event>,
}

impl Budget {
    /// Gives the event back if it may be written now, and otherwise holds it until the next flush.
    pub fn admit(&mut self, event: Event, now: Instant) -> Option<Event> {
        let share = self.share(event.sandbox(), event.outcome(), now);
        if share.takes(now) {
            return Some(event);
        }
        share.hold(event);
        None
    }

    pub fn share(&mut self, sandbox: Option<&str>, outcome: Option<Outcome>, now: Instant) -> &mut Share {
        let key = (sandbox.map(str::to_owned), outcome);
        self.shares.entry(key).or_insert_with(|| Share { rested: now, held: HashMap::new() })
    }

    /// Gives up all that is held.
    pub fn flush(&mut self, now: Instant) -> Vec<Event> {
        let held = self.shares.values_mut().flat_map(|share| share.held.drain().map(|(_, event)| event));
        let mut events: Vec<_> = held.collect();
        events.sort_by_key(|event| event.time);
        self.shares.retain(|_, share| share.rested > now);
        events
    }

    pub fn is_idle(&self) -> bool {
        self.shares.is_empty()
    }
}

impl Share {
    /// Whether one more line may be written now, which is then counted.
    pub fn takes(&mut self, now: Instant) -> bool {
        let rested = self.rested.max(now) + INTERVAL;
        let has_room = rested - now <= INTERVAL * BURST;
        if has_room {
            self.rested = rested;
        }
        has_room
    }

    /// Holds an event of this moment, and builds it only if none like it is held. `details` must tell
    /// unlike events apart, and `reason` those that differ without their details.
    pub fn hold_unbuilt(&mut self, details: &str, reason: &str, build: impl FnOnce() -> Event) {
        let is_detailed = self.held.len() < DETAILED || self.held.contains_key(details);
        let key = if is_detailed { details } else { reason };
        let now = chrono::Utc::now().timestamp_millis();
        match self.held.get_mut(key) {
            Some(held) => merge(held, now, now, 1),
            None if is_detailed => drop(self.held.insert(key.into(), build())),
            None => drop(self.held.insert(key.into(), without_details(build()))),
        }
    }

    fn hold(&mut self, mut event: Event) {
        let mut key = likeness(&event);
        if self.held.len() >= DETAILED && !self.held.contains_key(&key) {
            event = without_details(event);
            key = likeness(&event);
        }
        let Some(held) = self.held.get_mut(&key) else {
            self.held.insert(key, event);
            return;
        };
        merge(held, event.time, event.end_time.unwrap_or(event.time), event.occurrences());
    }
}

fn merge(held: &mut Event, first: i64, last: i64, count: u64) {
    held.end_time = Some(held.end_time.unwrap_or(held.time).max(last));
    held.time = held.time.min(first);
    held.start_time = Some(held.time);
    held.count = Some(held.occurrences().saturating_add(count));
    forget_request(held);
}

/// All of an event but when it happened and what tells it from its twins.
fn likeness(event: &Event) -> String {
    let mut event = Event { time: 0, count: None, start_time: None, end_time: None, ..event.clone() };
    event.metadata.uid = None;
    if let Some(finding) = &mut event.finding_info {
        finding.uid.clear();
    }
    forget_request(&mut event);
    serde_json::to_string(&event).unwrap_or_default()
}

fn forget_request(event: &mut Event) {
    if let Some(facts) = &mut event.unmapped {
        facts.retain(|key, _| !matches!(key.as_str(), "request_id" | "receipt"));
    }
    if let Some(request) = &mut event.http_request {
        request.uid = None;
    }
}

/// Keeps only what a sandbox cannot vary at will: the class, outcome, engine and reason code.
fn without_details(mut event: Event) -> Event {
    if event.http_request.is_some() {
        (event.activity_id, event.activity_name) = (0, "Unknown".into());
        (event.type_uid, event.http_request) = (event.class_uid * 100, Some(HttpRequest::default()));
    }
    if let Some(finding) = &mut event.finding_info {
        (finding.title, finding.desc, event.remediation) = ("Many findings of one kind".into(), None, None);
    }
    let firewall_rule = event.firewall_rule.map(|rule| FirewallRule { name: "-".into(), ..rule });
    Event { actor: None, dst_endpoint: None, connection_info: None, unmapped: None, firewall_rule, ..event }
        .with_message("Events past the sandbox's share of detailed records")
        .with("details", "dropped")
}
