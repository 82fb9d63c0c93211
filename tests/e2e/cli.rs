use tenuo_tests::{Lab, Run};

#[test]
fn an_unknown_command_is_bad_usage() {
    let ran = Lab::new().agent("frobnicate").run().expect_status(2);
    assert!(ran.stderr.contains("frobnicate"), "{ran}");
}
