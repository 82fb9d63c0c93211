//! The middleware's decisions as events.

use std::io;
use std::time::{Duration, Instant};

use super::batches::Batches;
use super::event::{Activity, Event, Outcome};
use crate::authority::Decision;
use crate::sandbox_id::SandboxId;

/// Events gather for this long, since waking a thread for each would cost as much as its decision.
const GATHER: Duration = Duration::from_millis(20);

/// Hands events on in batches. A decision past its sandbox's budget is counted, and no event is built.
///
/// Dropping it waits until all are handed on.
pub struct Decisions(Batches);

impl Decisions {
    pub fn start(mut sink: impl FnMut(Event) + Send + 'static) -> io::Result<Self> {
        Batches::start("decisions", GATHER, move |batch| batch.into_iter().for_each(&mut sink)).map(Self)
    }

    pub fn note(&self, decision: &Decision) {
        let (mut budget, now) = (self.0.budget(), Instant::now());
        let share =
            budget.share(decision.sandbox.as_ref().map(SandboxId::as_str), Some(outcome(decision)), now);
        if !share.takes(now) {
            let reason = decision.denial().map_or("", |denial| denial.reason.as_str());
            return share.hold_unbuilt(&details(decision), reason, || decided(decision));
        }
        drop(budget);
        self.0.send(decided(decision));
    }
}

/// All that `decided` shows of a decision, but for its request and receipt.
fn details(decision: &Decision) -> String {
    let Decision { http_method, host, port, path, method, tool, warrant_id, outcome, .. } = decision;
    let proof = decision.passage.label();
    format!("{:?}", (http_method, host, port, path, method, tool, warrant_id, outcome, proof))
}

fn outcome(decision: &Decision) -> Outcome {
    if decision.denial().is_some() { Outcome::Denied } else { Outcome::Allowed }
}

pub fn decided(decision: &Decision) -> Event {
    // OpenShell's word on the scheme is wrong for plain tunnels, so none is claimed.
    let activity = Activity::Http { method: &decision.http_method, scheme: "mcp", path: &decision.path };
    let mut event = Event::new(decision.sandbox.as_ref(), activity, outcome(decision), "warrant")
        .to(&decision.host, decision.port.try_into().ok())
        .under(crate::openshell::MIDDLEWARE_NAME);
    if let Some(denial) = decision.denial() {
        event = event.because(denial.reason.as_str()).with_message(&denial.detail);
    }
    if let Some(request) = &mut event.http_request {
        request.uid = Some(decision.request_id.clone());
    }
    let (receipt, proof) = (decision.receipt.map(const_hex::encode), decision.passage.label());
    let facts = [
        ("method", &decision.method),
        ("tool", &decision.tool),
        ("warrant_id", &decision.warrant_id),
        ("receipt", &receipt),
        ("proof", &proof),
    ];
    facts.into_iter().fold(event, |event, (key, value)| match value {
        Some(value) => event.with(key, value),
        None => event,
    })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::super::budget::{BURST, DETAILED};
    use super::*;
    use crate::authority::{self, Denial};

    #[test]
    fn a_flood_is_counted_exactly_under_the_right_tool_and_outcome() {
        let (sink, events) = mpsc::channel();
        let decisions = Decisions::start(move |event| sink.send(event).unwrap()).unwrap();
        let call = |tool: String, outcome| Decision {
            tool: Some(tool),
            outcome,
            ..Decision::begin(&authority::Request { sandbox_id: "box", ..<_>::default() }, <_>::default(), 0)
        };
        let flood = 10 * u64::from(BURST);
        for number in 0..flood {
            decisions.note(&call(format!("tool{}", number % 2), authority::Outcome::Allowed));
            decisions.note(&call(format!("tool{number}"), authority::Outcome::Denied(Denial::invalid("no"))));
        }
        drop(decisions);
        let events: Vec<Event> = events.iter().collect();
        let total = |is_it: &dyn Fn(&&Event) -> bool| {
            events.iter().filter(is_it).map(Event::occurrences).sum::<u64>()
        };
        assert_eq!(
            total(&|it| it.outcome() == Some(Outcome::Allowed) && it.fact("tool") == Some("tool1")),
            flood / 2
        );
        assert_eq!(total(&|it| it.outcome() == Some(Outcome::Allowed)), flood);
        assert_eq!(total(&|it| it.reason() == Some("tenuo_invalid_request")), flood);
        assert!(total(&|it| it.fact("details") == Some("dropped")) > DETAILED as u64);
        assert!(events.len() < flood as usize);
    }
}
