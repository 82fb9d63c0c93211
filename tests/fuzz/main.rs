//! libFuzzer on the target that `TENUO_FUZZ` names. `cargo xtask fuzz` runs it in that target's folder.

#![no_main]

use std::cell::Cell;
use std::fs;

use tenuo_tests::fuzz::{Check, Target};

thread_local! {
    /// Dropped at the exit, or by a panic, so that it cleans up.
    static CHECK: Cell<Option<Check>> = const { Cell::new(None) };
}

fn start() {
    let target = Target::named(&std::env::var("TENUO_FUZZ").unwrap());
    for (number, seed) in (target.seeds)().iter().enumerate() {
        fs::write(format!("corpus/seed-{number}"), seed).unwrap();
    }
    let escaped = |word: &str| word.bytes().map(|byte| format!("\\x{byte:02x}")).collect::<String>();
    let words = target.words.split(' ').filter(|word| !word.is_empty()).chain(["\0"]);
    fs::write("words", words.map(|word| format!("\"{}\"\n", escaped(word))).collect::<String>()).unwrap();
    // libFuzzer's hook would abort before anything is dropped.
    drop(std::panic::take_hook());
    CHECK.set(Some((target.start)()));
}

libfuzzer_sys::fuzz_target!(init: start(), |input: &[u8]| {
    let mut check = CHECK.take().unwrap();
    check(input);
    CHECK.set(Some(check));
});
