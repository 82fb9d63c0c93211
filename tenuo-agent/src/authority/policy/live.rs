//! The policy in force, and its replacement by a newer one while calls go on.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tenuo::PublicKey;

use super::floors::{self, Floors};
use super::{Policy, PolicyError, PolicyFile};
use crate::clock::unix_now;
use crate::statefile;
use crate::text::error_chain;

/// Where the policy comes from, and what it must meet.
#[derive(Clone, Debug)]
pub struct PolicySource {
    pub path: PathBuf,
    /// The key that must have signed it, or `None` to take it unsigned.
    pub signing_key: Option<PublicKey>,
    /// Whether it may turn `approval_replay_protection` off.
    pub allow_reusable_approvals: bool,
    /// How often it is read, besides when its folder changes.
    pub reload: Duration,
    /// How long it may fail to load before the agent reports that it is not ready.
    pub max_stale: Duration,
}

impl PolicySource {
    pub const RELOAD: Duration = Duration::from_secs(5);

    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            signing_key: None,
            allow_reusable_approvals: false,
            reload: Self::RELOAD,
            max_stale: Duration::from_secs(30),
        }
    }
}

pub struct LivePolicy {
    source: PolicySource,
    floors_path: PathBuf,
    sees_results: bool,
    current: ArcSwap<Policy>,
    last_read: Mutex<Instant>,
    reloading: Mutex<Reloading>,
    failures: AtomicU64,
}

struct Reloading {
    floors: Floors,
    floors_saved: bool,
    /// Kept until the next reload, so that no call is the one to free a large policy.
    retired: Option<Arc<Policy>>,
    last_error: Option<String>,
}

impl LivePolicy {
    pub fn open(source: PolicySource, state_dir: &Path, sees_results: bool) -> Result<Self, PolicyError> {
        let (policy, floors, floors_path) = source.start(state_dir, sees_results)?;
        // A full disk must not keep the agent from starting. Each reload tries again, and reports it.
        let floors_saved = statefile::write(&floors_path, &floors).is_ok();
        Ok(Self {
            source,
            floors_path,
            sees_results,
            current: ArcSwap::from_pointee(policy),
            last_read: Mutex::new(Instant::now()),
            reloading: Mutex::new(Reloading { floors, floors_saved, retired: None, last_error: None }),
            failures: AtomicU64::new(0),
        })
    }

    pub fn current(&self) -> Arc<Policy> {
        self.current.load_full()
    }

    pub fn source(&self) -> &PolicySource {
        &self.source
    }

    pub fn reload_failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    /// Whether the file has lately held the policy that is in force.
    pub fn is_fresh(&self) -> bool {
        self.last_read.lock().elapsed() <= self.source.max_stale
    }

    /// Puts the file's policy in force. On an error, which is logged, the last good one stays. Blocks.
    pub fn reload(&self) -> Result<(), PolicyError> {
        let mut state = self.reloading.lock();
        state.retired = None;
        let result = self.replace(&mut state);
        let error = result.as_ref().err().map(|error| error_chain(error).to_string());
        if let Some(error) = &error {
            self.failures.fetch_add(1, Relaxed);
            if state.last_error.as_ref() != Some(error) {
                tracing::error!("policy version {} stays in force: {error}", self.current().version);
            }
        }
        state.last_error = error;
        result
    }

    fn replace(&self, state: &mut Reloading) -> Result<(), PolicyError> {
        let file = PolicyFile::read(&self.source.path)?;
        if file.digest != self.current().digest {
            let mut policy = self.source.admit(&file, self.sees_results)?;
            policy.take_over_from(&self.current());
            state.floors = floors::raise(Some(&state.floors), &self.floors_path, &policy, false)?;
            state.floors_saved = false;
            let (version, sandboxes) = (policy.version, policy.sandboxes().len());
            state.retired = Some(self.current.swap(Arc::new(policy)));
            tracing::info!("policy version {version} is in force; sandboxes: {sandboxes}");
        }
        // Saved afterwards, so that a slow or full disk cannot hold up a revocation.
        if !state.floors_saved {
            statefile::write(&self.floors_path, &state.floors)?;
            state.floors_saved = true;
        }
        *self.last_read.lock() = Instant::now();
        Ok(())
    }
}

impl PolicySource {
    /// The policy that the file holds now, if it could be enforced. It is not held against the floors.
    pub fn read(&self, sees_results: bool) -> Result<Policy, PolicyError> {
        self.admit(&PolicyFile::read(&self.path)?, sees_results)
    }

    /// Whether [`LivePolicy::open`] would take it. Nothing is written.
    pub fn check_start(&self, state_dir: &Path, sees_results: bool) -> Result<(), PolicyError> {
        self.start(state_dir, sees_results).map(drop)
    }

    /// The policy, the floors with it in force, and their file.
    fn start(&self, state_dir: &Path, sees_results: bool) -> Result<(Policy, Floors, PathBuf), PolicyError> {
        // A signed policy is known by its signer, so that an old copy gains nothing from a new name.
        let identity = match &self.signing_key {
            Some(key) => key.to_bytes().to_vec(),
            None => std::path::absolute(&self.path).unwrap_or_default().into_os_string().into_encoded_bytes(),
        };
        let path =
            state_dir.join(format!("floors/{}.json", const_hex::encode(&Sha256::digest(identity)[..8])));
        let policy = self.read(sees_results)?;
        // Whoever can edit an unsigned policy can also raise its version, so a restart does not insist.
        let edits_allowed = self.signing_key.is_none();
        let floors = floors::raise(statefile::read(&path)?.as_ref(), &path, &policy, edits_allowed)?;
        Ok((policy, floors, path))
    }

    fn admit(&self, file: &PolicyFile, sees_results: bool) -> Result<Policy, PolicyError> {
        if let Some(key) = &self.signing_key {
            file.verify(key)?;
        }
        let policy = file.policy(unix_now())?;
        if !policy.approval_replay_protection && !self.allow_reusable_approvals {
            let problem =
                "false lets one approval be used many times; remove it, or pass --allow-reusable-approvals";
            return Err(PolicyError::Rule { place: "approval_replay_protection".into(), problem });
        }
        if let Some((id, _)) =
            policy.sandboxes().find(|(_, it)| it.entry.max_result_bytes.is_some() && !sees_results)
        {
            let problem = "max_result_bytes is enforced only with --evaluate-results; add that flag";
            return Err(PolicyError::Rule { place: format!("sandbox {id}"), problem });
        }
        Ok(policy)
    }
}
