//! Receipts, checkpoints, proofs and replay files. No change to them may be believed, or bring a call back.

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tenuo::SigningKey;
use tenuo::receipt::{RECEIPT_VERSION, Receipt, ReceiptPayload};
use tenuo_agent::authority::Outcome;
use tenuo_agent::keys;
use tenuo_agent::proof::{NodeKey, Proof};
use tenuo_agent::receipts::{Entry, Label, NO_CHAIN, Place, Receipts, Report, Verification, export};

use super::bench::Bench;
use super::{Check, Target, assert_printable, repo_text, seed};

pub const TARGET: Target = Target {
    name: "stored",
    words: r#"{"receipt":" tenuo-agent/1? seq= count. proof= denials 18446744073709551615 \u001b null "seal":
        "lost_at": "deleted": "verdict":"closed", $serde_json::private::RawValue"#,
    seeds,
    start,
};

const PROOF: &str = "tests/fixtures/stored/0.1.0";
const ENTRIES: u64 = 2;

fn key() -> SigningKey {
    SigningKey::from_bytes(&[1; 32])
}

fn payload(time: i64) -> ReceiptPayload {
    ReceiptPayload::allow(NO_CHAIN.into(), "tool:a", time, "1", [0; 64])
}

/// A log and its checkpoint.
fn original() -> [Vec<u8>; 2] {
    let folder = Folder::new();
    let receipts = Receipts::open(&folder.log, &key(), false).unwrap();
    (0..ENTRIES).for_each(|time| drop(receipts.write(payload(time.cast_signed()), Label::default())));
    receipts.checkpoint(0).unwrap();
    [&folder.log, &folder.checkpoint].map(|path| fs::read(path).unwrap())
}

fn seeds() -> Vec<Vec<u8>> {
    let [log, checkpoint] = original();
    let first = const_hex::decode(log.split(|&byte| byte == b'\n').next().unwrap()).unwrap();
    let receipt: Receipt = ciborium::from_reader(&first[..]).unwrap();
    let mut newer = receipt.payload.clone();
    let version = newer.windows(2).position(|pair| pair == b"1?").unwrap();
    newer[version] = b'2';
    vec![
        seed(0, &log),
        seed(0, &log[..log.len() - 9]),
        seed(1, checkpoint),
        seed(2, newer),
        seed(2, receipt.payload),
        seed(3, "a=b&seq=9 é"),
        seed(4, repo_text(&format!("{PROOF}/proof.json"))),
        seed(5, r#"{"format":"tenuo-agent.replay.v1","lost_at":5,"deleted":[[1,2]]}"#),
        seed(6, [0; 21]),
    ]
}

fn start() -> Check {
    let [log, checkpoint] = original();
    let dir = TempDir::new().unwrap();
    let node = NodeKey::open(dir.path()).unwrap();
    let signer = [keys::parse_public(&repo_text(&format!("{PROOF}/state/node.pub"))).unwrap()];
    let genuine = Proof::verify(&repo_text(&format!("{PROOF}/proof.json")), Some(&signer)).unwrap();
    Box::new(move |input| {
        let Some((kind, bytes)) = input.split_first() else { return false };
        let text = String::from_utf8_lossy(bytes);
        match kind % 7 {
            0 => changed_log(bytes, &checkpoint),
            1 => changed_checkpoint(&log, bytes),
            2 => signed_payload(bytes),
            3 => label(&text),
            4 => {
                signs_and_verifies(&text, &node);
                let Ok(proof) = Proof::verify(&text, Some(&signer)) else { return false };
                let times = [&proof, &genuine].map(|proof| proof.seal.issued_at.timestamp());
                assert_eq!((&proof.claims, times[0]), (&genuine.claims, times[1]));
                true
            }
            5 => replay(|file| (file.extension().unwrap() == "json").then(|| bytes.into())),
            _ => replay(|file| {
                (file.extension()? != "json").then(|| [&fs::read(file).unwrap(), bytes].concat())
            }),
        }
    })
}

struct Folder {
    log: PathBuf,
    checkpoint: PathBuf,
    _dir: TempDir,
}

impl Folder {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        Self { log: dir.path().join("x.jsonl"), checkpoint: dir.path().join("x.checkpoint.json"), _dir: dir }
    }

    /// The report, and what `read` makes of each good entry.
    fn verify<T: Send>(&self, read: impl Fn(Place, &Entry) -> T + Sync) -> Option<(Report, Vec<T>)> {
        let (log, signer, mut entries) = (self.log.clone(), Some(key().public_key()), Vec::new());
        let report = Verification { log, signer, ..Verification::default() }.run(read, |entry| {
            entries.push(entry);
            ControlFlow::Continue(())
        });
        Some((report.ok()?, entries))
    }
}

