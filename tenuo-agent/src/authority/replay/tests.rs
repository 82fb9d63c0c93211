use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::*;

const START: i64 = 1_800_000_000;

fn proof(n: u8, window: i64) -> Claim {
    let mut bytes = [n; 64];
    bytes[..8].copy_from_slice(&window.to_be_bytes());
    Claim::proof(&Signature::from_bytes(&bytes).unwrap(), window)
}

fn approval(n: u8) -> Claim {
    Claim {
        kind: Kind::Approval,
        id: [n; 48],
        made_at: START,
        usable_from: START - 30,
        usable_until: START + 300,
    }
}

#[test]
fn a_torn_record_loses_no_other() {
    let dir = TempDir::new().unwrap();
    let spend = |n| Embedded::open(dir.path(), START).unwrap().spend(&[proof(n, START)]).unwrap();
    assert_eq!(spend(1), Spending::Spent);
    let journal = dir.path().join(format!("replay/{}.proofs", START + 90));
    fs::write(&journal, [fs::read(&journal).unwrap(), vec![0; 5]].concat()).unwrap();
    let replayed = Spending::Replayed(Kind::Proof);
    assert_eq!([spend(2), spend(1), spend(2)], [Spending::Spent, replayed, replayed]);
}

#[test]
fn expired_claims_leave_the_disk_and_a_clock_that_steps_back_revives_none() {
    let dir = TempDir::new().unwrap();
    let (store, next_year) = (Embedded::open(dir.path(), START).unwrap(), START + 365 * 86_400);
    for claim in [proof(1, START), approval(1), proof(1, next_year)] {
        assert_eq!(store.spend(&[claim]).unwrap(), Spending::Spent);
    }
    let at = Instant::now();
    store.forget_expired(START, at).unwrap();
    store.forget_expired(next_year + 600, at + Duration::from_secs(365 * 86_400)).unwrap();
    assert_eq!(fs::read_dir(dir.path().join("replay")).unwrap().count(), 1);
    drop(store);
    let store = Embedded::open(dir.path(), START).unwrap();
    assert_eq!(store.spend(&[proof(1, START)]).unwrap(), Spending::Unknown);
    assert_eq!(store.spend(&[approval(1)]).unwrap(), Spending::Unknown);
    assert_eq!(store.spend(&[proof(1, START + 60)]).unwrap(), Spending::Spent);
}

#[test]
fn a_clock_that_steps_forward_and_back_makes_the_store_forget_and_refuse_nothing() {
    let dir = TempDir::new().unwrap();
    let (store, at) = (Embedded::open(dir.path(), START).unwrap(), Instant::now());
    assert_eq!(store.spend(&[approval(1), proof(1, START)]).unwrap(), Spending::Spent);
    for seconds in [0, 60] {
        store.forget_expired(START + 365 * 86_400, at + Duration::from_secs(seconds)).unwrap();
    }
    assert_eq!(store.spend(&[approval(1)]).unwrap(), Spending::Replayed(Kind::Approval));
    assert_eq!(store.spend(&[proof(1, START)]).unwrap(), Spending::Replayed(Kind::Proof));
    assert_eq!(store.spend(&[approval(2), proof(2, START)]).unwrap(), Spending::Spent);
}

#[test]
fn a_lost_store_recovers_by_itself() {
    let dir = TempDir::new().unwrap();
    drop(Embedded::open(dir.path(), START).unwrap());
    fs::remove_dir_all(dir.path().join("replay")).unwrap();
    let store = Embedded::open(dir.path(), START).unwrap();
    assert_eq!(store.spend(&[proof(1, START + 60)]).unwrap(), Spending::Unknown);
    assert_eq!(store.spend(&[proof(1, START + 90)]).unwrap(), Spending::Spent);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(16) })]

    #[test]
    fn spending_is_all_or_nothing_across_restarts(calls in prop::collection::vec((prop::option::of(0..6u8), 0..6u8, 0..2i64, 0..8), 24)) {
        let dir = TempDir::new().unwrap();
        let (mut store, mut spent) = (Embedded::open(dir.path(), START).unwrap(), HashSet::new());
        for (approved, signed, window, restart) in calls {
            if restart == 0 {
                drop(store);
                store = Embedded::open(dir.path(), START).unwrap();
                store.forget_expired(START + 89, Instant::now()).unwrap();
            }
            let claims: Vec<_> = approved.map(approval).into_iter().chain([proof(signed, START + 30 * window)]).collect();
            let replayed = claims.iter().find(|claim| spent.contains(&claim.id)).map(|claim| Spending::Replayed(claim.kind));
            prop_assert_eq!(store.spend(&claims).unwrap(), replayed.unwrap_or(Spending::Spent));
            spent.extend(claims.iter().filter(|_| replayed.is_none()).map(|claim| claim.id));
        }
    }
}
