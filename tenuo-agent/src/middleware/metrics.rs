//! Prometheus metrics: tenuo-openshell's under its names, and ours under `tenuo_agent_`.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::Readiness;
use crate::authority::{Decision, Ending, Reason};
use crate::receipts::Delivery;

type Labelled = Family<[(&'static str, &'static str); 1], Counter>;

pub struct Metrics {
    registry: Registry,
    allowed: Counter,
    denied: Counter,
    reasons: HashMap<Reason, Counter>,
    verifier_failures: Counter,
    microseconds: Counter,
    latency: Histogram,
    results: Labelled,
    result_receipt_failures: Counter,
    pub(super) refused_callers: Counter,
}

impl Metrics {
    pub(super) fn new(readiness: Arc<Readiness>) -> Self {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(State(readiness)));
        let mut counter = |name, help| {
            let counter = Counter::default();
            registry.register(name, help, counter.clone());
            counter
        };
        let verifier_failures =
            counter("tenuo_openshell_verifier_failures", "Denials with tenuo_verifier_failed");
        let microseconds = counter("tenuo_openshell_decision_microseconds", "Time spent deciding");
        let result_receipt_failures =
            counter("tenuo_openshell_result_receipt_failures", "Result receipts not written");
        let refused_callers = counter("tenuo_agent_refused_callers", "gRPC calls without a good token");
        let mut family = |name, help| {
            let family = Labelled::default();
            registry.register(name, help, family.clone());
            family
        };
        let decisions = family("tenuo_openshell_decisions", "Requests decided");
        let results = family("tenuo_openshell_results", "Responses seen");
        let denials = family("tenuo_agent_denials", "Denied requests and blocked results");
        let latency = Histogram::new(exponential_buckets(25e-6, 2.0, 16));
        registry.register(
            "tenuo_agent_decision_seconds",
            "Time to decide, with replay and receipt",
            latency.clone(),
        );
        for outcome in ["delivered", "blocked", "incomplete", "skipped"] {
            results.get_or_create_owned(&[("outcome", outcome)]);
        }
        let by_reason =
            |reason: &Reason| (*reason, denials.get_or_create_owned(&[("reason", reason.as_str())]));
        Self {
            registry,
            allowed: decisions.get_or_create_owned(&[("outcome", "allow")]),
            denied: decisions.get_or_create_owned(&[("outcome", "deny")]),
            reasons: Reason::ALL.iter().map(by_reason).collect(),
            verifier_failures,
            microseconds,
            latency,
            results,
            result_receipt_failures,
            refused_callers,
        }
    }

    pub(super) fn decided(&self, decision: &Decision) {
        self.microseconds.inc_by(decision.elapsed.as_micros() as u64);
        self.latency.observe(decision.elapsed.as_secs_f64());
        match decision.denial() {
            None => self.allowed.inc(),
            Some(denial) => {
                self.verifier_failures.inc_by((denial.reason == Reason::VerifierFailed).into());
                self.reasons[&denial.reason].inc();
                self.denied.inc()
            }
        };
    }

    /// Counts a response, with `None` for one that was skipped.
    pub(super) fn responded(&self, ending: Option<Ending>) {
        let outcome = ending.map_or("skipped", |ending| match ending.delivery {
            Delivery::Delivered => "delivered",
            Delivery::Blocked => "blocked",
            Delivery::Incomplete => "incomplete",
        });
        self.results.get_or_create(&[("outcome", outcome)]).inc();
        self.result_receipt_failures.inc_by(ending.is_some_and(|ending| ending.receipt_failed).into());
        if let Some(reason) = ending.and_then(|ending| ending.reason) {
            self.reasons[&reason].inc();
        }
    }

    pub fn text(&self) -> String {
        let mut page = String::new();
        // Writing to a string cannot fail.
        let _ = text::encode(&mut page, &self.registry);
        page
    }
}

/// Reads the authority's own figures at each scrape.
struct State(Arc<Readiness>);

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("State")
    }
}

impl Collector for State {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let now = self.0.authority.gauges();
        for (name, help, value) in [
            ("tenuo_openshell_policy_version", "Version of the policy in force.", now.policy_version),
            ("tenuo_openshell_policy_sandboxes", "Sandboxes in that policy.", now.policy_sandboxes),
            (
                "tenuo_agent_chain_cache_bytes",
                "Estimated size of the verified chains.",
                now.chain_cache_bytes,
            ),
            ("tenuo_agent_receipts_free_bytes", "Room on the disk of the receipts.", now.receipts_free_bytes),
            ("tenuo_agent_ready", "Whether /ready says so.", self.0.check().is_ok().into()),
        ] {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
        }
        for (name, help, value) in [
            (
                "tenuo_openshell_policy_reload_failures",
                "Readings of the policy that failed.",
                now.policy_reload_failures,
            ),
            (
                "tenuo_openshell_result_correlation_evictions",
                "Calls forgotten before their response.",
                now.results_forgotten,
            ),
        ] {
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            metric.encode_counter::<prometheus_client::encoding::NoLabelSet, _, u64>(&value, None)?;
        }
        Ok(())
    }
}
