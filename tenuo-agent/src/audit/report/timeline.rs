//! Counts over time, in slots that widen as the period grows.

use std::collections::BTreeMap;
use std::time::Duration;

use maud::{Markup, html};

use super::page::{Grouped, utc};
use super::{Kind, Totals};

const MAX_SLOTS: i64 = 120;
/// Seconds. Each is a multiple of the one before, so that slots merge exactly.
const WIDTHS: [i64; 11] = [1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 12 * 3600, 86_400];
const STACKED: [Kind; 3] = [Kind::Fenced, Kind::Denied, Kind::Audited];

pub struct Timeline {
    /// Milliseconds.
    width: i64,
    slots: BTreeMap<i64, Totals>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { width: 1000, slots: BTreeMap::new() }
    }
}

impl Timeline {
    pub fn add(&mut self, time: i64, kind: Kind, count: u64) {
        self.slots.entry(time.max(0) / self.width).or_default().add(kind, count);
        while self.range().is_some_and(|(first, last)| last - first >= MAX_SLOTS) {
            let wider = WIDTHS.iter().map(|seconds| seconds * 1000).find(|&width| width > self.width);
            let factor = wider.map_or(2, |wider| wider / self.width);
            self.width *= factor;
            for (slot, totals) in std::mem::take(&mut self.slots) {
                let merged = self.slots.entry(slot / factor).or_default();
                Kind::ALL.into_iter().for_each(|kind| merged.add(kind, totals.of(kind)));
            }
        }
    }

    /// Stacked bars of attempts, with a mark over each slot that has findings.
    pub fn chart(&self) -> Markup {
        const LEFT: f64 = 70.0;
        const WIDTH: f64 = 920.0;
        const FLOOR: f64 = 190.0;
        const HEIGHT: f64 = 160.0;
        let Some((first, last)) = self.range() else { return html! {} };
        let slots = (last - first + 1).max(24);
        let step = WIDTH / slots as f64;
        let top = self.slots.values().map(Totals::attempts).max().unwrap_or(0).max(1);
        let left_of = |slot: i64| LEFT + (slot - first) as f64 * step;
        let start_of = |slot: i64| utc(slot.saturating_mul(self.width));
        // One attempt beside a flood still gets a bar that can be seen.
        let height = |count: u64| (count as f64 / top as f64 * HEIGHT).max(3.0);
        let every = humantime::format_duration(Duration::from_millis(self.width.unsigned_abs()));
        html! {
            svg viewBox="0 0 1000 215" role="img" aria-label="Attempts over time" {
                @for (value, y) in [(0, FLOOR), (top, FLOOR - HEIGHT)] {
                    line x1=(LEFT) x2=(LEFT + WIDTH) y1=(y) y2=(y) {}
                    text x=(LEFT - 8.0) y=(y + 4.0) text-anchor="end" { (Grouped(value)) }
                }
                @for (share, anchor) in [(0, "start"), (slots / 2, "middle"), (slots, "end")] {
                    text x=(format!("{:.1}", left_of(first + share))) y=(FLOOR + 18.0) text-anchor=(anchor) { (start_of(first + share)) }
                }
                @for (&slot, totals) in &self.slots {
                    @let present = || STACKED.into_iter().filter(|&kind| totals.of(kind) > 0);
                    g {
                        title {
                            (start_of(slot))
                            @for kind in Kind::ALL { "\n" (kind.label()) ": " (Grouped(totals.of(kind))) }
                        }
                        @for (index, kind) in present().enumerate() {
                            @let y = FLOOR - present().take(index + 1).map(|kind| height(totals.of(kind))).sum::<f64>();
                            rect class=(kind.class()) x=(format!("{:.1}", left_of(slot) + step * 0.1)) y=(format!("{y:.1}"))
                                width=(format!("{:.1}", step * 0.8)) height=(format!("{:.1}", height(totals.of(kind)))) {}
                        }
                        @if totals.of(Kind::Finding) > 0 {
                            circle class=(Kind::Finding.class()) cx=(format!("{:.1}", left_of(slot) + step / 2.0)) cy="10" r="4" {}
                        }
                    }
                }
            }
            p.legend {
                @for kind in STACKED.into_iter().chain([Kind::Finding]) { span { i class=(kind.class()) {} (kind.label()) } }
                span { "Each bar is " (every) "." }
            }
        }
    }

    fn range(&self) -> Option<(i64, i64)> {
        Some((*self.slots.first_key_value()?.0, *self.slots.last_key_value()?.0))
    }
}
