//! Decisions in process, each with its replay check and its receipt on file.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};
use tenuo::{SignedRevocationList, WarrantId};
use tenuo_agent::authority::{Authority, Request, Settings};
use tenuo_agent::clock::unix_now;
use tenuo_tests::Lab;
use tokio::runtime::Runtime;

use crate::Options;
use crate::calls::{self, Issuer, Kind};
use crate::samples::{Samples, interleave, seconds};
use crate::stock::Stock;
use crate::table::{Row, Target, Unit};

const ROUNDS: usize = 50;
const SANDBOXES: usize = 16;

pub fn usual(lab: &Lab, options: &Options) {
    for (depth, times) in [(1, 3.0), (3, 5.0), (8, 9.0)] {
        let path = format!("Decision in process, depth {depth}");
        against_stock(lab, options, &path, Kind::Plain, depth, Target::Times(times));
    }
}

pub fn unusual(lab: &Lab, options: &Options) {
    for (name, kind, target) in [
        ("Chain seen for the first time", Kind::FirstSeen, Target::Times(1.0)),
        ("Wrong proof", Kind::WrongProof, Target::Times(1.0)),
        ("Regex constraint", Kind::Regex, Target::None),
        ("Call with an approval", Kind::Approved, Target::None),
    ] {
        for depth in [1, 8] {
            against_stock(lab, options, &format!("{name}, depth {depth}"), kind, depth, target);
        }
    }
}

pub fn bodies(lab: &Lab, options: &Options) {
    against_stock(lab, options, "Body of 200 bytes (`tools/list`)", Kind::Listing, 1, Target::None);
    for kib in [4, 60, 256] {
        let kind = Kind::Padded((kib << 10) - 1500);
        against_stock(lab, options, &format!("Body of {kib} KiB"), kind, 1, Target::None);
    }
}

fn against_stock(lab: &Lab, options: &Options, path: &str, kind: Kind, depth: usize, target: Target) {
    let (issuer, runtime) = (Issuer::generate(), crate::runtime());
    let ours = Ours::open(lab, &runtime, path, &issuer.policy(SANDBOXES));
    let stock = Stock::new(issuer.root.public_key(), &lab.path("stock.jsonl"));
    let calls = issuer.calls(kind, depth);
    let round = |side, count| {
        let time = |(number, body): (usize, &Vec<u8>)| {
            let (sandbox, mut is_allowed) = (calls::sandbox_id(number % SANDBOXES), false);
            let took = seconds(|| match side {
                0 => is_allowed = ours.allows(&sandbox, body),
                _ => is_allowed = runtime.block_on(stock.decide(body)).is_some(),
            });
            assert_eq!(is_allowed, kind != Kind::WrongProof, "side {side} of {path}");
            took
        };
        calls.take(count).iter().enumerate().map(time).collect::<Vec<_>>()
    };
    round(0, 256);
    let per_round = if kind == Kind::Plain { 100 } else { 20 };
    let [ours, stock] = interleave(options.scaled(ROUNDS), |side| round(side, per_round));
    Row::new(path, Unit::Seconds, &ours).against("stock", &stock).print(target);
}

pub fn large_state(lab: &Lab, options: &Options) {
    let (issuer, runtime) = (Issuer::generate(), crate::runtime());
    let mut policy = issuer.policy(10_000);
    let revoked = (0..100_000).map(|_| WarrantId::new().to_string());
    let list = SignedRevocationList::builder().revoke_all(revoked).build(&issuer.root).unwrap();
    policy["revocations"] = json!([{"signed_list_base64": list.to_base64().unwrap()}]);
    // Journals, named by their end, for the window of the calls below and for the next.
    for window in 0..2 {
        let mut records = vec![0; 16 * 500_000];
        aws_lc_rs::rand::fill(&mut records).unwrap();
        let end = (unix_now() / 30 + window) * 30 + 90;
        lab.write(&format!("large/middleware/replay/{end}.proofs"), records);
    }
    let large = Ours::open(lab, &runtime, "large", &policy);
    let empty = Ours::open(lab, &runtime, "empty", &issuer.policy(1));
    let (calls, mut number) = (issuer.calls(Kind::Plain, 3), 0);
    let mut round = |side: usize, count| -> Vec<f64> {
        let (ours, sandboxes) = [(&large, 10_000), (&empty, 1)][side];
        let time = |body: &Vec<u8>| {
            number += 7919;
            let sandbox = calls::sandbox_id(number % sandboxes);
            seconds(|| assert!(ours.allows(&sandbox, body)))
        };
        calls.take(count).iter().map(time).collect()
    };
    interleave::<2>(1, |side| round(side, 256));
    let [full, none] = interleave(options.scaled(ROUNDS), |side| round(side, 100));
    let path = "10,000 sandboxes, a million replay entries, 100,000 revoked ids";
    Row::new(path, Unit::Seconds, &full).against("ourselves, empty", &none).print(Target::Flat);

    let (mut during, mut reloads) = (Samples::default(), Samples::default());
    for version in 2..2 + options.scaled(10) {
        policy["version"] = version.into();
        lab.write("large/policy.json", policy.to_string());
        let (is_done, live, mut times) = (AtomicBool::new(false), large.authority.policy(), Vec::new());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                reloads.push(vec![seconds(|| drop(live.reload()))]);
                is_done.store(true, Relaxed);
            });
            while !is_done.load(Relaxed) {
                times.extend(round(0, 10));
            }
        });
        assert_eq!(live.current().version, version as u64);
        during.push(times);
    }
    let (path, slowest) = ("The slowest call during a reload of that policy", during.each(1.0));
    Row::new(path, Unit::Seconds, &slowest).against("the reload", &reloads).print(Target::Times(10.0));
}

struct Ours<'a> {
    authority: Authority,
    runtime: &'a Runtime,
}

impl<'a> Ours<'a> {
    fn open(lab: &Lab, runtime: &'a Runtime, folder: &str, policy: &Value) -> Self {
        let policy = lab.write(&format!("{folder}/policy.json"), policy.to_string());
        let settings = Settings {
            calls_per_sec: None,
            receipt_bytes_per_day: (1 << 60).try_into().ok(),
            ..Settings::new(policy, lab.path(folder))
        };
        Self { authority: runtime.block_on(Authority::open(settings)).unwrap(), runtime }
    }

    fn allows(&self, sandbox_id: &str, body: &[u8]) -> bool {
        let request = Request {
            sandbox_id,
            request_id: sandbox_id,
            method: "POST",
            host: calls::HOST,
            port: calls::PORT,
            path: calls::PATH,
            headers: calls::HEADERS.into(),
            body,
            ..Request::default()
        };
        self.runtime.block_on(self.authority.decide(&request)).decision.denial().is_none()
    }
}
