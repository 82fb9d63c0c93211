use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use seccompiler::{SeccompAction, SeccompCmpOp};
use serde_json::Value;
use tenuo_agent::confine::syscalls::{Rules, compile, when};
use tenuo_agent::preflight;
use tenuo_tests::{Lab, Run, tools};

/// `preflight --format json`, seeing only the engines in the lab's `bin`.
fn preflight(lab: &Lab) -> Command {
    let mut command = lab.agent("preflight --format json");
    command.env("PATH", lab.path("bin"));
    command
}

#[track_caller]
fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    let found = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name);
    found.unwrap_or_else(|| panic!("no check {name} in {report:#}"))
}

#[track_caller]
fn assert_check(report: &Value, name: &str, status: &str, detail: &str) {
    let check = check(report, name);
    assert_eq!(check["status"], status, "{check}");
    assert!(check["detail"].as_str().unwrap().contains(detail), "{check}");
    assert_eq!(check["remedy"].is_string(), status != "pass", "{check}");
}

/// Makes the kernel refuse some calls of this thread and of what it starts, as an older one would.
fn refuse(calls: Rules, errno: i32) {
    seccompiler::apply_filter(&compile(calls, SeccompAction::Errno(errno as u32)).unwrap()).unwrap();
}

fn seccomp_flag(flag: u64) -> Rules {
    [(libc::SYS_seccomp, vec![when([(1, SeccompCmpOp::MaskedEq(flag), flag)]).unwrap()])].into()
}

fn install_engine(lab: &Lab, program: &str, answer: &str) {
    let script = format!("#!/bin/sh\n[ \"$*\" = --version ] && echo '{answer}'\n");
    lab.write_program(&format!("bin/{program}"), &script);
}

#[test]
fn this_host_is_ready_and_nothing_is_left_behind() {
    let lab = Lab::new();
    let seen =
        || (lab.command("sh").args(["-c", "ip -o link; ls -R .; cat /proc/self/mounts"]).run().ok()).stdout;
    let before = seen();
    let report = preflight(&lab).run().ok().json();
    assert_eq!(report["ready"], true);
    assert!(report["landlock_abi"].as_u64().unwrap() >= 3);
    assert_eq!(report["seccomp_listener_mode"], "killable");
    assert_check(&report, "fence_programs", "pass", "");
    assert_eq!(seen(), before);
    let text = lab.agent("preflight").env("PATH", "/nonexistent").run().ok();
    assert!(text.stdout.contains("This host is ready"), "{text}");
}

#[test]
fn a_kernel_without_killable_waits_is_legacy_and_still_ready() {
    let lab = Lab::new();
    refuse(seccomp_flag(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV), libc::EINVAL);
    let report = preflight(&lab).run().ok().json();
    assert_eq!(report["seccomp_listener_mode"], "legacy_read_only");
    assert_check(&report, "seccomp_listener_mode", "warn", "getpeername");
    assert_check(&report, "seccomp_addfd_send", "pass", "");
}

#[test]
fn a_kernel_without_listeners_is_not_ready() {
    let lab = Lab::new();
    refuse(seccomp_flag(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER), libc::EINVAL);
    let report = preflight(&lab).run().expect_status(1).json();
    assert_eq!((&report["ready"], &report["seccomp_listener_mode"]), (&false.into(), &"unavailable".into()));
    assert_check(&report, "seccomp_notification", "fail", "install a listener");
    assert_check(&report, "socket_virtualization", "fail", "install a listener");
}

#[test]
fn a_kernel_without_addfd_is_not_ready() {
    let lab = Lab::new();
    let addfd = when([(1, SeccompCmpOp::Eq, libc::SECCOMP_IOCTL_NOTIF_ADDFD)]).unwrap();
    refuse([(libc::SYS_ioctl, vec![addfd])].into(), libc::EINVAL);
    let report = preflight(&lab).run().expect_status(1).json();
    assert_check(&report, "seccomp_notification", "pass", "nested");
    assert_check(&report, "seccomp_addfd_send", "fail", "ADDFD_FLAG_SEND");
}

#[test]
fn a_kernel_that_loads_no_programs_is_not_ready() {
    let lab = Lab::new();
    refuse([(libc::SYS_bpf, Vec::new())].into(), libc::ENOSYS);
    assert_check(&preflight(&lab).run().expect_status(1).json(), "fence_programs", "fail", "");
}

#[test]
fn landlock_is_absent_switched_off_or_only_pretending() {
    let lab = Lab::new();
    // Errno 0 makes a call succeed without effect. The newest filter gives the errno.
    for (call, errno, detail) in [
        (libc::SYS_landlock_restrict_self, 0, "could still be listed"),
        (libc::SYS_landlock_create_ruleset, libc::EOPNOTSUPP, "switched off"),
        (libc::SYS_landlock_create_ruleset, libc::ENOSYS, "absent"),
    ] {
        refuse([(call, Vec::new())].into(), errno);
        let report = preflight(&lab).run().expect_status(1).json();
        assert_check(&report, "landlock", "fail", detail);
        assert_eq!(report["landlock_abi"].is_null(), errno != 0);
    }
}

#[test]
fn without_root_what_cannot_be_tried_is_unknown() {
    let lab = Lab::new();
    tools::copy_program(tools::agent(), lab.path("agent"));
    let mut command = lab.command(lab.path("agent"));
    command.args(["preflight", "--format", "json"]).env("PATH", "/nonexistent").uid(65534).gid(65534);
    let report = command.run().expect_status(3).json();
    assert_eq!(report["ready"], false);
    assert_check(&report, "landlock", "pass", "ABI");
    assert_check(&report, "seccomp_addfd_send", "pass", "");
    assert_check(&report, "capabilities", "unknown", "without root");
    assert_check(&report, "fence_programs", "unknown", "without root");
}

#[test]
fn installed_engines_are_held_against_the_minimum_versions() {
    let lab = Lab::new();
    install_engine(&lab, "podman", "podman version 4.3.1");
    install_engine(&lab, "docker", "Docker version 20.10.24+dfsg1, build 297e128");
    let report = preflight(&lab).run().expect_status(1).json();
    assert_check(&report, "docker", "fail", "20.10.24");
    assert_check(&report, "podman", "fail", "4.3.1");

    install_engine(&lab, "dockerd", "Docker version 28.0.1, build bbd0a17");
    let report = preflight(&lab).run().ok().json();
    assert_check(&report, "docker", "pass", "28.0.1");
    assert_check(&report, "podman", "warn", "4.3.1");
}

#[test]
fn the_probes_leave_their_caller_free() {
    assert_eq!(preflight::landlock::probe().check.status, preflight::Status::Pass);
    assert!(preflight::seccomp::probe().checks.iter().all(|check| check.status == preflight::Status::Pass));
    fs::read_dir("/").unwrap();
    assert_eq!(
        nix::unistd::getppid().as_raw(),
        procfs::process::Process::myself().unwrap().stat().unwrap().ppid
    );
}
