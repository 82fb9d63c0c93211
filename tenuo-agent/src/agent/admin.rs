//! The agent's `/live`, `/ready` and `/metrics`, which take in the middleware's.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use tokio::sync::watch::Receiver;

use super::child::Health;
use super::status::{Row, State, Status};
use crate::audit::Writer;
use crate::discovery::RuntimeState;
use crate::fence::Mode;
use crate::middleware;
use crate::proof::Verdict;
use crate::trouble::Trouble;

/// A port that is taken must not keep sandboxes from being fenced, so it is only tried again.
pub async fn serve(
    address: SocketAddr,
    status: Receiver<Arc<Status>>,
    health: Receiver<Health>,
    events: Arc<Writer>,
    fails_to_publish: Arc<AtomicBool>,
) {
    let totals = Arc::<Totals>::default();
    tokio::spawn(totals.clone().follow(status.clone()));
    let mut trouble = Trouble::new("serving /ready and /metrics");
    loop {
        let (for_ready, for_metrics) = (status.clone(), (status.clone(), health.clone(), events.clone()));
        let fails_to_publish = fails_to_publish.clone();
        let ready = move || match &for_ready.borrow().agent {
            None => Err("the agent is starting".into()),
            Some(_) if fails_to_publish.load(Relaxed) => {
                Err("proofs cannot be published; the log says why".into())
            }
            Some(agent) => agent.middleware.as_ref().and_then(|it| it.problem.clone()).map_or(Ok(()), Err),
        };
        let (totals, is_ready) = (totals.clone(), ready.clone());
        let metrics = move || {
            let middleware = for_metrics.1.borrow().metrics.clone();
            let (status, _, events) = &for_metrics;
            let (mut registry, mut page) = (Registry::default(), String::new());
            registry.register_collector(Box::new(Figures {
                status: status.borrow().clone(),
                lost: events.lost() + totals.unrecorded.load(Relaxed),
                denied: totals.denied.load(Relaxed),
                is_ready: middleware.is_empty().then(|| is_ready().is_ok()),
            }));
            // Writing to a string cannot fail.
            let _ = text::encode(&mut page, &registry);
            middleware.trim_end_matches("# EOF\n").to_owned() + &page
        };
        let serve = async {
            let listener = tokio::net::TcpListener::from_std(middleware::bind(address, "admin_listen")?)?;
            trouble.report_any(Ok(()));
            middleware::admin::serve(listener, ready, metrics).await
        };
        let result = serve.await;
        trouble.report(&result);
        tokio::time::sleep(std::time::Duration::from_secs(5)).await;
    }
}

/// Sums of the fences' counters, which must not fall when a sandbox ends.
#[derive(Default)]
struct Totals {
    denied: AtomicU64,
    unrecorded: AtomicU64,
}

impl Totals {
    /// What adopted fences had counted before is left out, or each restart would look like new attempts.
    async fn follow(self: Arc<Self>, mut status: Receiver<Arc<Status>>) {
        let mut last: Option<HashMap<_, (u64, u64)>> = None;
        while status.changed().await.is_ok() {
            let mut now = HashMap::<_, (u64, u64)>::new();
            for row in &status.borrow_and_update().sandboxes {
                let sum = now.entry(row.id.clone()).or_default();
                *sum = (sum.0 + row.denied, sum.1 + row.unrecorded);
            }
            for (id, (denied, unrecorded)) in &now {
                let before = last.as_ref().unwrap_or(&now).get(id).copied().unwrap_or_default();
                self.denied.fetch_add(denied.saturating_sub(before.0), Relaxed);
                self.unrecorded.fetch_add(unrecorded.saturating_sub(before.1), Relaxed);
            }
            last = Some(now);
        }
    }
}

#[derive(Debug)]
struct Figures {
    status: Arc<Status>,
    lost: u64,
    denied: u64,
    /// `None` while the middleware reports it.
    is_ready: Option<bool>,
}

impl Collector for Figures {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (rows, agent) = (&self.status.sandboxes, self.status.agent.as_ref());
        let count = |wanted: &dyn Fn(&Row) -> bool| rows.iter().filter(|row| wanted(row)).count() as u64;
        let mut gauge = |name, help, label, values: &[(String, u64)]| {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            values.iter().try_for_each(|(key, value)| {
                family.encode_family(&[(label, key.as_str())])?.encode_gauge(value)
            })
        };
        let states = [State::Fenced, State::Waiting, State::Unfenced]
            .map(|it| (it.to_string(), count(&|row| row.state == it)));
        gauge("tenuo_agent_sandboxes", "Sandboxes on this host.", "state", &states)?;
        let verdicts = |part: fn(&Row) -> Option<Verdict>| {
            [Verdict::Closed, Verdict::Unknown, Verdict::Open]
                .map(|it| (it.to_string(), count(&|row| part(row) == Some(it))))
        };
        gauge(
            "tenuo_agent_kernel_verdicts",
            "Sandboxes by their proof's kernel part.",
            "verdict",
            &verdicts(|row| row.kernel),
        )?;
        gauge(
            "tenuo_agent_policy_verdicts",
            "Sandboxes by their proof's policy part.",
            "verdict",
            &verdicts(|row| row.policy),
        )?;
        let is_auditing = agent.is_some_and(|agent| agent.mode == Mode::Audit);
        let modes = [("enforce".into(), (!is_auditing).into()), ("audit".into(), is_auditing.into())];
        gauge("tenuo_agent_mode", "1 for the mode in force.", "mode", &modes)?;
        let runtimes = |wanted: fn(&RuntimeState) -> bool| {
            agent.iter().flat_map(|it| &it.runtimes).filter(|it| wanted(&it.state)).count() as u64
        };
        let runtimes = [
            ("watching".into(), runtimes(|it| *it == RuntimeState::Watching)),
            ("lost".into(), runtimes(|it| matches!(it, RuntimeState::Lost(_)))),
        ];
        gauge("tenuo_agent_runtimes", "Container runtimes.", "state", &runtimes)?;

        let help = "Calls and packets that a running sandbox's fence denied.";
        let mut attempts =
            encoder.encode_descriptor("tenuo_agent_bypass_attempts", help, None, MetricType::Counter)?;
        let mut by_id = std::collections::BTreeMap::<_, u64>::new();
        rows.iter().for_each(|row| *by_id.entry(row.id.as_str()).or_default() += row.denied);
        for (id, denied) in by_id {
            attempts
                .encode_family(&[("sandbox", id)])?
                .encode_counter::<NoLabelSet, _, u64>(&denied, None)?;
        }
        if let Some(is_ready) = self.is_ready {
            let help = "Whether /ready says so.";
            let mut metric = encoder.encode_descriptor("tenuo_agent_ready", help, None, MetricType::Gauge)?;
            metric.encode_gauge(&u64::from(is_ready))?;
        }
        let lost = "Events that could not be written, and attempts that the kernel could only count.";
        for (name, help, value) in [
            ("tenuo_agent_host_bypass_attempts", "Calls and packets that any fence denied.", self.denied),
            ("tenuo_agent_events_lost", lost, self.lost),
        ] {
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            metric.encode_counter::<NoLabelSet, _, u64>(&value, None)?;
        }
        Ok(())
    }
}
