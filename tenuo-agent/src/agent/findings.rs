//! The findings that the agent raises. `docs/agent.md` lists their codes.

use std::time::Duration;

use crate::audit::{Finding, Severity};
use crate::fence::{Fault, Unfenced};
use crate::proof::kernel::Path;
use crate::proof::{Claims, Verdict};

fn finding(code: &'static str, severity: Severity, title: String, remedy: &str) -> Finding {
    Finding { code, severity, title, remedy: remedy.into() }
}

/// `gap` is the time since the fence was last seen whole; `None` if the agent was not running.
pub fn of_faults(faults: &[Fault], is_repaired: bool, gap: Option<Duration>) -> Finding {
    let what = faults.iter().map(Fault::to_string).collect::<Vec<_>>().join("; ");
    let gap =
        gap.map_or("while the agent was down".into(), |gap| format!("for at most {} ms", gap.as_millis()));
    if !is_repaired {
        finding(
            "fence_broken",
            Severity::High,
            format!("The fence is not whole: {what}"),
            "Run `tenuo-agent prove` for the fix.",
        )
    } else if faults.iter().all(|fault| matches!(fault, Fault::Uncovered { .. })) {
        finding(
            "link_added",
            Severity::Medium,
            format!("A new link was fenced: {what}, {gap}"),
            "Find out who added it.",
        )
    } else {
        let remedy = "Find out what on the host changed the fence's programs, pins or maps.";
        finding("fence_restored", Severity::High, format!("The fence was restored: {what}, {gap}"), remedy)
    }
}

pub fn pins_restored(names: &[&str]) -> Finding {
    let title = format!("Removed pins were restored: {}", names.join(", "));
    finding("fence_restored", Severity::High, title, "Find out what on the host removed them.")
}

pub fn duplicate_id() -> Finding {
    let remedy = "Both are fenced, and their calls are denied. Stop the one that OpenShell did not start.";
    finding("duplicate_id", Severity::High, "Two running sandboxes claim this id".into(), remedy)
}

pub fn ran_unfenced(Unfenced { milliseconds, packets }: Unfenced) -> Option<Finding> {
    let title = format!(
        "The sandbox ran {milliseconds} ms before it was fenced, and its links sent {packets} packets"
    );
    (packets > 0)
        .then(|| finding("ran_unfenced", Severity::Medium, title, "Start the agent before any sandbox."))
}

pub fn runtime_lost(name: &str, why: &str) -> Finding {
    let remedy = "Fences stay up, and the agent catches up when the runtime is back.";
    finding("runtime_lost", Severity::Medium, format!("New sandboxes of {name} are not seen: {why}"), remedy)
}

pub fn middleware_ended(how: &str) -> Finding {
    let remedy = "It is started again. Calls fail until then; the agent's log says why it ended.";
    finding("middleware_ended", Severity::High, format!("The middleware ended: {how}"), remedy)
}

/// A finding for each part of a proof that has got worse, or is bad for another cause than before.
pub fn of_claims(old: Option<&Claims>, new: &Claims, is_gated: bool) -> impl Iterator<Item = Finding> {
    let mut found = Vec::new();
    for row in new.kernel.paths.iter().filter(|row| row.verdict == Verdict::Open) {
        let was_open =
            |old: &Claims| old.kernel.paths.iter().any(|it| (it.path, it.verdict) == (row.path, row.verdict));
        let code =
            if row.path == Path::Fence && new.kernel.fence.is_none() { "unfenced" } else { "path_open" };
        if !old.is_some_and(was_open) {
            let title = format!("A path is open: {}", row.evidence);
            found.push(finding(code, Severity::High, title, row.fix.as_deref().unwrap_or_default()));
        }
    }
    if is_gated && old.is_none_or(|old| old.policy.verdict != new.policy.verdict) {
        let first = new.policy.audit.as_ref().and_then(|audit| audit.findings.first());
        let (what, fix) = first.map_or((&new.policy.source, "Set [openshell] in the configuration."), |it| {
            (&it.message, &it.fix)
        });
        found.extend(match new.policy.verdict {
            Verdict::Closed => None,
            Verdict::Unknown => Some(finding(
                "policy_unknown",
                Severity::Medium,
                format!("OpenShell's policy is not proven: {what}"),
                fix,
            )),
            Verdict::Open => Some(finding(
                "policy_open",
                Severity::High,
                format!("OpenShell's policy avoids the middleware: {what}"),
                fix,
            )),
        });
    }
    found.into_iter()
}
