//! Carries proofs from node agents to middleware replicas on other nodes, through Valkey or Redis.
//!
//! A node keeps three kinds of keys: each proof, the list of those in force, and a signed lease on that
//! list, which it renews several times a second. The store is trusted with nothing but delivery.

use std::collections::HashSet;
use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use redis::AsyncTypedCommands;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tenuo::PublicKey;
use tokio::sync::watch;

use super::signed::is_signed;
use super::{ClaimsHash, Intake, NodeKey, Proof, Strictness};
use crate::trouble::Trouble;
use crate::valkey::{Connection, ValkeySettings};

const FORMAT: &str = "tenuo-agent.lease.v1";
const POLL: Duration = Duration::from_millis(100);
const LEASE_TTL_MS: u64 = 1000;
/// How far a node's clock may be from a replica's. It also bounds how long the store can hold a lease back.
const MAX_SKEW_MS: i64 = 5000;
/// Proofs and lists are written again this often, and expire after twice that.
const REWRITE: Duration = Duration::from_secs(300);

type Failure = Box<dyn Error + Send + Sync>;

/// The proofs in force on a node. Each sending of it, changed or not, confirms them.
pub type InForce = Arc<Vec<Arc<Proof>>>;

#[derive(Serialize, Deserialize)]
struct Lease {
    format: String,
    /// SHA-256 of the list.
    list: String,
    issued_ms: i64,
    #[serde(with = "const_hex::serde::no_prefix")]
    signature: [u8; 64],
}

fn lease_text(prefix: &str, list: &str, issued_ms: i64) -> String {
    format!("{FORMAT} {list} {issued_ms} {prefix}")
}

/// The braces keep a node's keys in one slot of a cluster.
fn key(prefix: &str, node: &[u8; 32], name: &str) -> String {
    format!("{prefix}:{{node-{}}}:{name}", const_hex::encode(node))
}

/// A node's side.
pub struct Publisher {
    pub settings: ValkeySettings,
    pub node: Arc<NodeKey>,
    /// A proof that this refuses is held back, even from a replica that would admit it.
    pub gate: Strictness,
    pub is_failing: Arc<AtomicBool>,
}

impl Publisher {
    /// Publishes this node's proofs for as long as they are confirmed.
    pub async fn run(self, mut proofs: watch::Receiver<InForce>) {
        let mut trouble = Trouble::new("publishing proofs");
        while let Err(error) = self.publish(&mut proofs, &mut trouble).await {
            trouble.report_any(Err(&*error));
            self.is_failing.store(true, Relaxed);
            tokio::time::sleep(POLL).await;
        }
    }

    async fn publish(
        &self,
        proofs: &mut watch::Receiver<InForce>,
        trouble: &mut Trouble,
    ) -> Result<(), Failure> {
        let (mut store, prefix, node) =
            (Connection::open(&self.settings).await?, &*self.settings.key_prefix, &self.node);
        let at = |name: &str| key(prefix, &node.public(), name);
        let (mut written, mut last_list, mut since) =
            (HashSet::new(), String::new(), tokio::time::Instant::now());
        while proofs.changed().await.is_ok() {
            let mut in_force = proofs.borrow_and_update().to_vec();
            in_force.retain(|proof| {
                self.gate.admits(&proof.claims) || !Strictness::Default.admits(&proof.claims)
            });
            let hashes: Vec<_> = in_force.iter().map(|proof| proof.seal.claims_hash).collect();
            let list = serde_json::to_string(&hashes)?;
            let digest = const_hex::encode(Sha256::digest(&list));
            // The store may have come back empty.
            if since.elapsed() > REWRITE || !store.exists(at(&last_list)).await? {
                (written, last_list, since) = (HashSet::new(), String::new(), tokio::time::Instant::now());
            }
            let (mut writes, keep) = (redis::pipe(), 2 * REWRITE.as_secs());
            if digest != last_list {
                for proof in in_force.iter().filter(|proof| !written.contains(&proof.seal.claims_hash)) {
                    writes.set_ex(at(&proof.seal.claims_hash.to_string()), proof.to_json(), keep);
                }
                // The list expires no later than any of its proofs, also when the store's clock steps.
                writes
                    .set_ex(at(&digest), list, keep - since.elapsed().min(REWRITE).as_secs() - 1)
                    .del(at(&last_list));
            }
            let issued_ms = chrono::Utc::now().timestamp_millis();
            let signature = node.sign(&lease_text(prefix, &digest, issued_ms));
            let lease = serde_json::to_string(&Lease {
                format: FORMAT.into(),
                list: digest.clone(),
                issued_ms,
                signature,
            })?;
            writes.pset_ex(at("lease"), lease, LEASE_TTL_MS).exec_async(&mut store).await?;
            (written, last_list) = (hashes.into_iter().collect(), digest);
            trouble.report_any(Ok(()));
            self.is_failing.store(false, Relaxed);
        }
        Ok(())
    }
}

