//! The replay store that replicas share: one script, and so one round trip, on Valkey or Redis.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::Script;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Claim, Kind, ReplayError, Spending};
use crate::clock::rfc3339;
use crate::statefile::{self, Stored};
use crate::valkey::{Connection, TIMEOUT, ValkeySettings};

pub const DEFAULT_KEY_PREFIX: &str = "tenuo:openshell:approval";

const SEEN_PREFIX: &str = "valkey-";
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// Claims are kept this much longer than they are valid, for replicas whose clocks lag.
const CLOCK_MARGIN_SECS: i64 = 60;
/// Claims that expire within this time of each other share a batch.
const BATCH_SECS: i64 = 30;
/// One key has a bit for each of this many batches, and so covers three weeks in 8 KiB.
const BATCHES_PER_KEY: i64 = 1 << 16;

const RAISE_LOSS: &str = "local lost = tonumber(redis.call('HMGET', KEYS[1], 'lost')[1]) \
    if lost and lost < tonumber(ARGV[1]) then redis.call('HSET', KEYS[1], 'lost', ARGV[1]) end";

pub struct Valkey {
    connection: Connection,
    script: Script,
    /// Starts each key, and puts them all in one slot of a cluster.
    namespace: String,
    spare_id: Mutex<String>,
    seen: Mutex<Seen>,
    saved: Mutex<Seen>,
    seen_path: PathBuf,
    reported_loss: AtomicI64,
}

/// The store as this replica last saw it. A store that is behind this has lost something.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Seen {
    id: String,
    count: u64,
}

impl Stored for Seen {
    const FORMAT: &str = "tenuo-agent.replay-seen.v1";
}

impl Valkey {
    pub async fn open(settings: &ValkeySettings, state_dir: &Path, now: i64) -> Result<Self, ReplayError> {
        let tag = const_hex::encode(&Sha256::digest(&settings.key_prefix)[..8]);
        let seen_path = state_dir.join(format!("{SEEN_PREFIX}{tag}.json"));
        let seen: Seen = statefile::read(&seen_path)?.unwrap_or_default();
        let connection = tokio::time::timeout(START_TIMEOUT, Connection::open(settings))
            .await
            .or(Err(ReplayError::Timeout))??;
        let store = Self {
            connection,
            script: Script::new(include_str!("spend.lua")),
            namespace: format!("{{tenuo-{tag}}}:{}:", settings.key_prefix),
            spare_id: Mutex::new(new_id()),
            saved: Mutex::new(seen.clone()),
            seen: Mutex::new(seen),
            seen_path,
            reported_loss: AtomicI64::new(0),
        };
        // No call waits for this first answer, so a busy store gets longer.
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            match store.check(now).await {
                Err(error) if error.is_timeout() && Instant::now() < deadline => {}
                result => break result?,
            }
        }
        // Each key prefix is a store of its own, which this replica has left.
        for path in seen_files(state_dir).filter(|path| *path != store.seen_path) {
            store.ask(&statefile::read(&path)?.unwrap_or_default(), &[], now).await?;
        }
        Ok(store)
    }

    pub async fn spend(&self, claims: &[Claim], now: i64) -> Result<Spending, ReplayError> {
        let seen = self.seen.lock().clone();
        self.ask(&seen, claims, now).await
    }

    async fn ask(&self, seen: &Seen, claims: &[Claim], now: i64) -> Result<Spending, ReplayError> {
        let mut call = self.script.key(format!("{}store", self.namespace));
        call.arg(now).arg(&seen.id).arg(seen.count).arg(&*self.spare_id.lock());
        for claim in claims {
            call.key(format!("{}{}", self.namespace, const_hex::encode(claim.id)));
            let batch = claim.usable_until / BATCH_SECS;
            call.key(format!("{}batch:{batch}", self.namespace));
            call.key(format!("{}batches:{}", self.namespace, batch / BATCHES_PER_KEY));
            let keep = ((batch + 1) * BATCH_SECS - now).max(0) + CLOCK_MARGIN_SECS;
            call.arg(claim.kind == Kind::Approval).arg(claim.made_at).arg(claim.usable_from).arg(keep);
            call.arg(batch % BATCHES_PER_KEY).arg(claim.is_vouched_for());
        }
        let mut connection = self.connection.clone();
        let answer = call.invoke_async(&mut connection);
        let (verdict, id, count, lost): (i64, String, u64, i64) =
            tokio::time::timeout(TIMEOUT, answer).await.or(Err(ReplayError::Timeout))??;
        self.note(Seen { id, count }, lost, now);
        let replayed = usize::try_from(verdict - 1).ok().and_then(|at| claims.get(at));
        Ok(match replayed {
            Some(claim) => Spending::Replayed(claim.kind),
            None if verdict == 0 => Spending::Spent,
            None => Spending::Unknown,
        })
    }

    /// Lets the store compare itself with what this replica saw, and saves that for the next start.
    pub async fn check(&self, now: i64) -> Result<(), ReplayError> {
        let reached = self.spend(&[], now).await;
        let seen = self.seen.lock().clone();
        if *self.saved.lock() != seen {
            let (path, copy) = (self.seen_path.clone(), seen.clone());
            tokio::task::spawn_blocking(move || statefile::write(&path, &copy)).await??;
            *self.saved.lock() = seen;
        }
        reached.map(drop)
    }

    /// Has every replica refuse what could have been spent until now, in a store that this one knows nothing of.
    pub async fn note_loss(&self, now: i64) -> Result<(), ReplayError> {
        let (script, record) = (Script::new(RAISE_LOSS), format!("{}store", self.namespace));
        Ok(script.key(record).arg(now).invoke_async(&mut self.connection.clone()).await?)
    }

    fn note(&self, store: Seen, lost: i64, now: i64) {
        let mut seen = self.seen.lock();
        if store.id != seen.id {
            *self.spare_id.lock() = new_id();
            *seen = store;
        } else {
            seen.count = seen.count.max(store.count);
        }
        if self.reported_loss.fetch_max(lost, Relaxed) < lost && now - lost < 3600 {
            tracing::error!(
                "the replay store lost data at {}, or took another's place; single-use calls are refused for up to \
                 90 seconds from then, and earlier approvals must be given again",
                rfc3339(lost)
            );
        }
    }
}

pub fn has_used_valkey(state_dir: &Path) -> bool {
    seen_files(state_dir).next().is_some()
}

fn seen_files(state_dir: &Path) -> impl Iterator<Item = PathBuf> {
    let names = crate::sys::locate::names_in(state_dir);
    names
        .filter(|name| name.starts_with(SEEN_PREFIX) && name.ends_with(".json"))
        .map(|name| state_dir.join(name))
}

fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}
