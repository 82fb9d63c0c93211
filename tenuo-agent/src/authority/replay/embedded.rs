//! The replay store of a single host: sets in memory, each with a journal in the state folder.
//!
//! Claims that expire together share a bucket, so forgetting them is one `unlink` and nothing is scanned.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::valkey::has_used_valkey;
use super::{Claim, Kind, Spending};
use crate::statefile::{self, StateError, Stored, write_error};

const DAY: i64 = 24 * 3600;
/// Buckets outlive their claims by this much, so that a small step back of the clock refuses nothing.
const GRACE_SECS: i64 = 30;
const MAX_SPANS: usize = 64;

/// The start of SHA-256 of a claim. A journal is nothing but these.
type Record = [u8; 16];
/// A bucket's kind, and the time by which all its claims have expired.
type Key = (Kind, i64);

pub struct Embedded {
    dir: PathBuf,
    state: Mutex<State>,
    _lock: File,
}

struct State {
    buckets: BTreeMap<Key, Bucket>,
    gaps: Gaps,
}

struct Bucket {
    spent: HashSet<Record>,
    journal: Arc<File>,
    len: u64,
    /// When its claims will have expired by a clock that nobody sets.
    kept_until: Option<Instant>,
}

/// What the store can no longer answer for.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Gaps {
    /// When the journals were found to be gone.
    lost_at: Option<i64>,
    /// The first and last times of runs of deleted buckets, in order. Only a clock that steps back
    /// brings their claims to life again.
    deleted: Vec<(i64, i64)>,
}

impl Stored for Gaps {
    const FORMAT: &str = "tenuo-agent.replay.v1";
}

impl Embedded {
    pub fn open(state_dir: &Path, now: i64) -> Result<Self, StateError> {
        let (dir, lock_path) = (state_dir.join("replay"), state_dir.join("replay.lock"));
        let lock = statefile::lock(&lock_path)?;
        // The lock file lies outside the store, and has content once there has been a store.
        let existed =
            lock.metadata().map_err(write_error(&lock_path))?.len() > 0 || has_used_valkey(state_dir);
        let gaps = statefile::read(&dir.join("gaps.json"))?.unwrap_or_else(|| {
            if existed {
                tracing::error!(
                    "the replay store in {} is gone, or another was in use; refusing whatever may have been spent",
                    dir.display()
                );
            }
            Gaps { lost_at: existed.then_some(now), deleted: Vec::new() }
        });
        statefile::write(&dir.join("gaps.json"), &gaps)?;
        lock.set_len(1).and_then(|()| lock.sync_all()).map_err(write_error(&lock_path))?;
        let mut buckets = BTreeMap::new();
        for file in fs::read_dir(&dir).map_err(write_error(&dir))? {
            let path = file.map_err(write_error(&dir))?.path();
            if let Some(key) = key_of(&path) {
                buckets.insert(key, Bucket::open(&path).map_err(write_error(&path))?);
            }
        }
        Ok(Self { dir, state: Mutex::new(State { buckets, gaps }), _lock: lock })
    }

    /// Whether it was the last store in use, and holds a claim that is still valid, or is gone.
    pub fn is_in_use(state_dir: &Path, now: i64) -> bool {
        let dir = state_dir.join("replay");
        let mut keys = fs::read_dir(&dir).into_iter().flatten().flatten().filter_map(|it| key_of(&it.path()));
        let existed = || fs::metadata(state_dir.join("replay.lock")).is_ok_and(|lock| lock.len() > 0);
        match dir.join("gaps.json").exists() {
            true => keys.any(|(_, end)| end >= now),
            false => existed() && !has_used_valkey(state_dir),
        }
    }

