//! The fuzz targets, on their seeds and on what they once found.

use tenuo_tests::fuzz::TARGETS;

#[test]
fn each_target_agrees_with_its_oracle_and_takes_some_seeds_but_not_all() {
    for target in TARGETS {
        let mut check = (target.start)();
        let taken: Vec<_> = (target.seeds)().iter().map(|seed| check(seed)).collect();
        assert!(taken.contains(&true) && taken.contains(&false), "{}: {taken:?}", target.name);
    }
}
