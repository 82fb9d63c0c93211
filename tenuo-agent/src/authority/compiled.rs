//! Compiled regexes. Tenuo compiles a decoded one on every match.

use tenuo::constraints::{All, Any, Constraint, ConstraintSet, Not, RegexConstraint};

use super::cache::Cache;
use crate::warrant::Cost;

/// By an estimate that errs on the high side.
const CACHE_BYTES: u64 = 64 << 20;

/// One that is not valid stays as it was decoded.
pub struct Regexes(Cache<Constraint>);

impl Regexes {
    pub fn new() -> Self {
        // So few items make one shard, in which the largest regex fits.
        Self(Cache::new(32, CACHE_BYTES))
    }

    pub fn sweep(&self) {
        self.0.sweep();
    }

    /// The same constraints with their regexes compiled, or `None` if they have none.
    pub fn compile_all(&self, constraints: &ConstraintSet) -> Option<ConstraintSet> {
        let mut compiled = None;
        for (field, constraint) in constraints.iter().filter(|(_, it)| has_regex(it)) {
            compiled.get_or_insert_with(|| constraints.clone()).insert(field, self.compile(constraint));
        }
        compiled
    }

    fn compile(&self, constraint: &Constraint) -> Constraint {
        let each = |parts: &[Constraint]| parts.iter().map(|part| self.compile(part)).collect::<Vec<_>>();
        match constraint {
            Constraint::Regex(regex) => self.0.get(&regex.pattern).unwrap_or_else(|| {
                let kept =
                    RegexConstraint::new(&regex.pattern).map_or_else(|_| constraint.clone(), Into::into);
                self.0.insert(&regex.pattern, kept.clone(), footprint(&regex.pattern, &kept));
                kept
            }),
            Constraint::All(all) => All::new(each(&all.constraints)).into(),
            Constraint::Any(any) => Any::new(each(&any.constraints)).into(),
            Constraint::Not(not) => Not::new(self.compile(&not.constraint)).into(),
            other => other.clone(),
        }
    }
}

fn has_regex(constraint: &Constraint) -> bool {
    match constraint {
        Constraint::Regex(_) => true,
        Constraint::All(All { constraints }) | Constraint::Any(Any { constraints }) => {
            constraints.iter().any(has_regex)
        }
        Constraint::Not(not) => has_regex(&not.constraint),
        _ => false,
    }
}

fn footprint(pattern: &str, regex: &Constraint) -> u64 {
    // A group or a word boundary can bring one more engine, of at most 1 MiB.
    let one_pass = if pattern.contains(['(', '\\']) { 1 << 20 } else { 0 };
    (2 * Cost::of(regex).fixed + one_pass).min(CACHE_BYTES / 2)
}
