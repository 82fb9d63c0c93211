//! The report as one HTML page. It has no script and loads nothing, and its policy forbids both.

use std::cmp::Reverse;
use std::fmt;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::tally::Tally;
use super::{Kind, Reason, Report, Sandbox};
use crate::audit::Filter;
use crate::audit::event::{HOSTNAME, severity_name};
use crate::text::Printable;

/// Rows of the tables over all sandboxes, and of each sandbox's own.
const ROWS: usize = 15;
const SANDBOX_ROWS: usize = 50;
const SANDBOXES: usize = 300;
const FINDINGS: usize = 200;

impl Report {
    /// `damaged` is the number of lines that could not be read.
    pub fn html(&self, filter: &Filter, damaged: u64) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { "Sandbox audit of " (Printable(&*HOSTNAME)) }
                    style { (PreEscaped(include_str!("style.css"))) }
                }
                body {
                    (self.heading(filter, damaged))
                    @if self.period.is_some() { (self.sections()) }
                    footer {
                        "Made by tenuo-agent " (env!("CARGO_PKG_VERSION")) " at " (utc(chrono::Utc::now().timestamp_millis()))
                        ". All times are UTC. " code { "tenuo-agent events" } " lists the events themselves."
                    }
                }
            }
        };
        page.into_string()
    }

    fn heading(&self, filter: &Filter, damaged: u64) -> Markup {
        html! {
            header {
                h1 { "Sandbox audit of " (Printable(&*HOSTNAME)) }
                p {
                    @if let Some((from, to)) = self.period { "Events from " (utc(from)) " to " (utc(to)) " UTC. " }
                    @else { "There are no events. " }
                    @if let Some(id) = &filter.sandbox { "Only sandbox " code { (id) } " was selected. " }
                    @if let Some(since) = filter.since { "Only events since " (utc(since)) " were selected. " }
                    @if self.imported > 0 { (Grouped(self.imported)) " came from OpenShell's logs." }
                    @else { "None came from OpenShell's logs, which hold the attempts that it refused first." }
                }
                @if damaged > 0 { p.warning { "Damaged lines that could not be read, and are left out: " (Grouped(damaged)) "." } }
            }
            div.cards {
                @for kind in Kind::ALL {
                    div class={ "card " (kind.class()) } { b { (Grouped(self.totals.of(kind))) } (kind.label()) }
                }
            }
        }
    }

    fn sections(&self) -> Markup {
        let mut sandboxes: Vec<_> = self.sandboxes.iter().collect();
        sandboxes.sort_by_key(|(_, sandbox)| Reverse((sandbox.totals.attempts(), sandbox.totals.findings)));
        let text = |text: &String| html! { code { (Printable(text)) } };
        html! {
            section #timeline { h2 { "Timeline" } (self.timeline.chart()) }
            section #findings { h2 { "Findings" } (self.findings()) }
            section #sandboxes {
                h2 { "Attempts by sandbox" }
                @for (index, (id, sandbox)) in sandboxes.iter().take(SANDBOXES).enumerate() {
                    (sandbox.details(id, index < 3))
                }
                @if sandboxes.len() > SANDBOXES {
                    p.rest { (sandboxes.len() - SANDBOXES) " sandboxes with fewer attempts are not listed. " code { "--sandbox ID" } " selects one." }
                }
            }
            div.pair {
                section #programs { h2 { "Attempts by program" } (bars(&self.programs, text)) }
                section #destinations { h2 { "Attempts by destination" } (bars(&self.destinations, text)) }
            }
            section #reasons { h2 { "Denials by reason" } (bars(&self.reasons, Reason::shown)) }
        }
    }

    fn findings(&self) -> Markup {
        let mut rows = Vec::new();
        for (id, sandbox) in &self.sandboxes {
            for (&severity, tally) in &sandbox.findings {
                rows.extend(
                    tally.top(ROWS).0.into_iter().map(|(finding, count)| (severity, id, finding, count)),
                );
            }
        }
        rows.sort_by_key(|&(severity, _, _, count)| Reverse((severity, count.last)));
        rows.truncate(FINDINGS);
        let unlisted =
            rows.iter().fold(self.totals.findings, |rest, (.., count)| rest.saturating_sub(count.total));
        html! {
            @if rows.is_empty() { p.rest { "None." } } @else {
                table {
                    tr { th { "Severity" } th { "Finding" } th { "Sandbox" } th.number { "Count" } th { "Last seen" } }
                    @for (severity, id, finding, count) in rows {
                        tr {
                            td { span.severity.grave[severity >= 4] { (severity_name(severity)) } }
                            td {
                                (Printable(&finding.title))
                                @if finding.is_imported { " " span.source { "OpenShell" } }
                                small { (Printable(&finding.remedy)) }
                            }
                            td { code { (Printable(id)) } }
                            td.number { (Grouped(count.total)) }
                            td.time { (utc(count.last)) }
                        }
                    }
                }
                (rest(unlisted))
            }
        }
    }
}

