//! Replay state, on disk and in Valkey, and a node's lease. The store is told the time, so its claims never age.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use redis::TypedCommands;
use serde_json::{Value, json};
use tenuo::approval::ApprovalPayload;
use tenuo::{Signature, SigningKey};
use tenuo_agent::authority::DEFAULT_KEY_PREFIX;
use tenuo_agent::authority::replay::{Claim, Kind, ReplayError, ReplayStore, Spending};
use tenuo_agent::keys;
use tenuo_agent::text::error_chain;
use tenuo_agent::valkey::ValkeySettings;
use tenuo_tests::{Background, Lab, Run, eventually};

use super::{UPGRADE, each_release, json, only};

pub const THEN: i64 = 1_800_000_000;
const URL: &str = "redis://127.0.0.1";
const DIR: &str = "state/middleware";
const REPLAYED: [Spending; 2] = [Spending::Replayed(Kind::Proof), Spending::Replayed(Kind::Approval)];

fn proof(number: u8, window: i64) -> Claim {
    Claim::proof(&Signature::from_bytes(&[number; 64]).unwrap(), window)
}

fn claims(number: u8) -> [Claim; 2] {
    let approval = ApprovalPayload {
        version: 1,
        request_hash: [0; 32],
        nonce: [number; 16],
        external_id: String::new(),
        approved_at: THEN as u64,
        expires_at: THEN as u64 + 300,
        extensions: None,
    };
    [proof(number, THEN), Claim::approval(&SigningKey::from_bytes(&[1; 32]).public_key(), &approval)]
}

/// Opens the store, spends each claim, and forgets what has expired.
fn spend(dir: &Path, url: Option<&str>, claims: &[Claim]) -> Result<Vec<Spending>, ReplayError> {
    let settings = ValkeySettings::new(url.map(Into::into), Vec::new(), None, DEFAULT_KEY_PREFIX).unwrap();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let (store, mut answers) = (ReplayStore::open(dir, settings.as_ref(), THEN).await?, Vec::new());
        for claim in claims {
            answers.push(store.spend(vec![claim.clone()], THEN).await?);
        }
        store.upkeep(THEN).await?;
        if let ReplayStore::Embedded(store, _) = store {
            store.forget_expired(THEN, Instant::now() + Duration::from_secs(3600))?;
        }
        Ok(answers)
    })
}

pub fn record(lab: &Lab, store: &Valkey, of_node: Keys) {
    spend(&lab.path(DIR), None, &[proof(1, THEN - 3600)]).unwrap();
    // One folder holds the files of both stores, but a change of store there would count as a loss.
    for (dir, url) in [(DIR, None), ("shared", Some(URL))] {
        assert_eq!(spend(&lab.path(dir), url, &claims(1)).unwrap(), [Spending::Spent; 2]);
    }
    lab.command("cp").arg(only(lab, "shared/valkey-*.json")).arg(DIR).run().ok();
    let dump = |key: &str| redis::cmd("DUMP").arg(key).query::<Vec<u8>>(&mut store.connect()).unwrap();
    let dumps: Keys =
        store.keys("{tenuo-*").map(|key| (key.clone(), const_hex::encode(dump(&key)))).collect();
    lab.write("valkey.json", format!("{:#}\n", json!({"strings": of_node, "dumps": dumps})));
}

#[test]
fn what_was_spent_on_disk_stays_spent() {
    each_release(|lab| {
        let answers = |claims: &[Claim]| spend(&lab.path(DIR), None, claims).unwrap();
        assert_eq!(answers(&claims(1)), REPLAYED);
        assert_eq!(answers(&claims(2)), [Spending::Spent; 2]);
        assert_eq!(answers(&[proof(1, THEN - 3600)]), [Spending::Unknown]);
    });
    each_release(|lab| {
        // As a replica that only ever used Valkey left it.
        lab.command("rm").args(["-r", "replay", "replay.lock"]).current_dir(lab.path(DIR)).run().ok();
        assert_eq!(spend(&lab.path(DIR), None, &claims(2)).unwrap(), [Spending::Unknown; 2]);
    });
}

