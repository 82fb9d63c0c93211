use nix::sys::signal::Signal;
use tenuo_tests::{Lab, Run, eventually};

#[test]
fn every_outcome_is_as_expected_and_the_callers_host_is_untouched() {
    let lab = Lab::new();
    let seen =
        || lab.command("sh").args(["-c", "ip -o address; ls -R .; cat /proc/self/mounts"]).run().ok().stdout;
    let before = seen();
    let report = lab.agent("demo --format json").env("PATH", "/nonexistent").run().ok().json();
    assert_eq!(report["as_expected"], true);
    let observed: Vec<_> =
        report["lines"].as_array().unwrap().iter().map(|line| line["observed"].to_string()).collect();
    for outcome in [
        "tenuo_missing_warrant",
        "tenuo_approval_replayed",
        "tenuo_revoked",
        "tenuo_path_unproven",
        "kernel closed, policy closed",
        "by the kernel",
        "not in the sandbox",
        "by Landlock",
    ] {
        assert!(observed.iter().any(|line| line.contains(outcome)), "{outcome}: {report:#}");
    }
    assert_eq!(seen(), before);
}

#[test]
fn an_outcome_that_is_not_as_expected_fails_the_demo() {
    use tenuo_agent::confine::syscalls::compile;
    let lab = Lab::new();
    // Landlock then reports success and enforces nothing.
    let pretend = compile(
        [(libc::SYS_landlock_restrict_self, Vec::new())].into(),
        seccompiler::SeccompAction::Errno(0),
    );
    seccompiler::apply_filter(&pretend.unwrap()).unwrap();
    let ran = lab.agent("demo").run().expect_status(1);
    assert!(ran.stdout.contains("UNEXPECTED  read the credential file"), "{ran}");
}

#[test]
fn the_commands_that_keep_prints_work_and_a_kill_leaves_no_process() {
    let lab = Lab::new();
    let mut demo = lab.agent("demo --keep").start();
    let output = demo.wait_for("demo receipts verify").output();
    let commands: Vec<_> = output.lines().filter(|line| line.starts_with("  demo")).collect();
    let script = commands
        .join("; echo status=$?\n")
        .replace("sudo ", "")
        .replace("demo approve", "demo approve --yes");
    let ran = lab.command("bash").args(["-c", &script]).run().ok();
    let statuses: Vec<_> = ran.stdout.lines().filter_map(|line| line.strip_prefix("status=")).collect();
    // The first restart is held, and the raw connection is refused.
    assert_eq!(statuses, ["0", "0", "0", "1", "0", "0", "1", "0", "0", "0"], "{ran}");

    let namespace = |pid: &dyn std::fmt::Display| std::fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    let host = tenuo_agent::sys::netns::NetNs::of_process(demo.pid()).unwrap();
    let name = Some(format!("net:[{}]", host.inode()).into());
    demo.signal(Signal::SIGKILL);
    eventually("the demo's processes to end", || {
        procfs::process::all_processes()
            .unwrap()
            .flatten()
            .all(|process| namespace(&process.pid) != name)
            .then_some(())
    });
}
