//! Decides one request: policy, warrant, approvals, replay, revocation and receipt. It knows no transport.

mod awaited;
mod cache;
mod chain;
mod compiled;
mod decision;
pub mod gate;
mod lane;
#[cfg(test)]
mod limit_tests;
pub mod policy;
mod rate;
mod reason;
pub mod replay;
mod results;
mod screen;
#[cfg(test)]
mod tests;
mod upkeep;
mod warrant;

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tenuo::{PublicKey, SigningKey};

use crate::clock::unix_now;
use crate::keys::{self, KeyError};
use crate::mcp::ToolCall;
use crate::receipts::{self, ReceiptError, Receipts};
use crate::text::error_chain;
use crate::valkey::ValkeySettings;
use awaited::Awaited;
use chain::{ChainCache, Trust};
use decision::Evidence;
pub use decision::{Decision, Outcome, Request, Verdict};
use gate::{Gating, Passage};
use lane::Turn;
use policy::{ForwardProof, LivePolicy, PathProof, Policy, PolicyError, PolicySource, Sandbox};
pub use rate::DEFAULT_CALLS_PER_SEC;
use rate::Rate;
pub use reason::{Denial, Reason};
pub use replay::DEFAULT_KEY_PREFIX;
use replay::{Claim, Kind, ReplayError, ReplayStore, Spending};
pub use results::{Ending, ResponseHead, ResultWatch, Watching};
pub use screen::MAX_BODY_BYTES;
use warrant::{Grant, Verifier};

pub const NO_WEBSOCKETS: &str =
    "WebSocket is not accepted, since its binary and server frames cannot be inspected";

/// Against the rate limit, a call counts once more for each such time that it takes.
const SLOW_CALL: Duration = Duration::from_micros(500);
/// And this much more for each approval, which is remembered for long.
const CALLS_PER_APPROVAL: u64 = 20;
/// And once more for each such part of its chain, which its receipt repeats in hex.
const CHAIN_BYTES_PER_CALL: usize = 1 << 10;
/// And once more for each such part of its body, which takes time to read whatever it holds.
const BODY_BYTES_PER_CALL: usize = 4 << 10;
/// A sandbox that is over its rate waits this long for each call that its request's size counts as.
const PACE: Duration = Duration::from_millis(1);
/// What a spent approval takes of its sandbox's allowance for each day that it is kept. A holder can gate
/// and approve its own calls, and would otherwise fill the replay store.
const BYTES_PER_APPROVAL_DAY: u64 = 4 << 10;

#[derive(Clone)]
pub struct Settings {
    pub policy: PolicySource,
    /// Replay state and floors. Besides it, only the receipt log's folder is written.
    pub state_dir: PathBuf,
    pub receipt_log: PathBuf,
    /// Made if it does not exist.
    pub receipt_key: PathBuf,
    /// That key, if the caller has read it while it still could.
    pub opened_receipt_key: Option<SigningKey>,
    pub gating: Gating,
    /// Whether the transport also shows responses.
    pub evaluate_results: bool,
    /// `None` keeps replay state in `state_dir`.
    pub valkey: Option<ValkeySettings>,
    /// The limit for each sandbox.
    pub calls_per_sec: Option<NonZeroU32>,
    /// How much of the disk the receipts of each sandbox's allowed calls may take.
    pub receipt_bytes_per_day: Option<NonZeroU64>,
}

