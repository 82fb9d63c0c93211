//! Finds the event in a line of an OpenShell log. The line is not trusted: a sandbox chose parts of it.

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::event::{Event, OPENSHELL};
use super::read::Line;

pub enum Parsed {
    Event(Box<Line>),
    /// Shorthand, or any other text.
    Other,
    Damaged,
}

/// Takes a line of a JSONL file or of a supervisor's stderr, bare or as a container runtime stores it.
pub fn parse(line: &str) -> Parsed {
    let Some(json) = payload(line) else { return Parsed::Other };
    let Ok(object) = serde_json::from_str::<Map<String, Value>>(json) else { return Parsed::Damaged };
    match object.get("log") {
        _ if object.contains_key("class_uid") => {
            marked(object.into()).map_or(Parsed::Damaged, |line| Parsed::Event(line.into()))
        }
        // Docker's own files. Each level doubles the backslashes, so a line's size bounds the depth.
        Some(Value::String(inner)) => parse(inner),
        _ => Parsed::Other,
    }
}

fn payload(line: &str) -> Option<&str> {
    let line = line.trim_start_matches('\u{feff}').trim();
    if line.starts_with('{') {
        return Some(line);
    }
    let (before, json) = line.split_once("OCSF-JSON ")?;
    // A message that quotes the marker, as the shorthand of a request's URL can, is not an event.
    let mut words = before.split_whitespace();
    let is_stamp = |word: &str| word == "INFO" || chrono::DateTime::parse_from_rfc3339(word).is_ok();
    (words.next_back().is_none_or(is_stamp) && words.all(|word| !word.contains("OCSF"))).then_some(json)
}

/// Names the source, whatever the event says of itself, and puts the sandbox where our events have it.
fn marked(mut value: Value) -> Option<Line> {
    let object = value.as_object_mut()?;
    let container = object.get("container").and_then(|container| container.get("uid")).cloned();
    let mut set = |member: &str, key: &str, to: Value| {
        object.entry(member).or_insert(json!({})).as_object_mut().map(|member| member.insert(key.into(), to))
    };
    set("metadata", "log_provider", OPENSHELL.into())?;
    if let Some(uid) = container {
        set("device", "container", json!({"uid": uid}))?;
    }
    let json = value.to_string();
    // OpenShell puts any text in `ip`.
    for name in ["src_endpoint", "dst_endpoint"] {
        if let Some(endpoint) = value.get_mut(name).and_then(Value::as_object_mut)
            && endpoint.get("ip").and_then(Value::as_str).is_some_and(|ip| ip.parse::<IpAddr>().is_err())
            && let Some(text) = endpoint.remove("ip")
        {
            endpoint.entry("domain").or_insert(text);
        }
    }
    let event = Event::deserialize(value).ok()?;
    (event.time > 0 && chrono::DateTime::from_timestamp_millis(event.time).is_some())
        .then_some(Line { event, json })
}
