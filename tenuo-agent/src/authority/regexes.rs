//! Bounds the regexes that Tenuo compiles for a chain, since any holder can add a link to its own.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::{Regex, RegexBuilder};
use tenuo::approval_gate::ArgApprovalGate;
use tenuo::{Constraint, Warrant};

use super::policy::ANY;

const MAX_COUNT: usize = 64;
const MAX_PATTERN_BYTES: usize = 1 << 10;
const MAX_COMPILED_BYTES: usize = 256 << 10;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum RegexLimit {
    #[error("the chain counts more than {MAX_COUNT} regexes; use `pattern` or `one_of` for some")]
    Count,
    #[error(
        "a regex is over 1 KiB, or over 256 KiB once compiled; `[a-zA-Z0-9_]` is far smaller than `\\w`, \
         and `+` than a count"
    )]
    Size,
}

/// Counts the leaf's regexes, which a call compiles, and those that verifying the links compiles:
/// one for each value that a regex is held against.
pub fn check_regexes(chain: &[Warrant]) -> Result<(), RegexLimit> {
    let links: Vec<_> = chain.iter().map(slots).collect();
    let (mut count, mut patterns) = (0, BTreeSet::new());
    let mut charge = |slot: &Slot, times: usize| {
        for pattern in slot.regexes.iter().filter(|_| times > 0) {
            count += times * weight(pattern);
            if count > MAX_COUNT {
                return Err(RegexLimit::Count);
            }
            patterns.insert(pattern.clone());
        }
        Ok(())
    };
    links.last().into_iter().flatten().try_for_each(|slot| charge(slot, 1))?;
    for (parent, child) in links.iter().zip(links.iter().skip(1)) {
        // Under `Not`, it is the child's regex that is held against the parent's value.
        for (one, other) in [(parent, child), (child, parent)] {
            for slot in one.iter().filter(|slot| !slot.regexes.is_empty()) {
                charge(slot, other.iter().filter(|it| it.meets(slot)).map(|it| it.values).sum())?;
            }
        }
    }
    if patterns.iter().any(|pattern| is_too_large(pattern)) { Err(RegexLimit::Size) } else { Ok(()) }
}

/// One argument's constraint, flattened.
#[derive(Default)]
struct Slot {
    is_gate: bool,
    tool: String,
    argument: String,
    regexes: Vec<String>,
    /// How many of its parts are not regexes.
    values: usize,
}

fn slots(warrant: &Warrant) -> Vec<Slot> {
    let mut slots = Vec::new();
    let mut add = |is_gate, tool: &str, argument: &str, constraint: &Constraint| {
        let mut slot = Slot { is_gate, tool: tool.into(), argument: argument.into(), ..Slot::default() };
        slot.add(constraint);
        slots.push(slot);
    };
    let tools = warrant.payload.tools.iter().map(|(tool, set)| (tool.as_str(), set));
    for (tool, set) in tools.chain(warrant.payload.constraint_bounds.iter().map(|set| (ANY, set))) {
        set.iter().for_each(|(argument, constraint)| add(false, tool, argument, constraint));
    }
    // Gates that cannot be read compile nothing, and deny the call later.
    for (tool, gate) in warrant.approval_gate_map().ok().flatten().unwrap_or_default().iter() {
        for (argument, gate) in gate.args.iter().flatten() {
            if let ArgApprovalGate::Constraint(constraint) | ArgApprovalGate::Exempt(constraint) = gate {
                add(true, tool, argument, constraint);
            }
        }
    }
    slots
}

impl Slot {
    fn add(&mut self, constraint: &Constraint) {
        match constraint {
            Constraint::Regex(regex) => self.regexes.push(regex.pattern.clone()),
            Constraint::All(all) => all.constraints.iter().for_each(|it| self.add(it)),
            Constraint::Any(any) => any.constraints.iter().for_each(|it| self.add(it)),
            Constraint::Not(not) => self.add(&not.constraint),
            Constraint::Wildcard(_) => {}
            _ => self.values += 1,
        }
    }

    /// Whether Tenuo may compare the two, when they are in neighbouring links.
    fn meets(&self, other: &Self) -> bool {
        self.is_gate == other.is_gate
            && self.argument == other.argument
            && (self.tool == other.tool || self.tool == ANY || other.tool == ANY)
    }
}

/// Folding the case of one wide class takes as long as compiling a large regex, and leaves no trace in its size.
fn weight(pattern: &str) -> usize {
    static IGNORES_CASE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\?[msuxRU]*i[msuxRU-]*[:)]").expect("a valid regex"));
    let classes = || pattern.chars().filter(|it| matches!(it, '[' | '\\') || !it.is_ascii()).count();
    1 + if IGNORES_CASE.is_match(pattern) { classes() } else { 0 }
}

/// A regex that is not valid is left to Tenuo, which denies the calls that meet it.
fn is_too_large(pattern: &str) -> bool {
    let compile = || RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES).build();
    pattern.len() > MAX_PATTERN_BYTES || matches!(compile(), Err(regex::Error::CompiledTooBig(_)))
}