fn changed_log(log: &[u8], checkpoint: &[u8]) -> bool {
    let folder = Folder::new();
    fs::write(&folder.log, log).unwrap();
    fs::write(&folder.checkpoint, checkpoint).unwrap();
    let (before, numbers) = folder.verify(|_, entry| entry.sequence().unwrap()).unwrap();
    assert!(numbers.into_iter().eq(1..=before.entries) && (!before.valid || before.entries == ENTRIES));

    // A writer that goes on from a sound log loses none of it.
    fs::remove_file(&folder.checkpoint).unwrap();
    let was_sound = before.fault.is_none_or(|fault| fault.line.is_none());
    if let Ok(receipts) = Receipts::open(&folder.log, &key(), false) {
        receipts.write(payload(9), Label::default()).unwrap();
        let (after, _) = folder.verify(|_, _| ()).unwrap();
        assert!(!was_sound || (after.valid && after.entries == before.entries + 1), "{after:?}");
    }
    before.valid
}

fn changed_checkpoint(log: &[u8], checkpoint: &[u8]) -> bool {
    let folder = Folder::new();
    fs::write(&folder.checkpoint, checkpoint).unwrap();
    let is_valid = |log: &[u8]| {
        fs::write(&folder.log, log).unwrap();
        folder.verify(|_, _| ()).is_some_and(|(report, _)| report.valid)
    };
    assert!(!is_valid(log.split_inclusive(|&byte| byte == b'\n').next().unwrap()), "a cut is hidden");
    is_valid(log)
}

/// Another program's receipt may hold anything.
fn signed_payload(payload: &[u8]) -> bool {
    let signature = key().sign(&Receipt::signing_preimage(RECEIPT_VERSION, payload));
    let (payload, signer_key) = (payload.into(), key().public_key());
    let receipt = Receipt { receipt_version: RECEIPT_VERSION, payload, signer_key, signature };
    let mut bytes = Vec::new();
    ciborium::into_writer(&receipt, &mut bytes).unwrap();
    let entry = Entry::read(const_hex::encode(bytes).as_bytes());
    if entry.as_ref().is_err_and(|bad| bad.to_string().contains("newer")) {
        let id = receipt.verify_signature().unwrap().authorizer_id.unwrap();
        assert!(id.starts_with("tenuo-agent/") && !id.starts_with("tenuo-agent/1?"), "{id}");
        return false;
    }
    let exported =
        entry.ok().map(|entry| export(Place { file: Path::new("x"), line: 1 }, &entry)["action"].clone());
    assert_eq!(exported, receipt.verify_signature().ok().map(|payload| payload.action.into()));
    exported.is_some()
}

/// A sandbox chooses the destination, and must not get to name anything else.
fn label(text: &str) -> bool {
    let (folder, mut label) = (Folder::new(), Label::default());
    label.push(Label::DESTINATION, text);
    Receipts::open(&folder.log, &key(), false).unwrap().write(payload(0), label).unwrap();
    let (_, labels) = folder.verify(|_, entry| entry.label().pairs().collect::<Vec<_>>()).unwrap();
    assert_eq!(labels, [[(Label::DESTINATION.into(), text.into()), (Label::SEQUENCE.into(), "1".into())]]);
    true
}

fn signs_and_verifies(json: &str, node: &NodeKey) {
    if let Ok(Proof { claims, .. }) = serde_json::from_str(json) {
        assert_printable(&claims);
        let proof = node.prove(claims);
        assert_eq!(Proof::verify(&proof.to_json(), None).unwrap(), proof);
    }
}

/// Spends a proof, changes the store's files, and sends the proof again.
fn replay(changed: impl Fn(&Path) -> Option<Vec<u8>>) -> bool {
    let bench = Bench::new(&[]);
    let outcome = |authority| bench.decide(&authority, Vec::new(), &Bench::call()).decision.outcome;
    outcome(bench.open().unwrap());
    for file in fs::read_dir(bench.dir.path().join("middleware/replay")).unwrap() {
        let path = file.unwrap().path();
        changed(&path).into_iter().for_each(|bytes| fs::write(&path, bytes).unwrap());
    }
    bench.open().map(|authority| assert_ne!(outcome(authority), Outcome::Allowed)).is_some()
}
