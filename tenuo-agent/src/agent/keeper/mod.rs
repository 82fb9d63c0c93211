//! The agent's loop. It alone changes fences and decides which proofs are in force.

mod arrivals;
mod watch;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use sd_notify::NotifyState;
use tokio::sync::watch::{Receiver, Sender};

use super::child::Health;
use super::policies::{Audited, Policies};
use super::sandbox::Sandbox;
use super::status::{self, Status};
use super::{Config, Ending, Error, findings, prover};
use crate::audit::{Event, Finding, Writer};
use crate::discovery::{Change, Runtime};
use crate::fence::{Fences, Mode};
use crate::proof::kernel::KernelPart;
use crate::proof::relay::InForce;
use crate::proof::{Host, NodeKey, Strictness, Verdict};
use crate::sandbox_id::SandboxId;
use crate::sys::netns::NetNs;
use crate::text::Printable;
use crate::trouble::Trouble;

/// How often each fence is read back. The gate's lease lasts three of these.
const GLANCE: Duration = Duration::from_millis(300);
const GLANCES_PER_ROUND: u64 = 3;
/// Renewals that fall due within this time are made together, so that they share one reading of the host.
const WAVE: Duration = Duration::from_secs(3);

/// Names a sandbox for as long as the keeper knows it.
pub type Serial = u64;

pub enum Message {
    Discovered(Change),
    LinksChanged(Serial),
    Proved { serial: Serial, round: u64, began: Instant, part: Box<KernelPart> },
    Audited(Serial, Box<Audited>),
    MiddlewareChanged,
    End(Result<Ending, Error>),
}

/// What the keeper works with.
pub struct Services {
    pub fences: Arc<Fences>,
    /// The network namespace that the keeper runs in.
    pub home: NetNs,
    pub events: Arc<Writer>,
    pub host: Host,
    pub node: Arc<NodeKey>,
    pub state_dir: PathBuf,
    pub prover: mpsc::Sender<prover::Job>,
    pub policies: Policies,
    pub inbox: mpsc::Sender<Message>,
    pub in_force: Sender<InForce>,
    pub status: Sender<Arc<Status>>,
    pub health: Receiver<Health>,
}

pub struct Keeper {
    services: Services,
    mode: Mode,
    /// `None` if no call depends on a proof.
    gate: Option<Strictness>,
    middleware: Option<std::net::SocketAddr>,
    sandboxes: BTreeMap<Serial, Sandbox>,
    next_serial: Serial,
    /// Fences that could not be opened, by namespace, and when to try again.
    dormant: HashMap<u64, Instant>,
    runtimes: Vec<Runtime>,
    is_ready: bool,
    /// Whether a proof has changed since the last status.
    is_news: bool,
    troubles: Troubles,
}

struct Troubles {
    reading: Trouble,
    status: Trouble,
    adopting: Trouble,
}

impl Keeper {
    pub fn new(config: &Config, services: Services) -> Self {
        let is_gating =
            config.mode == Mode::Enforce && (config.middleware.is_some() || config.publish.is_some());
        Self {
            services,
            mode: config.mode,
            gate: is_gating.then_some(config.gate),
            middleware: config.middleware.as_ref().map(|options| options.listen),
            sandboxes: BTreeMap::new(),
            next_serial: 0,
            dormant: HashMap::new(),
            runtimes: Vec::new(),
            is_ready: false,
            is_news: false,
            troubles: Troubles {
                reading: Trouble::new("reading the fences"),
                status: Trouble::new("writing the status"),
                adopting: Trouble::new("taking over an earlier fence"),
            },
        }
    }

    pub fn run(mut self, messages: &mpsc::Receiver<Message>) -> Result<Ending, Error> {
        self.adopt()?;
        if self.dormant.is_empty() {
            self.services.fences.forget_other_builds()?;
        }
        let (mut due, mut reported, mut glances) = (Instant::now(), Instant::now(), 0);
        loop {
            if Instant::now() >= due {
                due = Instant::now() + GLANCE;
                self.glance();
                if glances % GLANCES_PER_ROUND == 0 {
                    self.tidy();
                }
                glances += 1;
                self.advance();
                // Only a pass over every fence confirms the proofs in force.
                self.services.in_force.send_modify(|_| ());
                self.report();
                // However long the pass took, messages get their turn.
                due = due.max(Instant::now() + GLANCE / 3);
            }
            let Ok(message) = messages.recv_timeout(due.saturating_duration_since(Instant::now())) else {
                continue;
            };
            match message {
                Message::End(ending) => return ending,
                Message::Discovered(change) => self.discovered(change),
                Message::LinksChanged(serial) => self.inspect(serial, true),
                Message::Proved { serial, round, began, part } => self.update(serial, |sandbox| {
                    sandbox.is_proving = false;
                    if sandbox.round == round {
                        sandbox.kernel = Some((*part, began));
                    }
                }),
                Message::Audited(serial, audited) => {
                    self.update(serial, |sandbox| sandbox.policy = Some(*audited))
                }
                Message::MiddlewareChanged => self.report(),
            }
            self.advance();
            // A verdict that someone may be waiting for is shown at once, unless many come together.
            if self.is_news && reported.elapsed() > GLANCE / 10 {
                reported = Instant::now();
                self.report();
            }
        }
    }

