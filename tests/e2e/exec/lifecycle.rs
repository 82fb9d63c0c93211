//! Signals, pipes, terminals and exit status, and what is left afterwards.

use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tenuo_agent::sys::cgroup;
use tenuo_tests::{Run, eventually, tools};

use super::{Host, ID, assert_has};

#[test]
fn the_exit_status_is_the_commands() {
    let host = Host::new();
    host.sh("", "exit 42").expect_status(42);
    assert_has(host.exec("-- no-such-program").run().expect_status(127), "no-such-program");
    host.exec("-- /etc/passwd").run().expect_status(126);
    assert_eq!(host.exec("-- sh -c").arg("kill -USR2 $$").status().unwrap().signal(), Some(libc::SIGUSR2));
}

#[test]
fn pipes_carry_data_and_their_closing() {
    let host = Host::new();
    let mut yes = host.exec("-- yes").stdout(Stdio::piped()).spawn().unwrap();
    drop(yes.stdout.take());
    assert_eq!(yes.wait().unwrap().signal(), Some(libc::SIGPIPE));

    let mut command = host.exec("-- sh -c");
    command.arg("head -n1 /dev/stdin >/dev/stdout; exec >&-; read rest || true").stdin(Stdio::piped());
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    std::io::Write::write_all(child.stdin.as_mut().unwrap(), b"line\n").unwrap();
    assert_eq!(std::io::read_to_string(child.stdout.take().unwrap()).unwrap(), "line\n");
    assert!(child.wait().unwrap().success());
}

#[test]
fn signals_reach_the_command() {
    let host = Host::new();
    let script = "trap 'echo got HUP' HUP; trap 'exit 9' TERM; echo is up; while :; do sleep 0.05; done";
    let mut sandbox = host.exec("-- sh -c").arg(script).start();
    sandbox.wait_for("is up").signal(Signal::SIGHUP);
    sandbox.wait_for("got HUP").signal(Signal::SIGTERM);
    assert_eq!(sandbox.wait(), Some(9));
}

#[test]
fn a_terminal_has_job_control_and_cannot_be_typed_into() {
    let host = Host::new();
    let exec = host.exec("--");
    let mut user = host.command("/usr/bin/python3");
    user.arg(tools::repo("tests/python/exec/terminal.py")).arg(exec.get_program()).args(exec.get_args());
    user.current_dir(host.path("work")).run().ok();
}

#[test]
fn a_second_command_enters_under_the_same_confinement() {
    let host = Host::new();
    host.enter("true").run().expect_status(2);
    let _sandbox = host.up("--env MARK=1");
    assert_eq!(host.running().unwrap().policy_file, host.path("policy.yaml"));
    let script = "cat; echo $MARK $(id -u); tenuo-agent --version >/dev/null && ! ls / 2>/dev/null && exit 5";
    let ran = host.enter(script).stdin(fs::File::open(host.write("input", "in ")).unwrap()).run();
    assert_eq!(ran.expect_status(5).stdout, "in 1 65534\n");
    assert_has(host.sh("", "true").expect_status(2), "running already");
    host.enter("true").run().ok();
}

/// The cgroup of the running sandbox, and its keeper and the keeper's children.
fn parts(host: &Host) -> (PathBuf, Vec<i32>) {
    let running = host.running().unwrap();
    let groups = fs::read_to_string(format!("/proc/{}/cgroup", running.pid)).unwrap();
    let cgroup =
        cgroup::mount_point().unwrap().join(groups.split("0::/").nth(1).unwrap().lines().next().unwrap());
    let keeper = running.keeper_pid.cast_signed();
    let all = procfs::process::all_processes().unwrap().filter_map(|process| process.ok()?.stat().ok());
    (cgroup, all.filter(|it| it.pid == keeper || it.ppid == keeper).map(|it| it.pid).collect())
}

fn have_ended(pids: &[i32]) -> bool {
    pids.iter().all(|&pid| {
        !procfs::process::Process::new(pid).and_then(|it| it.stat()).is_ok_and(|it| it.state != 'Z')
    })
}

#[track_caller]
fn assert_nothing_left(host: &Host, cgroup: &Path) {
    assert!(!cgroup.exists());
    assert_eq!(fs::read_dir(host.state_dir().join("sandboxes")).unwrap().count(), 0);
    assert!(!host.agent("fence list --format json").run().stdout.contains(ID));
}

#[test]
fn nothing_outlives_exec_even_when_its_whole_group_is_killed() {
    let host = Host::new();
    for killed in [false, true] {
        let script = "setsid sleep 1000 & echo is up; until test -e stop; do sleep 0.02; done; rm stop";
        let mut sandbox = host.exec("-- sh -c").arg(script).process_group(0).start();
        sandbox.wait_for("is up");
        let (cgroup, pids) = parts(&host);
        assert_has(host.agent("fence list --format json").run(), ID);
        if killed {
            killpg(Pid::from_raw(sandbox.pid().cast_signed()), Signal::SIGKILL).unwrap();
            eventually("the keeper to finish", || have_ended(&pids).then_some(()));
        } else {
            host.write("work/stop", "");
            assert_eq!(sandbox.wait(), Some(0));
            assert!(have_ended(&pids));
        }
        assert_nothing_left(&host, &cgroup);
    }
}

#[test]
fn killing_the_keeper_ends_the_sandbox_and_the_next_one_cleans_up() {
    let host = Host::new();
    let mut sandbox = host.up("");
    let (cgroup, pids) = parts(&host);
    kill(Pid::from_raw(host.running().unwrap().keeper_pid.cast_signed()), Signal::SIGKILL).unwrap();
    assert_eq!(sandbox.wait(), None);
    eventually("its children to end", || have_ended(&pids).then_some(()));
    host.agent("exec --policy ../policy.yaml -- true").current_dir(host.path("work")).run().ok();
    assert_nothing_left(&host, &cgroup);
}

#[test]
fn root_only_sets_up() {
    let host = Host::new();
    let _sandbox = host.up("");
    let keeper = host.running().unwrap().keeper_pid.cast_signed();
    let children: Vec<_> = parts(&host).1.into_iter().filter(|&pid| pid != keeper).collect();
    assert_eq!(children.len(), 2, "init and the proxy");
    for pid in children {
        let status = procfs::process::Process::new(pid).unwrap().status().unwrap();
        assert_eq!((status.euid, status.capprm, status.seccomp), (65534, 0, Some(2)));
    }
}

#[test]
fn many_run_at_once() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.allow("{host: api.example.com, port: 80}");
    let script = "touch $TENUO_SANDBOX_ID; until test $(ls | wc -l) = 12; do sleep 0.1; done; curl -fsS http://api.example.com/";
    let start = |_| {
        host.agent("exec --policy ../policy.yaml -- sh -c").arg(script).current_dir(host.path("work")).start()
    };
    for mut sandbox in (0..12).map(start).collect::<Vec<_>>() {
        assert_eq!(sandbox.wait(), Some(0));
    }
    assert_eq!(host.served().len(), 12);
}
