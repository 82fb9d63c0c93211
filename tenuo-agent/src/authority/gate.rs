//! Lets a sandbox's calls through only while a host vouches that its other paths are closed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use tokio::sync::Notify;

use super::policy::same_host;
use super::{Denial, Reason};
use crate::receipts::Label;
use crate::sandbox_id::SandboxId;

/// How long a host's word lasts unless it is renewed.
const LEASE: Duration = Duration::from_millis(900);
/// How long a call waits for a proof. The registration gives the middleware two seconds.
const PATIENCE: Duration = Duration::from_millis(1500);

/// How calls depend on proofs.
#[derive(Clone, Default)]
pub enum Gating {
    /// There are no proofs.
    #[default]
    Off,
    /// The host only audits, so calls go through, and their receipts say so.
    Audit,
    On(Arc<Gate>),
}

/// What a sandbox's proof means for its calls.
#[derive(Clone, Debug)]
pub struct Standing {
    /// The hash of its claims.
    pub proof: [u8; 32],
    pub admits: bool,
    /// The servers that its policy part is about; `None` if no policy was audited.
    pub audited: Option<Arc<[Server]>>,
    /// Whether a receipt may name the proof. The gate sets it.
    pub is_cited: Arc<AtomicBool>,
}

/// A host and its port. No port means any.
pub type Server = (String, Option<u16>);

/// What the gate made of one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Passage {
    #[default]
    Ungated,
    Audit,
    Exempt,
    Proven([u8; 32]),
    Refused([u8; 32]),
    Unproven,
}

impl Passage {
    pub fn denial(self) -> Option<Denial> {
        let detail = match self {
            Self::Refused(_) => {
                "the sandbox has a way around the check; `tenuo-agent status` on its host says which"
            }
            Self::Unproven => "the sandbox has no fresh proof; `tenuo-agent status` on its host says why",
            _ => return None,
        };
        Some(Denial::new(Reason::PathUnproven, "path-unproven", detail))
    }

    /// How a receipt names it.
    pub fn label(self) -> Option<String> {
        match self {
            Self::Ungated | Self::Unproven => None,
            Self::Audit => Some(Label::AUDIT.into()),
            Self::Exempt => Some(Label::EXEMPT.into()),
            Self::Proven(hash) | Self::Refused(hash) => Some(const_hex::encode(hash)),
        }
    }
}

pub struct Gate {
    epoch: Instant,
    /// Each with its host's lease. A sandbox has several entries only if several claim its id.
    entries: RwLock<HashMap<SandboxId, Vec<Entry>>>,
    changed: Notify,
}

type Entry = (Arc<Lease>, Standing);

/// When it ends, in milliseconds after the gate's epoch.
type Lease = AtomicU64;

impl Gate {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { epoch: Instant::now(), entries: RwLock::default(), changed: Notify::new() })
    }

    /// A place for one host's standings.
    pub fn source(self: &Arc<Self>) -> Source {
        Source { gate: self.clone(), lease: Arc::default() }
    }

    /// Waits a little if the sandbox has no proof that covers the server yet.
    pub async fn pass(&self, sandbox: &SandboxId, host: &str, port: u32) -> Passage {
        if let Some(passage) = self.look_up(sandbox, host, port) {
            return passage;
        }
        let wait = async {
            loop {
                let changed = self.changed.notified();
                match self.look_up(sandbox, host, port) {
                    Some(passage) => return passage,
                    None => changed.await,
                }
            }
        };
        tokio::time::timeout(PATIENCE, wait).await.unwrap_or(Passage::Unproven)
    }

    fn look_up(&self, sandbox: &SandboxId, host: &str, port: u32) -> Option<Passage> {
        let (now, entries) = (self.now(), self.entries.read());
        let mut fresh =
            entries.get(sandbox)?.iter().filter(|(lease, _)| lease.load(Relaxed) > now).map(|(_, it)| it);
        let standing = fresh.next()?;
        standing.is_cited.store(true, Relaxed);
        if !standing.admits || fresh.next().is_some() {
            return Some(Passage::Refused(standing.proof));
        }
        let is_it = |(name, number): &Server| {
            same_host(name, host) && number.is_none_or(|number| u32::from(number) == port)
        };
        standing
            .audited
            .as_ref()
            .is_none_or(|all| all.iter().any(is_it))
            .then_some(Passage::Proven(standing.proof))
    }

    fn now(&self) -> u64 {
        self.epoch.elapsed().as_millis() as u64
    }
}

/// One host's part of the gate. Dropping it withdraws the host's standings.
pub struct Source {
    gate: Arc<Gate>,
    lease: Arc<Lease>,
}

impl Source {
    /// Replaces the host's standings.
    pub fn set(&self, standings: impl IntoIterator<Item = (SandboxId, Standing)>) {
        let mut entries = self.gate.entries.write();
        entries.retain(|_, all| {
            all.retain(|(lease, _)| !Arc::ptr_eq(lease, &self.lease));
            !all.is_empty()
        });
        for (id, standing) in standings {
            entries.entry(id).or_default().push((self.lease.clone(), standing));
        }
        drop(entries);
        self.gate.changed.notify_waiters();
    }

    pub fn renew(&self) {
        self.lease.store(self.gate.now() + LEASE.as_millis() as u64, Relaxed);
        self.gate.changed.notify_waiters();
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.set([]);
    }
}