    /// For when another store takes over. The next [`Self::open`] then answers for nothing before it.
    pub fn retire(state_dir: &Path) -> Result<(), StateError> {
        let (gaps, lock_path) = (state_dir.join("replay/gaps.json"), state_dir.join("replay.lock"));
        let marked = statefile::open_to_append(&lock_path).and_then(|lock| lock.set_len(1));
        marked.map_err(write_error(&lock_path))?;
        let sync = |dir: &Path| File::open(dir).and_then(|dir| dir.sync_all()).map_err(write_error(dir));
        match fs::remove_file(&gaps) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(write_error(&gaps)(error)),
            Err(_) => sync(state_dir),
            Ok(()) => sync(&state_dir.join("replay")),
        }
    }

    /// Blocks on the disk if `claims` has an approval.
    pub fn spend(&self, claims: &[Claim]) -> Result<Spending, StateError> {
        let records: Vec<(Key, Record)> = claims.iter().map(record).collect();
        let mut to_sync = Vec::new();
        {
            let mut state = self.state.lock();
            if let Some(((kind, _), _)) = records.iter().find(|(key, record)| state.holds(*key, record)) {
                return Ok(Spending::Replayed(*kind));
            }
            if claims.iter().zip(&records).any(|(claim, ((_, end), _))| state.gaps.covers(claim, *end)) {
                return Ok(Spending::Unknown);
            }
            // The proof goes first, so that a full disk does not waste an approval.
            for (key, record) in records.iter().rev() {
                let bucket = self.bucket(&mut state, *key).map_err(write_error(&self.dir))?;
                bucket.add(record).map_err(write_error(&self.dir))?;
                if key.0 == Kind::Approval {
                    to_sync.push(bucket.journal.clone());
                }
            }
        }
        if !to_sync.is_empty() {
            let synced = to_sync.iter().try_for_each(|journal| journal.sync_data());
            synced.and_then(|()| File::open(&self.dir)?.sync_all()).map_err(write_error(&self.dir))?;
        }
        Ok(Spending::Spent)
    }

    /// `at` is `now` by the monotonic clock.
    pub fn forget_expired(&self, now: i64, at: Instant) -> Result<(), StateError> {
        let (expired, gaps) = {
            let State { buckets, gaps } = &mut *self.state.lock();
            let expired =
                buckets.iter_mut().filter_map(|(&key, it)| it.has_expired(key, now, at).then_some(key));
            let expired: Vec<_> = expired.collect();
            expired.iter().for_each(|(_, end)| gaps.note_deleted(*end));
            (expired, gaps.clone())
        };
        // A bucket stays until its file is gone, so that a failure is tried again.
        if !expired.is_empty() {
            statefile::write(&self.dir.join("gaps.json"), &gaps)?;
        }
        for (key, path) in expired.into_iter().map(|key| (key, self.path(key))) {
            match fs::remove_file(&path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(write_error(&path)(error));
                }
                _ => {}
            }
            // Freed once the lock is let go.
            let _bucket = self.state.lock().buckets.remove(&key);
        }
        Ok(())
    }

    fn bucket<'a>(&self, state: &'a mut State, key: Key) -> io::Result<&'a mut Bucket> {
        use std::collections::btree_map::Entry;
        Ok(match state.buckets.entry(key) {
            Entry::Occupied(bucket) => bucket.into_mut(),
            Entry::Vacant(place) => place.insert(Bucket::open(&self.path(key))?),
        })
    }

    fn path(&self, (kind, end): Key) -> PathBuf {
        self.dir.join(match kind {
            Kind::Approval => format!("{end}.approvals"),
            Kind::Proof => format!("{end}.proofs"),
        })
    }
}

fn key_of(path: &Path) -> Option<Key> {
    let kind = match path.extension()?.to_str()? {
        "approvals" => Kind::Approval,
        "proofs" => Kind::Proof,
        _ => return None,
    };
    Some((kind, path.file_stem()?.to_str()?.parse().ok()?))
}

fn record(claim: &Claim) -> (Key, Record) {
    let end = match claim.kind {
        Kind::Approval => (claim.usable_until / DAY + 1) * DAY,
        Kind::Proof => claim.usable_until,
    };
    let digest = Sha256::digest(claim.id);
    ((claim.kind, end), std::array::from_fn(|at| digest[at]))
}

impl State {
    fn holds(&self, key: Key, record: &Record) -> bool {
        // An approval is its signer and nonce, whatever expiry it names.
        let keys = match key.0 {
            Kind::Approval => (Kind::Approval, i64::MIN)..=(Kind::Approval, i64::MAX),
            Kind::Proof => key..=key,
        };
        self.buckets.range(keys).any(|(_, bucket)| bucket.spent.contains(record))
    }
}

impl Bucket {
    fn open(path: &Path) -> io::Result<Self> {
        let mut journal =
            File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        let mut bytes = Vec::new();
        journal.read_to_end(&mut bytes)?;
        // A torn record was never answered for, and the next one overwrites it.
        let (records, _) = bytes.as_chunks();
        let spent: HashSet<Record> = records.iter().copied().collect();
        Ok(Self { spent, journal: Arc::new(journal), len: size_of_val(records) as u64, kept_until: None })
    }

    /// A clock that steps forward may step back, so its word alone is not enough.
    fn has_expired(&mut self, (kind, end): Key, now: i64, at: Instant) -> bool {
        let left = end + GRACE_SECS - now;
        // The clock may be wrong already. No proof lasts as long as this.
        let least = if kind == Kind::Proof { 150 } else { 3600 };
        let life = Duration::from_secs(left.clamp(least, 2 * DAY).cast_unsigned());
        *self.kept_until.get_or_insert(at + life) <= at && left < 0
    }

    fn add(&mut self, record: &Record) -> io::Result<()> {
        self.journal.write_all_at(record, self.len)?;
        self.len += record.len() as u64;
        self.spent.insert(*record);
        Ok(())
    }
}

impl Gaps {
    fn covers(&self, claim: &Claim, bucket_end: i64) -> bool {
        let was_deleted = || self.deleted.iter().any(|(first, last)| (*first..=*last).contains(&bucket_end));
        self.lost_at.is_some_and(|lost| claim.usable_from <= lost)
            || (!claim.is_vouched_for() && was_deleted())
    }

    fn note_deleted(&mut self, end: i64) {
        self.deleted.push((end, end));
        self.deleted.sort_unstable();
        let mut excess = self.deleted.len().saturating_sub(MAX_SPANS);
        self.deleted.dedup_by(|next, span| {
            let joins = next.0 - span.1 <= 300 || excess > 0;
            if joins {
                span.1 = span.1.max(next.1);
                excess = excess.saturating_sub(1);
            }
            joins
        });
    }
}