/// Keeps one node's proofs in the gate for as long as the node renews its lease.
pub async fn follow(store: Connection, prefix: String, node: PublicKey, intake: Intake) -> ! {
    let mut trouble = Trouble::new(format!("reading the proofs of node {}", crate::keys::to_hex(&node)));
    let mut follower = Follower { store, prefix, node, intake, list: String::new(), issued_ms: 0 };
    loop {
        trouble.report_any(follower.poll().await.as_ref().map(drop).map_err(|error| &**error as _));
        tokio::time::sleep(POLL).await;
    }
}

struct Follower {
    store: Connection,
    prefix: String,
    node: PublicKey,
    intake: Intake,
    list: String,
    issued_ms: i64,
}

impl Follower {
    async fn poll(&mut self) -> Result<(), Failure> {
        let lease = self.get("lease").await?;
        if crate::statefile::newer_format(&lease, FORMAT).is_some() {
            return Err("its lease is from a newer tenuo-agent; upgrade this one".into());
        }
        let lease: Lease = serde_json::from_str(&lease)?;
        // An old lease must not extend itself. A node whose clock was set back is heard again in time.
        let now = chrono::Utc::now().timestamp_millis();
        if lease.issued_ms <= self.issued_ms && self.issued_ms <= now + MAX_SKEW_MS {
            return Ok(());
        }
        let text = lease_text(&self.prefix, &lease.list, lease.issued_ms);
        if !is_signed(&self.node.to_bytes(), &text, &lease.signature) {
            return Err("its lease is not signed by its key".into());
        }
        if lease.issued_ms.abs_diff(now) > MAX_SKEW_MS.cast_unsigned() {
            return Err("its lease is more than 5 seconds from our time; synchronise the clocks".into());
        }
        if lease.list != self.list {
            let list = self.get(&lease.list).await?;
            if const_hex::encode(Sha256::digest(&list)) != lease.list {
                return Err("its list of proofs was altered".into());
            }
            let hashes: Vec<ClaimsHash> = serde_json::from_str(&list)?;
            for hash in &hashes {
                if !self.intake.knows(hash) {
                    let json = self.get(&hash.to_string()).await?;
                    let proof = Proof::verify(&json, Some(std::slice::from_ref(&self.node)))?;
                    if proof.seal.claims_hash != *hash {
                        return Err("one of its proofs was swapped for another".into());
                    }
                    tokio::task::block_in_place(|| self.intake.learn(&proof))?;
                }
            }
            self.intake.put_in_force(&hashes);
        }
        (self.list, self.issued_ms) = (lease.list, lease.issued_ms);
        self.intake.renew();
        Ok(())
    }

    async fn get(&mut self, name: &str) -> Result<String, Failure> {
        let value = self.store.get(key(&self.prefix, &self.node.to_bytes(), name)).await?;
        Ok(value.ok_or("the node is not publishing; is its agent running, with the same key prefix?")?)
    }
}
