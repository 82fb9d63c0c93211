//! Signed, hash-chained records of decisions and results, and their offline verification.
//!
//! `docs/receipts.md` has the stored formats.

mod archive;
mod budget;
mod checkpoint;
mod entry;
mod export;
mod files;
mod label;
mod log;
#[cfg(test)]
mod tests;
mod verify;

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use tenuo::receipt::ReceiptPayload;
use tenuo::{PublicKey, SigningKey};

use crate::sandbox_id::SandboxId;
use crate::statefile::StateError;
use crate::userfile::folder_of;
pub use archive::Archive;
pub use budget::DEFAULT_MIB_PER_DAY;
use budget::{Allowances, Budgets};
pub use entry::{BodyMode, Delivery, Entry, Hash, Payload, ResultPayload};
pub use export::export;
pub use label::Label;
use log::Log;
pub use verify::{Fault, Place, Report, Verification};

/// The `warrant_chain` of a receipt for a request that had none: an empty CBOR array.
pub const NO_CHAIN: [u8; 1] = [0x80];

/// The `action` of a receipt that counts denials instead of describing one.
const COUNTS: &str = "denials";

/// The log that `serve` and `run` write unless they are told another.
pub fn default_log(state_dir: &Path) -> PathBuf {
    state_dir.join("receipts/receipts.jsonl")
}

#[derive(Debug, thiserror::Error)]
pub enum ReceiptError {
    #[error(transparent)]
    State(#[from] StateError),
    #[error(
        "the last line of {0} is not a receipt; move the log aside, and look at it with `receipts verify`"
    )]
    BadTail(PathBuf),
    #[error("a newer tenuo-agent wrote {0}; upgrade this one, or start a new --receipt-log")]
    Newer(PathBuf),
    #[error("{0} is signed by another key; give that key as --receipt-key, or start a new --receipt-log")]
    OtherKey(PathBuf),
    #[error("{0} cannot be kept on disk; check that its folder exists and its disk works")]
    Unsound(PathBuf),
    #[error("{0} is in the way; give each log an archive folder of its own, apart from the log")]
    Occupied(PathBuf),
    #[error("cannot encode or sign a receipt")]
    Signing,
    #[error("{0} does not exist; name the log with --log")]
    NoLog(PathBuf),
    #[error(transparent)]
    Key(#[from] crate::keys::KeyError),
}

/// The logs of one running middleware.
pub struct Receipts {
    decisions: Log,
    results: Option<Log>,
    budgets: Budgets,
    allowances: Option<Allowances>,
    dir: PathBuf,
    free_bytes: AtomicU64,
    signer: PublicKey,
}

impl Receipts {
    pub fn open(log: &Path, key: &SigningKey, with_results: bool) -> Result<Self, ReceiptError> {
        let decisions = Log::open(log, key)?;
        let results =
            with_results.then(|| Log::open(&log.with_extension("results.jsonl"), key)).transpose()?;
        Ok(Self {
            decisions,
            results,
            budgets: Budgets::default(),
            allowances: None,
            dir: folder_of(log).into(),
            free_bytes: 0.into(),
            signer: key.public_key(),
        })
    }

    /// Limits the bytes that each sandbox's allowed calls write in a day.
    pub fn with_allowance(mut self, bytes: Option<NonZeroU64>) -> Self {
        self.allowances = bytes.map(Allowances::new);
        self.look_at_disk();
        self
    }

    /// Whether the sandbox's allowance has room for another allowed call.
    pub fn has_room(&self, sandbox: &SandboxId) -> bool {
        self.allowances.as_ref().is_none_or(|allowances| allowances.has_room(sandbox))
    }

    /// Takes bytes from the sandbox's allowance.
    pub fn charge(&self, sandbox: Option<&SandboxId>, bytes: u64) {
        if let Some((allowances, sandbox)) = self.allowances.as_ref().zip(sandbox) {
            allowances.charge(sandbox, bytes);
        }
    }

    /// The room on the log's disk, a second ago at most.
    pub fn free_bytes(&self) -> u64 {
        self.free_bytes.load(Relaxed)
    }

