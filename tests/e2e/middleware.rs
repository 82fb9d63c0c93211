//! `serve`, `policy`, `revoke` and `receipts`, driven over gRPC by Python with PyPI's `tenuo`.
//!
//! Each test runs a class of `tests/python/middleware` in a lab of its own.

use std::process::Command;

use tenuo_tests::{Lab, Run, tools};

fn python(lab: &Lab, class: &str) -> Command {
    let mut command = lab.command(tools::python("current"));
    command
        .args(["-B", "-m", "unittest", class])
        .env("PYTHONPATH", tools::repo("tests/python/middleware"))
        .env("TENUO_AGENT", tools::agent());
    command
}

macro_rules! classes {
    ($($test:ident: $class:literal,)*) => {
        $(#[test]
        fn $test() {
            python(&Lab::new(), $class).run().ok();
        })*
    };
}

classes! {
    warrants_get_the_right_decisions: "test_decisions.Warrants",
    approvals_are_counted_and_spent_once: "test_decisions.Approvals",
    what_is_forwarded_is_what_was_checked: "test_decisions.Bodies",
    openshells_contract_is_kept: "test_contract.Contract",
    results_are_limited_and_signed_for: "test_contract.Results",
    policy_reloads_and_never_rolls_back: "test_policy",
    receipts_account_for_every_call: "test_receipts",
    replay_state_survives_on_disk: "test_replay.Embedded",
    a_preserved_proof_works_downstream: "test_preserve",
}

#[test]
#[ignore = "needs Valkey from conda-forge"]
fn replicas_share_replay_state_through_valkey() {
    python(&Lab::new(), "test_replay.Valkey").env("VALKEY_BIN", tools::installed("valkey/bin")).run().ok();
}