    /// Changes what a sandbox's proof rests on, and signs it anew if that changes the claims.
    fn update(&mut self, serial: Serial, change: impl FnOnce(&mut Sandbox)) {
        let Some(sandbox) = self.sandboxes.get_mut(&serial) else { return };
        change(sandbox);
        let Some(old) = sandbox.restate(&self.services.host, &self.services.node) else { return };
        self.is_news = true;
        let sandbox = &self.sandboxes[&serial];
        let is_gated = self.gate.is_some() && sandbox.policy.as_ref().is_some_and(|policy| policy.is_trusted);
        if let Some(claims) = sandbox.fresh_claims().filter(|_| self.mode == Mode::Enforce) {
            findings::of_claims(old.as_ref(), claims, is_gated)
                .for_each(|it| self.raise(Some(&sandbox.id), it));
        }
    }

    /// Hands the prover what is due, and tells the gate of any change.
    fn advance(&mut self) {
        let is_wave = self.sandboxes.values().any(|sandbox| sandbox.needs_proving(Duration::ZERO));
        for (&serial, sandbox) in
            self.sandboxes.iter_mut().filter(|(_, it)| is_wave && it.needs_proving(WAVE))
        {
            let Some(fence) = sandbox.guarded().map(|guarded| guarded.fence.clone()) else {
                continue;
            };
            sandbox.is_proving = self
                .services
                .prover
                .send(prover::Job {
                    serial,
                    round: sandbox.round,
                    fence,
                    is_hasty: sandbox
                        .kernel
                        .as_ref()
                        .is_some_and(|(part, _)| part.verdict != Verdict::Closed),
                })
                .is_ok();
        }
        self.advance_gate();
    }

    fn advance_gate(&self) {
        let proofs: Vec<_> = self.sandboxes.values().filter_map(Sandbox::proof_in_force).cloned().collect();
        self.services.in_force.send_if_modified(|known| {
            let is_changed = !known.iter().map(Arc::as_ptr).eq(proofs.iter().map(Arc::as_ptr));
            *known = Arc::new(proofs);
            is_changed
        });
    }

    /// Publishes the status.
    fn report(&mut self) {
        self.is_news = false;
        let row = |sandbox: &Sandbox| {
            let counters =
                sandbox.guarded().and_then(|it| self.services.fences.counters(&it.fence.record).ok());
            let mut row = sandbox.row(counters.unwrap_or_default());
            let admits =
                |gate: Strictness| sandbox.proof_in_force().is_some_and(|proof| gate.admits(&proof.claims));
            row.calls_allowed = self.gate.map(admits);
            row
        };
        let health = self.services.health.borrow();
        let middleware =
            self.middleware.map(|listen| status::Middleware { listen, problem: health.problem.clone() });
        let has_started = middleware.is_none() || health.is_running;
        drop(health);
        let status = Status {
            agent: Some(status::Agent {
                pid: std::process::id(),
                mode: self.mode,
                middleware,
                runtimes: self.runtimes.clone(),
            }),
            sandboxes: self.sandboxes.values().map(row).collect(),
        };
        if **self.services.status.borrow() != status || self.troubles.status.is_failing() {
            self.troubles.status.report(&status.store(&self.services.state_dir));
            self.services.status.send_replace(Arc::new(status));
        }
        // Without systemd these do nothing.
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        if has_started && !std::mem::replace(&mut self.is_ready, true) {
            let _ = sd_notify::notify(&[NotifyState::Ready]);
            let how = if self.mode == Mode::Audit { "AUDIT ONLY, nothing is blocked" } else { "enforcing" };
            tracing::info!("the agent is ready: {how}; {} fences were adopted", self.sandboxes.len());
        }
    }

    fn raise(&self, sandbox: Option<&SandboxId>, finding: Finding) {
        let about = sandbox.map_or("host".into(), SandboxId::to_string);
        tracing::warn!("{about}: {}", Printable(&finding.title));
        self.services.events.send(Event::finding(sandbox, finding));
    }
}