impl Sandbox {
    fn details(&self, id: &str, is_open: bool) -> Markup {
        let (rows, others) = self.attempts.top(SANDBOX_ROWS);
        html! {
            details open[is_open && !rows.is_empty()] {
                summary {
                    code { (Printable(id)) }
                    span.legend {
                        @for kind in Kind::ALL.into_iter().filter(|&kind| self.totals.of(kind) > 0) {
                            span title=(kind.label()) { i class=(kind.class()) {} (Grouped(self.totals.of(kind))) " " (kind.class()) }
                        }
                    }
                }
                @if rows.is_empty() { p.rest { "No attempts." } } @else {
                    table {
                        tr { th { "Program" } th { "Destination" } th { "Reason" } th.number { "Count" } th { "Last seen" } }
                        @for (attempt, count) in rows {
                            tr {
                                td { code { (Printable(&attempt.program)) } }
                                td {
                                    code { (Printable(&attempt.destination)) }
                                    @if let Some(tool) = &attempt.tool { small { "tool " code { (Printable(tool)) } } }
                                }
                                td { (attempt.reason.shown()) }
                                td.number { (Grouped(count.total)) }
                                td.time { (utc(count.last)) }
                            }
                        }
                    }
                    (rest(others))
                }
            }
        }
    }
}

impl Reason {
    fn shown(&self) -> Markup {
        html! {
            i class=(self.kind.class()) title=(self.kind.label()) {}
            (Printable(&self.text)) " "
            span.source { (Printable(&self.source)) @if self.kind == Kind::Audited { ", let through" } }
            @if let Some(meaning) = &self.meaning { small { (Printable(meaning)) } }
        }
    }
}

fn bars<K: Ord>(tally: &Tally<K>, show: impl Fn(&K) -> Markup) -> Markup {
    let (rows, others) = tally.top(ROWS);
    let largest = rows.first().map_or(1, |(_, count)| count.total.max(1));
    html! {
        @if rows.is_empty() { p.rest { "None." } }
        table {
            @for (key, count) in rows {
                tr {
                    td { (show(key)) }
                    td.bar { div style={ "width:" (format!("{:.1}", count.total as f64 / largest as f64 * 100.0)) "%" } {} }
                    td.number { (Grouped(count.total)) }
                }
            }
        }
        (rest(others))
    }
}

fn rest(count: u64) -> Markup {
    html! { @if count > 0 { p.rest { (Grouped(count)) " more are not listed, and may include some of these." } } }
}

pub fn utc(milliseconds: i64) -> String {
    chrono::DateTime::from_timestamp_millis(milliseconds).unwrap_or_default().format("%F %T").to_string()
}

/// A number with its digits in threes.
pub struct Grouped(pub u64);

impl fmt::Display for Grouped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0..1000 => write!(f, "{}", self.0),
            number => write!(f, "{},{:03}", Self(number / 1000), number % 1000),
        }
    }
}
