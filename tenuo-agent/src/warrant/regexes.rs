//! What a regex costs to read, compile and match, judged from its pattern. [`super::cost`] has the unit.

use std::sync::LazyLock;

use quick_cache::sync::Cache;
use regex::Regex;
use regex_syntax::hir::{Class, Hir, HirKind, Look};

use super::cost::Cost;

pub const MAX_PATTERN_BYTES: usize = 4 << 10;

/// Building the engines for any pattern.
const BASE: u64 = 32 << 10;
/// Compiling one byte of a literal, or one range of a class.
const RANGE: u64 = 64;
/// Looking a named class up.
const NAMED_CLASS: u64 = 8 << 10;
/// Folding the case of a class that spans Unicode, which leaves no trace in its size.
const FOLD: u64 = 512 << 10;

/// What it takes to parse a pattern, known before that is done.
pub fn reading(pattern: &str) -> u64 {
    static IGNORES_CASE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\?[msuxRU]*i[msuxRU-]*[:)]").expect("a valid regex"));
    let count = |parts: &[&str]| parts.iter().map(|part| pattern.matches(part).count() as u64).sum::<u64>();
    let properties = count(&[r"\p", r"\P"]);
    let folds = || properties + count(&["["]) + 2 * count(&["&&", "--", "~~"]);
    let folds = if IGNORES_CASE.is_match(pattern) { folds() } else { 0 };
    RANGE * pattern.len() as u64 + NAMED_CLASS * (count(&["\\"]) + 8 * properties) + FOLD * folds
}

/// The caller has paid for [`reading`] it. One that is not valid is left to Tenuo, which denies its calls.
pub fn cost(pattern: &str) -> Cost {
    static KNOWN: LazyLock<Cache<String, Cost>> = LazyLock::new(|| Cache::new(1024));
    KNOWN.get(pattern).unwrap_or_else(|| {
        let mut cost = Cost { fixed: BASE + reading(pattern), per_byte: 1 };
        if let Ok(hir) = regex_syntax::parse(pattern) {
            let is_anchored = hir.properties().look_set_prefix().contains(Look::Start);
            let shape = Shape::of(&hir);
            let live = if is_anchored { shape.drifting } else { shape.states };
            cost = cost + Cost { fixed: shape.size, per_byte: live };
        }
        KNOWN.insert(pattern.into(), cost);
        cost
    })
}

/// A part of a regex, with its counts written out. At worst, a match visits each live state for each byte.
#[derive(Clone, Copy)]
struct Shape {
    size: u64,
    states: u64,
    /// The states that can be live at many offsets, even if the part starts at only one.
    drifting: u64,
    /// How many characters it matches, if always the same.
    width: Option<u64>,
}

impl Shape {
    fn of(hir: &Hir) -> Self {
        let plain =
            |ranges: usize, states, width| Self { size: RANGE * ranges as u64, states, drifting: 0, width };
        let nothing = plain(1, 0, Some(0));
        match hir.kind() {
            HirKind::Empty | HirKind::Look(_) => Self { states: 1, ..nothing },
            HirKind::Literal(literal) => {
                let chars = String::from_utf8_lossy(&literal.0).chars().count() as u64;
                plain(literal.0.len(), chars, Some(chars))
            }
            HirKind::Class(Class::Bytes(class)) => plain(class.ranges().len(), 1, Some(1)),
            HirKind::Class(Class::Unicode(class)) => {
                // In UTF-8 even one range becomes several sequences.
                plain(class.ranges().len() + if class.is_ascii() { 0 } else { 16 }, 1, Some(1))
            }
            HirKind::Capture(group) => Self { states: 1, ..nothing }.then(Self::of(&group.sub)),
            HirKind::Concat(parts) => parts.iter().map(Self::of).fold(nothing, Self::then),
            HirKind::Alternation(parts) => parts.iter().map(Self::of).reduce(Self::or).unwrap_or(nothing),
            HirKind::Repetition(count) => Self::of(&count.sub).repeated(count.min, count.max),
        }
    }

    fn then(self, next: Self) -> Self {
        let drifting = if self.width.is_some() { next.drifting } else { next.states };
        let width = self.width.zip(next.width).map(|(one, other)| one.saturating_add(other));
        Self { width, ..self.or(Self { drifting, ..next }) }
    }

    fn or(self, other: Self) -> Self {
        Self {
            size: self.size.saturating_add(other.size),
            states: self.states.saturating_add(other.states),
            drifting: self.drifting.saturating_add(other.drifting),
            width: self.width.filter(|_| self.width == other.width),
        }
    }

    fn repeated(self, min: u32, max: Option<u32>) -> Self {
        let copies = u64::from(max.unwrap_or(min).max(1));
        let states = self.states.saturating_mul(copies);
        let drifting = match (self.width, max) {
            (Some(_), Some(_)) => self.drifting.saturating_mul(copies),
            (Some(_), None) => self.drifting.saturating_mul(copies).saturating_add(self.states),
            (None, _) => states,
        };
        Self {
            size: self.size.saturating_add(RANGE).saturating_mul(copies),
            states: states.saturating_add(1),
            drifting,
            width: self.width.filter(|_| max == Some(min)).map(|width| width.saturating_mul(copies)),
        }
    }
}
