//! How much memory a decoded warrant takes, erring on the high side.

use tenuo::{Constraint, ConstraintValue, Warrant};

use super::cost::{constraints, each_part};

/// An ordered map takes a whole node, however few members it has.
const MAP_BYTES: usize = 768;

pub fn footprint(link: &Warrant) -> usize {
    // Past its keys and times, a byte of a warrant can decode to a 32-byte value, and a tool to a tree node.
    let mut bytes = 32 * link.payload_bytes.len().saturating_sub(128) + 2048 * (1 + link.payload.tools.len());
    let gates = link.approval_gate_map().ok().flatten();
    for (_, constraint) in constraints(link, gates.as_ref()) {
        let Ok(()) = each_part::<!>(constraint, &mut |part| {
            bytes += 2 * size_of::<Constraint>() + values(part).iter().map(containers).sum::<usize>();
            Ok(())
        });
    }
    bytes
}

fn values(part: &Constraint) -> &[ConstraintValue] {
    match part {
        Constraint::Exact(it) => std::slice::from_ref(&it.value),
        Constraint::OneOf(it) => &it.values,
        Constraint::NotOneOf(it) => &it.excluded,
        Constraint::Contains(it) => &it.required,
        Constraint::Subset(it) => &it.allowed,
        _ => &[],
    }
}

fn containers(value: &ConstraintValue) -> usize {
    match value {
        ConstraintValue::List(items) => 32 + items.iter().map(containers).sum::<usize>(),
        ConstraintValue::Object(members) => MAP_BYTES + members.values().map(containers).sum::<usize>(),
        _ => 0,
    }
}
