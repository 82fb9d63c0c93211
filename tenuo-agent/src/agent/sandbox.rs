//! What the keeper knows about one sandbox.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::task::AbortOnDropHandle;

use super::policies::Audited;
use super::status;
use crate::discovery::{Key, Target};
use crate::fence::{Counters, Fault, Fence, Origin};
use crate::proof::kernel::KernelPart;
use crate::proof::{Claims, Host, NodeKey, Proof, Verdict};
use crate::sandbox_id::SandboxId;

/// How often the kernel part is read in full. The fence itself is glanced at far more often.
const RENEW: Duration = Duration::from_secs(10);
/// Sooner, while a proof is not closed, so that calls resume soon after the fix.
const RENEW_UNCLOSED: Duration = Duration::from_secs(2);
/// A proof that was not renewed for this long is withdrawn.
const MAX_AGE: Duration = Duration::from_secs(30);
/// While a proof stays open for the same causes, new evidence makes a new proof only this often.
const RESTATE: Duration = Duration::from_secs(600);

pub struct Sandbox {
    pub id: SandboxId,
    pub origin: Origin,
    pub name: Option<String>,
    /// `None` for a fence that was found in the kernel, and that no runtime has reported.
    pub key: Option<Key>,
    pub is_reported_gone: bool,
    pub state: State,
    /// Rises whenever earlier readings stop counting.
    pub round: u64,
    /// The round's kernel part, and when its reading began.
    pub kernel: Option<(KernelPart, Instant)>,
    /// Whether the prover has the sandbox in hand.
    pub is_proving: bool,
    pub policy: Option<Audited>,
    pub policy_task: Option<AbortOnDropHandle<()>>,
    proof: Option<Arc<Proof>>,
    /// The latest claims, where an earlier proof of the same trouble stands in for them.
    newer: Option<Box<Claims>>,
    /// Recent proofs whose kernel part was not closed, and when each was made.
    troubles: Vec<(Arc<Proof>, Instant)>,
}

pub enum State {
    Fenced(Box<Guarded>),
    /// It runs on after `fence remove`.
    Removed(Box<Fence>),
    /// It cannot be fenced yet, for this reason.
    Waiting(String),
    /// It runs with no fence, for this reason. With a target, fencing is tried again.
    Unfenced(String, Option<Box<Target>>),
}

pub struct Guarded {
    pub fence: Fence,
    /// What is wrong and could not be repaired.
    pub faults: Vec<Fault>,
    pub last_whole: Instant,
    /// A repair that does not help may search the whole host, so it is not tried again before this.
    pub next_repair: Instant,
    /// From the runtime's event until the fence was up.
    pub took: Option<Duration>,
    pub link_watch: Option<AbortOnDropHandle<()>>,
}

impl Sandbox {
    pub fn new(id: SandboxId, origin: Origin) -> Self {
        Self {
            id,
            origin,
            name: None,
            key: None,
            is_reported_gone: false,
            state: State::Waiting(String::new()),
            round: 0,
            kernel: None,
            is_proving: false,
            policy: None,
            policy_task: None,
            proof: None,
            newer: None,
            troubles: Vec::new(),
        }
    }

    pub fn guarded(&self) -> Option<&Guarded> {
        if let State::Fenced(guarded) = &self.state { Some(guarded) } else { None }
    }

    pub fn netns(&self) -> Option<u64> {
        self.guarded().map(|guarded| guarded.fence.record.netns)
    }

    /// Withdraws the proof until the kernel has been read again.
    pub fn doubt(&mut self) {
        self.round += 1;
        self.kernel = match &self.state {
            State::Unfenced(why, _) => Some((KernelPart::without_fence(Verdict::Open, why), Instant::now())),
            State::Removed(_) => {
                Some((KernelPart::without_fence(Verdict::Open, Fault::Removed.to_string()), Instant::now()))
            }
            State::Fenced(_) | State::Waiting(_) => None,
        };
    }

    /// `early` is how long before its time a closed proof may be renewed.
    pub fn needs_proving(&self, early: Duration) -> bool {
        let is_due = |(part, at): &(KernelPart, Instant)| {
            at.elapsed() > if part.verdict == Verdict::Closed { RENEW - early } else { RENEW_UNCLOSED }
        };
        self.guarded().is_some() && !self.is_proving && self.kernel.as_ref().is_none_or(is_due)
    }

    /// Brings the proof up to date. If the claims have changed, it gives those that they replace.
    pub fn restate(&mut self, host: &Host, node: &NodeKey) -> Option<Option<Claims>> {
        let ((kernel, _), policy) = self.kernel.as_ref().zip(self.policy.as_ref())?;
        let claims = Claims::new(self.id.clone(), kernel.clone(), policy.part.clone(), host.clone());
        let causes = |claims: &Claims| {
            claims.kernel.paths.iter().map(|row| (row.path, row.verdict)).collect::<Vec<_>>()
        };
        // The evidence names processes, which a sandbox could change all day to fill the disk.
        self.troubles.retain(|(_, at)| at.elapsed() < RESTATE);
        let is_same_trouble = |(old, _): &&(Arc<Proof>, Instant)| {
            causes(&old.claims) == causes(&claims) && old.claims.policy == claims.policy
        };
        let current = self.proof.as_ref().filter(|proof| proof.claims == claims);
        let proof = match current.or(self.troubles.iter().find(is_same_trouble).map(|(proof, _)| proof)) {
            Some(proof) => proof.clone(),
            None => {
                let proof = Arc::new(node.prove(claims.clone()));
                if proof.claims.kernel.verdict != Verdict::Closed {
                    self.troubles.push((proof.clone(), Instant::now()));
                }
                proof
            }
        };
        let old = (self.claims() != Some(&claims)).then(|| self.claims().cloned());
        self.newer = (proof.claims != claims).then(|| claims.into());
        self.proof = Some(proof);
        old
    }

    fn claims(&self) -> Option<&Claims> {
        self.newer.as_deref().or(self.proof.as_ref().map(|proof| &proof.claims))
    }

    /// What was last read, if that was lately.
    pub fn fresh_claims(&self) -> Option<&Claims> {
        self.fresh_proof().and(self.claims())
    }

    /// The proof, if what it rests on was confirmed lately.
    fn fresh_proof(&self) -> Option<&Arc<Proof>> {
        let (part, read_at) = self.kernel.as_ref()?;
        let proof = self.proof.as_ref()?;
        (part.verdict == Verdict::Open || read_at.elapsed() < MAX_AGE).then_some(proof)
    }

    /// What the gate is told. A sandbox that the trust policy does not list has had no audit of its calls.
    pub fn proof_in_force(&self) -> Option<&Arc<Proof>> {
        self.fresh_proof().filter(|_| self.policy.as_ref().is_some_and(|policy| policy.is_trusted))
    }

    pub fn row(&self, counters: Counters) -> status::Row {
        let (state, why) = match &self.state {
            State::Fenced(_) => (status::State::Fenced, None),
            State::Waiting(why) => (status::State::Waiting, Some(why.clone())),
            State::Unfenced(..) | State::Removed(_) => (status::State::Unfenced, None),
        };
        let record = self.guarded().map(|guarded| &guarded.fence.record);
        let claims = self.fresh_claims();
        let mut row = status::Row::new(self.id.clone(), self.origin, state, record, claims, counters);
        row.name = self.name.clone();
        row.fenced_in_us =
            self.guarded().and_then(|guarded| guarded.took).map(|took| took.as_micros() as u64);
        row.problems.extend(why);
        row
    }
}
