use std::fs;
use std::ops::ControlFlow;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::*;

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn log(&self) -> PathBuf {
        self.0.path().join("x.jsonl")
    }

    fn open(&self) -> Log {
        Log::open(&self.log(), &SigningKey::from_bytes(&[1; 32])).unwrap()
    }

    fn verify(&self, partial: bool) -> Report {
        let verification = Verification { log: self.log(), partial, ..Verification::default() };
        verification.run(|_, _| (), ControlFlow::Continue).unwrap()
    }
}

fn append(log: &Log, entries: usize) {
    for _ in 0..entries {
        let payload = ReceiptPayload::allow(NO_CHAIN.into(), "tool:a", 0, "1", [0; 64]);
        log.append(Payload::Decision(payload), Label::default()).unwrap();
    }
}

#[test]
fn rotation_keeps_the_chain_across_restarts() {
    let folder = Folder::new();
    for _ in 0..3 {
        let mut log = folder.open();
        log.segment_bytes = 1;
        append(&log, 2);
        log.checkpoint(0).unwrap();
    }
    append(&folder.open(), 1);
    let report = folder.verify(false);
    assert_eq!((report.valid, report.entries, report.checkpoints), (true, 7, 1));

    fs::remove_file(files::segment(&folder.log(), 2)).unwrap();
    assert!(!folder.verify(false).valid);
    assert_eq!(folder.verify(true).entries, 5);
    fs::remove_file(files::segment(&folder.log(), 4)).unwrap();
    fs::write(files::segment(&folder.log(), 6), "").unwrap();
    assert!(!folder.verify(true).valid, "the checkpoint's entry is gone");
}

#[test]
fn a_log_whose_folder_is_gone_takes_no_receipt_until_it_is_back() {
    let folder = Folder::new();
    let log = folder.open();
    append(&log, 1);
    fs::remove_dir_all(folder.0.path()).unwrap();
    fs::write(folder.0.path(), "").unwrap();
    log.sync().unwrap_err();
    let payload = ReceiptPayload::allow(NO_CHAIN.into(), "tool:a", 0, "1", [0; 64]);
    assert!(log.append(Payload::Decision(payload), Label::default()).is_err() && !log.is_healthy());

    fs::remove_file(folder.0.path()).and_then(|()| fs::create_dir(folder.0.path())).unwrap();
    log.sync().unwrap();
    append(&log, 1);
    assert_eq!((log.is_healthy(), folder.verify(true).entries), (true, 1));
}

#[test]
fn an_archive_and_what_is_left_verify_and_the_chain_goes_on() {
    let (folder, old) = (Folder::new(), Folder::new());
    for round in 0..3 {
        let mut log = folder.open();
        log.segment_bytes = 1;
        append(&log, 2);
        log.checkpoint(0).unwrap();
        Archive::open(&folder.log(), old.0.path()).unwrap().take().unwrap();
        let (archived, left) = (old.verify(false), folder.verify(true));
        assert_eq!((archived.valid, archived.entries, left.valid, left.entries), (true, 2 * round, true, 2));
    }
    let other = Folder::new();
    Log::open(&other.log(), &SigningKey::generate()).unwrap();
    for taken in [&folder, &other] {
        assert!(matches!(Archive::open(&folder.log(), taken.0.path()), Err(ReceiptError::Occupied(_))));
    }
}

#[test]
fn a_restart_does_not_cover_up_a_cut() {
    let folder = Folder::new();
    let log = folder.open();
    append(&log, 1);
    let shorter = fs::read(folder.log()).unwrap();
    append(&log, 1);
    log.checkpoint(0).unwrap();
    drop(log);
    fs::write(folder.log(), shorter).unwrap();
    let log = folder.open();
    log.append(Payload::Decision(ReceiptPayload::allow(vec![], "tool:b", 1, "", [0; 64])), Label::default())
        .unwrap();
    log.checkpoint(1).unwrap();
    assert!(folder.verify(false).fault.unwrap().problem.contains("cut"));
}

#[test]
fn a_log_that_is_moved_away_goes_on_in_a_new_file() {
    let folder = Folder::new();
    let log = folder.open();
    append(&log, 1);
    fs::rename(folder.log(), files::segment(&folder.log(), 1)).unwrap();
    log.sync().unwrap();
    append(&log, 1);
    assert_eq!(folder.verify(false).entries, 2);
}

#[test]
fn a_file_that_is_not_this_keys_log_is_left_alone() {
    let folder = Folder::new();
    append(&folder.open(), 1);
    assert!(matches!(Log::open(&folder.log(), &SigningKey::generate()), Err(ReceiptError::OtherKey(_))));
    for text in ["notes", "notes\n", "notes\nabc"] {
        fs::write(folder.log(), text).unwrap();
        assert!(matches!(Log::open(&folder.log(), &SigningKey::generate()), Err(ReceiptError::BadTail(_))));
        assert_eq!(fs::read_to_string(folder.log()).unwrap(), text);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(32) })]

    #[test]
    fn a_log_cut_anywhere_resumes(cut: prop::sample::Index, zeros in 0..3usize) {
        let folder = Folder::new();
        append(&folder.open(), 3);
        let mut bytes = fs::read(folder.log()).unwrap();
        bytes.truncate(cut.index(bytes.len()));
        let whole = bytes.iter().filter(|&&b| b == b'\n').count() as u64;
        fs::write(folder.log(), [bytes, vec![0; zeros]].concat()).unwrap();
        prop_assert!(folder.verify(false).valid);
        append(&folder.open(), 1);
        let report = folder.verify(false);
        prop_assert!(report.valid && report.entries > whole, "{report:?}");
    }

    #[test]
    fn a_label_holds_any_text(first: String, second: String) {
        let mut label = Label::default();
        label.push(Label::DESTINATION, &first);
        label.push(Label::SANDBOX, &second);
        let label = Label::read(&String::from(label));
        prop_assert_eq!((label.get(Label::DESTINATION), label.get(Label::SANDBOX)), (Some(first), Some(second)));
    }
}
