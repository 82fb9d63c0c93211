//! Bounds the work that a chain's constraints can cause, since any holder can add a link to its own.
//!
//! Tenuo's checks cannot be cut short, so their worst case is reckoned first. The unit is a step of
//! about 10 ns, and the same input always gets the same answer.

use std::collections::{HashMap, HashSet};
use std::ops::Add;

use tenuo::approval_gate::ArgApprovalGate;
use tenuo::constraints::ConstraintSet;
use tenuo::{ApprovalGateMap, Constraint, ConstraintValue, Warrant};

use super::{ANY, constraints_on, regexes};
use crate::mcp::Arguments;

const MAX_STEPS: u64 = 32 << 20;
/// A glob's matcher takes a frame of the stack for each.
const MAX_STARS: usize = 64;
/// For each byte of a URL, a path or a command.
const PARSING: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TooCostly {
    #[error("a regex is longer than 4 KiB, or a pattern has more than {MAX_STARS} `*`")]
    Pattern,
    #[error(
        "the chain's constraints would take too long to check; use fewer or simpler ones: \
         `[a-zA-Z0-9_]` is far smaller than `\\w`, and `+` than a count"
    )]
    Chain,
    #[error(
        "these arguments would take too long to hold against the warrant's constraints; \
         shorten them, or use fewer or simpler patterns"
    )]
    Call,
}

/// Whether a chain's links can be verified, and each of its tools called with short arguments.
pub fn check_chain(chain: &[Warrant]) -> Result<(), TooCostly> {
    let gates: Vec<_> = chain.iter().map(|link| link.approval_gate_map().ok().flatten()).collect();
    let (mut budget, mut read) = (Budget::new(TooCostly::Chain), HashSet::new());
    let mut parent = Slots::new();
    for (link, gates) in chain.iter().zip(&gates) {
        let mut child = Slots::new();
        for (place, constraint) in constraints(link, gates.as_ref()) {
            child.entry(place).or_default().add(constraint, &mut read, &mut budget)?;
        }
        for (place, slot) in &child {
            let general = (place.tool != ANY).then_some(Place { tool: ANY, ..*place });
            for above in [Some(*place), general].iter().flatten().filter_map(|place| parent.get(place)) {
                // Under `Not`, it is the child's constraint that is held against the parent's value.
                budget.spend(above.against(slot).saturating_add(slot.against(above)))?;
            }
        }
        parent = child;
    }
    let mut calls = HashMap::new();
    parent.iter().try_for_each(|(place, slot)| {
        calls.entry(place.tool).or_insert(Budget::new(TooCostly::Chain)).spend(slot.cost.fixed)
    })
}

/// Whether a call can be checked. Its chain has passed [`check_chain`].
pub fn check_call(
    leaf: &Warrant,
    gates: Option<&ApprovalGateMap>,
    tool: &str,
    arguments: &Arguments,
) -> Result<(), TooCostly> {
    let mut budget = Budget::new(TooCostly::Call);
    let granted = constraints_on(leaf, tool).into_iter().flat_map(ConstraintSet::iter);
    for (name, constraint) in granted.chain(gated(gates, tool)) {
        let bytes = arguments.get(name).map_or(0, text_bytes);
        each_part(constraint, &mut |part| budget.spend(Cost::of(part).on(1, bytes)))?;
    }
    Ok(())
}

/// What it takes to hold a constraint against one value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// For a regex, also about how many bytes each direction of it compiles to.
    pub fixed: u64,
    pub per_byte: u64,
}

impl Cost {
    /// Comparisons with listed values are left out, since the size of a chain bounds them.
    pub fn of(part: &Constraint) -> Self {
        let glob = |pattern: &str, growth: u64| {
            let retried = pattern.split_once('*').map_or(0, |(_, rest)| rest.len() as u64);
            Self { fixed: PARSING * pattern.len() as u64, per_byte: growth * (1 + retried) }
        };
        let parsed = |times: usize| Self { fixed: 0, per_byte: PARSING * times as u64 };
        let count = |list: &Option<Vec<String>>| list.as_ref().map_or(0, Vec::len);
        match part {
            Constraint::Regex(regex) => regexes::cost(&regex.pattern),
            Constraint::Pattern(pattern) => glob(&pattern.pattern, 1),
            // Escaping makes a path up to three times as long.
            Constraint::UrlPattern(url) => parsed(1) + glob(url.path_pattern.as_deref().unwrap_or(""), 3),
            Constraint::UrlSafe(url) => parsed(1 + count(&url.allow_domains) + count(&url.deny_domains)),
            Constraint::Cidr(_) | Constraint::Subpath(_) | Constraint::Shlex(_) => parsed(1),
            _ => Self::default(),
        }
    }

    fn on(self, values: u64, bytes: u64) -> u64 {
        self.fixed.saturating_mul(values).saturating_add(self.per_byte.saturating_mul(bytes))
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            fixed: self.fixed.saturating_add(other.fixed),
            per_byte: self.per_byte.saturating_add(other.per_byte),
        }
    }
}