impl Settings {
    /// The defaults, with the policy taken unsigned.
    pub fn new(policy: impl Into<PathBuf>, state_dir: impl Into<PathBuf>) -> Self {
        let state_dir = state_dir.into();
        let own_dir = state_dir.join("middleware");
        Self {
            policy: PolicySource::new(policy),
            receipt_log: receipts::default_log(&state_dir),
            receipt_key: own_dir.join("receipt.key"),
            opened_receipt_key: None,
            gating: Gating::Off,
            state_dir: own_dir,
            evaluate_results: false,
            valkey: None,
            calls_per_sec: NonZeroU32::new(DEFAULT_CALLS_PER_SEC),
            receipt_bytes_per_day: NonZeroU64::new(receipts::DEFAULT_MIB_PER_DAY << 20),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(transparent)]
    Receipts(#[from] ReceiptError),
    #[error(transparent)]
    Replay(#[from] ReplayError),
}

pub struct Authority {
    policy: Arc<LivePolicy>,
    gating: Gating,
    rate: Rate,
    verifier: Verifier,
    replay: ReplayStore,
    replay_works: AtomicBool,
    receipts: Receipts,
    evaluates_results: bool,
    awaited: Awaited,
}

/// Figures for monitoring that no single decision shows.
#[derive(Clone, Copy, Debug)]
pub struct Gauges {
    pub policy_version: u64,
    pub policy_sandboxes: u64,
    pub policy_reload_failures: u64,
    pub chain_cache_bytes: u64,
    pub results_forgotten: u64,
    pub receipts_free_bytes: u64,
}

/// A tool call that lacks only the spending of its claims.
struct Cleared {
    claims: Vec<Claim>,
    body: Option<Vec<u8>>,
}

impl Request<'_> {
    /// What its body counts as against the rate limit, besides the call itself.
    fn extra_calls(&self) -> u32 {
        (self.body.len() / BODY_BYTES_PER_CALL) as u32
    }
}

impl Authority {
    pub async fn open(settings: Settings) -> Result<Self, OpenError> {
        let policy = LivePolicy::open(settings.policy, &settings.state_dir, settings.evaluate_results)?;
        let key = settings
            .opened_receipt_key
            .map_or_else(|| keys::read_or_create_secret(&settings.receipt_key), Ok)?;
        Ok(Self {
            policy: Arc::new(policy),
            gating: settings.gating,
            rate: Rate::new(settings.calls_per_sec),
            verifier: Verifier::new(ChainCache::new()),
            receipts: Receipts::open(&settings.receipt_log, &key, settings.evaluate_results)?
                .with_allowance(settings.receipt_bytes_per_day),
            replay: ReplayStore::open(&settings.state_dir, settings.valkey.as_ref(), unix_now()).await?,
            replay_works: AtomicBool::new(true),
            evaluates_results: settings.evaluate_results,
            awaited: Awaited::default(),
        })
    }

    pub async fn decide(&self, request: &Request<'_>) -> Verdict {
        // Requests wait for a proof side by side. One that then waits for its turn needs a fresh answer.
        let mut passage = self.passage(request).await;
        let turn = self.turn(request).await;
        if turn.is_some() && matches!(passage, Passage::Proven(_)) {
            passage = self.passage(request).await;
        }
        self.decide_at(request, turn, passage, unix_now()).await
    }

    /// Waits behind the sandbox's other requests, if it has been slow or is over its rate.
    async fn turn(&self, request: &Request<'_>) -> Option<Turn> {
        let (id, now) = (request.sandbox_id.parse().ok()?, Instant::now());
        let pause = PACE * (1 + request.extra_calls());
        let queue = |sandbox: &Sandbox| {
            // The kernel may have woken another sandbox's thread on this core, behind a whole batch of ours.
            if self.rate.is_ahead(&sandbox.meter, now) {
                std::thread::yield_now();
            }
            sandbox.lane.queue(self.rate.is_over(&sandbox.meter, now).then_some(pause), now)
        };
        let queue = self.policy.current().sandbox(&id).and_then(queue)?;
        Some(queue.await)
    }

    /// It may wait for a proof, so it comes before the clock and the policy are read for the decision.
    async fn passage(&self, request: &Request<'_>) -> Passage {
        let gate = match &self.gating {
            Gating::Off => return Passage::Ungated,
            Gating::Audit => return Passage::Audit,
            Gating::On(gate) => gate,
        };
        let Ok(id) = request.sandbox_id.parse() else { return Passage::Unproven };
        let listed = self.policy.current().sandbox(&id).map(|sandbox| {
            let is_it = |it: &policy::Destination| {
                policy::same_host(&it.host, request.host) && u32::from(it.port.get()) == request.port
            };
            (sandbox.entry.path_proof, sandbox.entry.destinations.iter().any(is_it))
        });
        match listed {
            Some((PathProof::Exempt, _)) => Passage::Exempt,
            Some((PathProof::Required, true)) => gate.pass(&id, request.host, request.port).await,
            // No proof will ever cover it, and the policy denies it anyway.
            _ => Passage::Unproven,
        }
    }

    async fn decide_at(
        &self,
        request: &Request<'_>,
        turn: Option<Turn>,
        passage: Passage,
        now: i64,
    ) -> Verdict {
        let started = Instant::now();
        let policy = self.policy.current();
        let mut decision = Decision::begin(request, passage, now);
        let sandbox = decision.sandbox.as_ref().and_then(|id| policy.sandbox(id));
        let mut evidence = Evidence::default();
        let mut body = None;
        let mut check = || self.check(request, &policy, sandbox, started, &mut decision, &mut evidence);
        let checked = match sandbox {
            Some(sandbox) => {
                let (checked, took) = sandbox.lane.run(turn, check);
                self.rate.surcharge(&sandbox.meter, (took.as_micros() / SLOW_CALL.as_micros()) as u64);
                checked
            }
            None => check(),
        };
        decision.outcome = match checked {
            Ok(None) => Outcome::Passed,
            Ok(Some(cleared)) => {
                body = cleared.body;
                let days: u64 = cleared.claims.iter().map(|claim| claim.days_kept(now)).sum();
                let spent = self.spend(cleared.claims, now).await;
                if spent.is_ok() && days > 0 {
                    self.receipts.charge(decision.sandbox.as_ref(), days * BYTES_PER_APPROVAL_DAY);
                }
                spent.map_or_else(Outcome::Denied, |()| Outcome::Allowed)
            }
            Err(denial) => Outcome::Denied(denial),
        };
        self.conclude(&mut decision, &evidence, &policy, sandbox);
        decision.elapsed = started.elapsed();

        let forwarded = decision.denial().is_none();
        if forwarded && self.evaluates_results {
            self.awaited.insert(&decision);
        }
        let limited = sandbox.is_some_and(|sandbox| sandbox.entry.max_result_bytes.is_some());
        Verdict { measure_result: limited && forwarded, body: body.filter(|_| forwarded), decision }
    }

    /// Every check that changes nothing. `None` lets the request pass without a warrant.
    fn check(
        &self,
        request: &Request<'_>,
        policy: &Policy,
        sandbox: Option<&Sandbox>,
        started: Instant,
        record: &mut Decision,
        evidence: &mut Evidence,
    ) -> Result<Option<Cleared>, Denial> {
        if policy.is_expired(record.time) {
            return Err(Denial::failed("policy-expired", "the policy is past its valid_until"));
        }
        let sandbox =
            sandbox.ok_or(Denial::failed("unknown-sandbox", "the policy has no entry for this sandbox"))?;
        if !self.rate.admit(&sandbox.meter, started) {
            return Err(Denial::new(
                Reason::RateLimited,
                "rate-limited",
                "the sandbox is over its rate limit",
            ));
        }
        self.rate.surcharge(&sandbox.meter, request.extra_calls().into());
        let trust = Trust { sandbox, max_lifetime_secs: policy.max_warrant_lifetime_secs, now: record.time };
        let authorized = screen::screen(&sandbox.entry, request, record).and_then(|call| {
            call.map(|call| Ok((self.authorize(&call, trust, evidence)?, call))).transpose()
        });
        let Some((Grant { proof, approvals }, call)) = authorized? else { return Ok(None) };
        if let Some(denial) = record.passage.denial() {
            return Err(denial);
        }
        if record.sandbox.as_ref().is_some_and(|id| !self.receipts.has_room(id)) {
            let detail = "the sandbox's receipts have taken its share of the disk; slow down, or make room";
            return Err(Denial::new(Reason::RateLimited, "receipt-allowance-used", detail));
        }

        let mut claims = if policy.approval_replay_protection { approvals } else { Vec::new() };
        self.rate.surcharge(&sandbox.meter, CALLS_PER_APPROVAL * claims.len() as u64);
        let chain_bytes = evidence.chain.as_ref().map_or(0, |chain| chain.encoded.len());
        self.rate.surcharge(&sandbox.meter, (chain_bytes / CHAIN_BYTES_PER_CALL) as u64);
        if !sandbox.entry.idempotent_tools.contains(&*call.name) {
            claims.push(if claims.is_empty() { proof } else { proof.vouched_for() });
        }
        let strip = request.always_strip || sandbox.entry.forward_proof == ForwardProof::Strip;
        Ok(Some(Cleared { claims, body: strip.then(|| call.without_envelope()) }))
    }

    fn authorize(
        &self,
        call: &ToolCall<'_>,
        trust: Trust<'_>,
        evidence: &mut Evidence,
    ) -> Result<Grant, Denial> {
        let unsigned =
            Denial::new(Reason::MissingWarrant, "authority-missing", "the call has no params._meta.tenuo");
        let envelope = call.envelope()?.ok_or(unsigned)?;
        let arguments = call.arguments()?;
        if trust.sandbox.lists.iter().any(|list| list.is_stale(trust.now)) {
            return Err(Denial::failed("revocation-state-unavailable", "the revocation list is too old"));
        }
        self.verifier.authorize(&envelope, &call.name, &arguments, trust, evidence)
    }

    async fn spend(&self, claims: Vec<Claim>, now: i64) -> Result<(), Denial> {
        Err(match self.replay.spend(claims, now).await {
            Ok(Spending::Spent) => return Ok(()),
            Ok(Spending::Replayed(Kind::Approval)) => {
                Denial::new(Reason::ApprovalReplayed, "approval-replayed", "an approval was used before")
            }
            Ok(Spending::Replayed(Kind::Proof)) => Denial::new(
                Reason::PopReplayed,
                "pop-replayed",
                "this proof was used before; sign the call again in 30 seconds",
            ),
            Ok(Spending::Unknown) => Denial::failed(
                "replay-state-lost",
                "the replay store has no record of the time in which this proof or approval could have been used",
            ),
            Err(error) => {
                if self.replay_works.swap(false, Relaxed) {
                    tracing::error!("denying single-use calls: {}", error_chain(&error));
                }
                Denial::failed("replay-store-unavailable", "the replay store is not available")
            }
        })
    }

    /// Every decision ends here. An allow that cannot get its receipt becomes a denial.
    fn conclude(
        &self,
        decision: &mut Decision,
        evidence: &Evidence,
        policy: &Policy,
        sandbox: Option<&Sandbox>,
    ) {
        decision.warrant_id = evidence.chain.as_ref().map(|chain| chain.leaf_id.clone());
        if decision.outcome == Outcome::Allowed {
            let (payload, label) = decision.to_receipt(evidence, policy, sandbox);
            decision.receipt = self.receipts.write_allow(decision.sandbox.as_ref(), payload, label).ok();
            if decision.receipt.is_none() {
                decision.outcome =
                    Outcome::Denied(Denial::failed("evidence-unavailable", "the receipt cannot be written"));
            }
        }
        if let Some(denial) = decision.denial() {
            let account = sandbox.and(decision.sandbox.as_ref());
            let receipt = || decision.to_receipt(evidence, policy, sandbox);
            // A denial that cannot be written is counted, and `upkeep` reports the log's trouble.
            decision.receipt =
                self.receipts.write_denial(account, denial.reason.as_str(), receipt).unwrap_or(None);
        }
    }

    pub fn policy(&self) -> &LivePolicy {
        &self.policy
    }

    pub fn receipt_signer(&self) -> &PublicKey {
        self.receipts.signer()
    }

    pub fn evaluates_results(&self) -> bool {
        self.evaluates_results
    }

    /// Why this replica should get no calls, if it should not.
    pub fn readiness(&self) -> Result<(), String> {
        let checks = [
            (self.policy.is_fresh(), "the policy file has not loaded lately; the log says why"),
            (self.replay_works.load(Relaxed), "the replay store is not available"),
            (self.receipts.is_healthy(), "the receipt log cannot be written"),
        ];
        let failed = checks.into_iter().find(|(holds, _)| !holds).map(|(_, problem)| problem.into());
        failed.or_else(|| self.policy.current().lapse(unix_now())).map_or(Ok(()), Err)
    }

    pub fn gauges(&self) -> Gauges {
        let policy = self.policy.current();
        Gauges {
            policy_version: policy.version,
            policy_sandboxes: policy.sandboxes().len() as u64,
            policy_reload_failures: self.policy.reload_failures(),
            chain_cache_bytes: self.verifier.chains.bytes(),
            results_forgotten: self.awaited.evicted(),
            receipts_free_bytes: self.receipts.free_bytes(),
        }
    }
}