    pub fn signer(&self) -> &PublicKey {
        &self.signer
    }

    /// Writes a receipt, and gives its hash.
    pub fn write(&self, payload: ReceiptPayload, label: Label) -> Result<Hash, ReceiptError> {
        Ok(self.decisions.append(Payload::Decision(payload), label)?.0)
    }

    /// Writes an allowed call's receipt, from its sandbox's allowance.
    pub fn write_allow(
        &self,
        sandbox: Option<&SandboxId>,
        payload: ReceiptPayload,
        label: Label,
    ) -> Result<Hash, ReceiptError> {
        let (hash, bytes) = self.decisions.append(Payload::Decision(payload), label)?;
        self.charge(sandbox, bytes);
        Ok(hash)
    }

    /// Writes a denial's receipt if `account` has budget left, and otherwise counts it under `reason`.
    /// Sandboxes that are not in the policy share the account `None`.
    pub fn write_denial(
        &self,
        account: Option<&SandboxId>,
        reason: &'static str,
        receipt: impl FnOnce() -> (ReceiptPayload, Label),
    ) -> Result<Option<Hash>, ReceiptError> {
        if !self.budgets.has_room(account) {
            self.budgets.count(account, reason, 1);
            return Ok(None);
        }
        let (payload, label) = receipt();
        let written = self.decisions.append(Payload::Decision(payload), label);
        let (hash, bytes) = written.inspect_err(|_| self.budgets.count(account, reason, 1))?;
        self.budgets.charge(account, bytes);
        Ok(Some(hash))
    }

    /// Writes a result's receipt, from its sandbox's allowance.
    pub fn write_result(&self, payload: ResultPayload) -> Result<(), ReceiptError> {
        let Some(log) = &self.results else { return Ok(()) };
        let sandbox = payload.sandbox_id.parse().ok();
        let (_, bytes) = log.append(Payload::Result(payload), Label::default())?;
        self.charge(sandbox.as_ref(), bytes);
        Ok(())
    }

    /// Whether the last receipt could be written.
    pub fn is_healthy(&self) -> bool {
        self.decisions.is_healthy()
    }

    /// Syncs the logs to disk, and rotates one that is full. Call it about once a second.
    pub fn sync(&self) -> Result<(), ReceiptError> {
        self.look_at_disk();
        self.logs().try_for_each(Log::sync)
    }

    /// Writes the counted denials, and then a checkpoint of each log.
    pub fn checkpoint(&self, now: i64) -> Result<(), ReceiptError> {
        let mut written = Ok(());
        for (account, counts) in self.budgets.take_counts() {
            let mut label = Label::default();
            if let Some(sandbox) = &account {
                label.push(Label::SANDBOX, sandbox.as_str());
            }
            for (reason, count) in &counts {
                label.push(&format!("{}{reason}", Label::COUNT), &count.to_string());
            }
            let payload =
                ReceiptPayload::deny_before_pop(NO_CHAIN.into(), COUNTS, now, "", "denials-counted");
            if let Err(error) = self.write(payload, label) {
                counts.into_iter().for_each(|(reason, n)| self.budgets.count(account.as_ref(), reason, n));
                written = Err(error);
            }
        }
        written.and(self.logs().try_for_each(|log| log.checkpoint(now)))
    }

    fn look_at_disk(&self) {
        // A disk that cannot be asked cannot be written either, which the log reports.
        let Ok(disk) = nix::sys::statvfs::statvfs(&self.dir) else { return };
        // A file system with no size, such as a ramfs, has no blocks at all.
        let free =
            if disk.blocks() == 0 { i64::MAX as u64 } else { disk.blocks_available() * disk.fragment_size() };
        self.free_bytes.store(free, Relaxed);
        self.allowances.iter().for_each(|allowances| allowances.refill(free, Instant::now()));
    }

    fn logs(&self) -> impl Iterator<Item = &Log> {
        std::iter::once(&self.decisions).chain(&self.results)
    }
}