struct Budget(u64, TooCostly);

impl Budget {
    fn new(error: TooCostly) -> Self {
        Self(MAX_STEPS, error)
    }

    fn spend(&mut self, steps: u64) -> Result<(), TooCostly> {
        self.0 = self.0.checked_sub(steps).ok_or(self.1)?;
        Ok(())
    }
}

/// Tenuo compares what neighbouring links have in the same place.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Place<'a> {
    is_gate: bool,
    tool: &'a str,
    argument: &'a str,
}

type Slots<'a> = HashMap<Place<'a>, Slot>;

/// The sums over the parts of one argument's constraint.
#[derive(Default)]
struct Slot {
    cost: Cost,
    /// How many parts are exact values, for each of which a pattern is compiled anew.
    values: u64,
    bytes: u64,
    /// Lists of domains parse a value once for each domain, and are only compared with other such lists.
    domain_cost: Cost,
    domain_bytes: u64,
}

impl Slot {
    fn add<'a>(
        &mut self,
        constraint: &'a Constraint,
        read: &mut HashSet<&'a str>,
        budget: &mut Budget,
    ) -> Result<(), TooCostly> {
        each_part(constraint, &mut |part| {
            match part {
                Constraint::Regex(it) if it.pattern.len() > regexes::MAX_PATTERN_BYTES => {
                    return Err(TooCostly::Pattern);
                }
                Constraint::Regex(it) if read.insert(&it.pattern) => {
                    budget.spend(regexes::reading(&it.pattern))?
                }
                Constraint::Pattern(tenuo::Pattern { pattern, .. })
                | Constraint::UrlPattern(tenuo::constraints::UrlPattern { pattern, .. })
                    if pattern.matches('*').count() > MAX_STARS =>
                {
                    return Err(TooCostly::Pattern);
                }
                Constraint::Exact(_) => self.values += 1,
                _ => {}
            }
            let bytes = tenuo::wire::to_vec(part).map_or(0, |encoded| encoded.len() as u64);
            // Each part meets each part of the other link, and so does each value of a list.
            self.cost = self.cost + Cost { fixed: 0, per_byte: 1 + bytes / 64 };
            if matches!(part, Constraint::UrlSafe(_)) {
                self.domain_cost = self.domain_cost + Cost::of(part);
                self.domain_bytes += bytes;
            } else {
                self.cost = self.cost + Cost::of(part);
            }
            self.bytes += bytes;
            Ok(())
        })
    }

    fn against(&self, other: &Self) -> u64 {
        let parsing = self.domain_cost.on(other.values, other.bytes - other.domain_bytes);
        self.cost.on(other.values, other.bytes).saturating_add(parsing)
    }
}

/// Gates that cannot be read cost nothing, and deny the call later.
pub(super) fn constraints<'a>(
    link: &'a Warrant,
    gates: Option<&'a ApprovalGateMap>,
) -> impl Iterator<Item = (Place<'a>, &'a Constraint)> {
    let at = |is_gate, tool| {
        move |(argument, constraint): (&'a String, _)| (Place { is_gate, tool, argument }, constraint)
    };
    let tools = link.payload.tools.iter().map(|(tool, set)| (tool.as_str(), set));
    let sets = tools.chain(link.payload.constraint_bounds.iter().map(|set| (ANY, set)));
    let gated_tools = gates.into_iter().flat_map(ApprovalGateMap::tools);
    sets.flat_map(move |(tool, set)| set.iter().map(at(false, tool)))
        .chain(gated_tools.flat_map(move |tool| gated(gates, tool).map(at(true, tool))))
}

fn gated<'a>(
    gates: Option<&'a ApprovalGateMap>,
    tool: &str,
) -> impl Iterator<Item = (&'a String, &'a Constraint)> + use<'a> {
    let arguments = gates.and_then(|gates| gates.get(tool)?.args.as_ref());
    arguments.into_iter().flatten().filter_map(|(argument, gate)| match gate {
        ArgApprovalGate::Constraint(it) | ArgApprovalGate::Exempt(it) => Some((argument, it)),
        _ => None,
    })
}

pub(super) fn each_part<'a, E>(
    constraint: &'a Constraint,
    visit: &mut impl FnMut(&'a Constraint) -> Result<(), E>,
) -> Result<(), E> {
    let parts = match constraint {
        Constraint::All(all) => &all.constraints[..],
        Constraint::Any(any) => &any.constraints[..],
        Constraint::Not(not) => std::slice::from_ref(&*not.constraint),
        part => return visit(part),
    };
    parts.iter().try_for_each(|part| each_part(part, visit))
}

fn text_bytes(value: &ConstraintValue) -> u64 {
    match value {
        ConstraintValue::String(text) => text.len() as u64,
        ConstraintValue::List(items) => items.iter().map(|item| 1 + text_bytes(item)).sum(),
        _ => 0,
    }
}
