//! The middleware's decisions as events.

use super::event::{Activity, Event, Outcome};
use crate::authority::Decision;

pub fn decided(decision: &Decision) -> Event {
    let outcome = if decision.denial().is_some() { Outcome::Denied } else { Outcome::Allowed };
    // OpenShell's word on the scheme is wrong for plain tunnels, so none is claimed.
    let activity = Activity::Http { method: &decision.http_method, scheme: "mcp", path: &decision.path };
    let mut event = Event::new(decision.sandbox.as_ref(), activity, outcome, "warrant")
        .to(&decision.host, decision.port.try_into().ok())
        .under(crate::middleware::NAME);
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