#[test]
#[ignore = "needs Valkey from conda-forge"]
fn what_was_spent_in_valkey_stays_spent_and_a_newer_store_is_refused() {
    each_release(|lab| {
        let store = Valkey::start(lab);
        let answers = |number| spend(&lab.path(DIR), Some(URL), &claims(number));
        store.restore(lab);
        std::fs::remove_dir_all(lab.path(DIR).join("replay")).unwrap();
        assert_eq!(answers(1).unwrap(), REPLAYED);
        assert_eq!(answers(2).unwrap(), [Spending::Spent; 2]);
        let record = store.keys("*:store").next().unwrap();
        store.connect().hset(record, "format", 99).unwrap();
        assert!(error_chain(&answers(3).unwrap_err()).0.contains(UPGRADE));
    });
    each_release(|lab| {
        // Straight after the store on disk, which may have spent the second.
        let store = Valkey::start(lab);
        store.restore(lab);
        let answers = |number| spend(&lab.path(DIR), Some(URL), &claims(number)).unwrap();
        assert_eq!([answers(1), answers(2)], [REPLAYED, [Spending::Unknown; 2]]);
    });
    each_release(|lab| {
        let _emptied = Valkey::start(lab);
        std::fs::remove_dir_all(lab.path(DIR).join("replay")).unwrap();
        assert_eq!(spend(&lab.path(DIR), Some(URL), &claims(1)).unwrap(), [Spending::Unknown; 2]);
    });
}

#[test]
#[ignore = "needs Valkey from conda-forge"]
fn a_lease_leads_to_its_proofs_once_it_is_renewed_and_a_newer_one_is_refused() {
    each_release(|lab| {
        let store = Valkey::start(lab);
        store.restore(lab);
        let key = store.keys("*:lease").next().unwrap();
        let mut lease: Value = serde_json::from_str(&store.connect().get(&key).unwrap().unwrap()).unwrap();
        let replica = |state: &str| {
            let flags = format!("--replay-redis-url {URL} --node-key state/node.pub");
            let mut serve = lab.agent(&format!("serve --insecure-dev --policy trust.json {flags}"));
            serve.env("TENUO_STATE_DIR", state).start()
        };
        let mut running = replica("replica");
        running.wait_for("more than 5 seconds");

        let node = keys::read_secret(&lab.path("state/node.key")).unwrap();
        let stored = lab.path("replica/receipts/proofs");
        eventually("the replica to store the proof", || {
            let now = tenuo_agent::clock::unix_now() * 1000;
            let [format, list] = ["format", "list"].map(|member| lease[member].as_str().unwrap());
            let signature = node.sign_raw(format!("{format} {list} {now} {DEFAULT_KEY_PREFIX}").as_bytes());
            (lease["issued_ms"], lease["signature"]) =
                (now.into(), const_hex::encode(signature.to_bytes()).into());
            store.connect().set(&key, lease.to_string()).unwrap();
            stored.read_dir().ok()?.flatten().find(|file| file.path().extension().is_some())
        });
        assert_eq!(json(only(lab, "replica/receipts/proofs/*.json"))["sandbox"], "box");

        drop(running);
        store.connect().set(&key, r#"{"format":"tenuo-agent.lease.v99"}"#).unwrap();
        replica("other").wait_for(UPGRADE);
    });
}

pub type Keys = BTreeMap<String, String>;

pub struct Valkey {
    _server: Background,
}

impl Valkey {
    pub fn start(lab: &Lab) -> Self {
        Self { _server: tenuo_tests::Valkey::on_loopback(lab) }
    }

    /// A node's keys, while its lease lasts.
    pub fn published(&self) -> Keys {
        eventually("a lease on a proof", || {
            let with_value = |key: String| Some((key.clone(), self.connect().get(key).unwrap()?));
            let keys: Keys = self.keys("*{node-*").filter_map(with_value).collect();
            let (key, lease) = keys.iter().find(|(key, _)| key.ends_with(":lease"))?;
            let lease: Value = serde_json::from_str(lease).unwrap();
            let list = keys.get(&key.replace(":lease", &format!(":{}", lease["list"].as_str()?)))?;
            (list != "[]").then(|| keys.clone())
        })
    }

    fn connect(&self) -> redis::Connection {
        redis::Client::open(URL).unwrap().get_connection().unwrap()
    }

    fn keys(&self, pattern: &str) -> impl Iterator<Item = String> {
        self.connect().keys(pattern).unwrap().into_iter()
    }

    fn restore(&self, lab: &Lab) {
        let (mut store, recorded) = (self.connect(), json(lab.path("valkey.json")));
        let keys = |kind: &str| serde_json::from_value::<Keys>(recorded[kind].clone()).unwrap();
        keys("strings").iter().for_each(|(key, value)| store.set(key, value).unwrap());
        for (key, dump) in keys("dumps") {
            redis::cmd("RESTORE")
                .arg(key)
                .arg(0)
                .arg(const_hex::decode(dump).unwrap())
                .exec(&mut store)
                .unwrap();
        }
    }
}
