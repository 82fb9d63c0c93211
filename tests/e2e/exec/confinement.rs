//! Files and processes.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::os::unix::process::CommandExt;

use seccompiler::SeccompAction;
use tenuo_agent::confine::syscalls::compile;
use tenuo_tests::Run;

use super::{Host, NOBODY, assert_has};

pub(super) fn filesystem(read_only: &str, read_write: &str, workdir: bool) -> String {
    format!(
        "filesystem_policy: {{include_workdir: {workdir}, read_only: [/usr, /etc, /proc, {read_only}], read_write: [{read_write}]}}"
    )
}

#[test]
fn files_are_as_the_policy_says() {
    let host = Host::new();
    for name in ["read/file", "write/file", "other/file", "work/file"] {
        let file = host.write(name, "text");
        [file.parent().unwrap(), &file].iter().for_each(|path| chown(path, Some(NOBODY), None).unwrap());
    }
    let attempts = "for dir in read write other work; do cat ../$dir/file >/dev/null && echo read $dir; \
                    truncate -s 0 ../$dir/file && echo write $dir; done 2>/dev/null; true";
    let dir = host.dir().display();
    host.policy(&filesystem(&format!("{dir}/read, /absent"), &format!("{dir}/write"), false));
    assert_eq!(host.sh("", attempts).ok().stdout, "read read\nread write\nwrite write\n");
    // A private /tmp, which is above the lab's folder, must not open the host's files there.
    host.policy(&filesystem("", "/tmp", false));
    assert!(!host.sh("", attempts).ok().stdout.contains("read"));
    assert_eq!(fs::read(host.path("work/file")).unwrap(), b"text");
    host.policy(&filesystem("", "", true));
    assert_eq!(host.sh("", attempts).ok().stdout, "read work\nwrite work\n");

    host.policy(&format!(
        "{}\nlandlock: {{compatibility: hard_requirement}}",
        filesystem("/absent", "", true)
    ));
    assert_has(host.sh("", "true").expect_status(2), "/absent");
}

#[test]
fn a_readable_root_shows_neither_secrets_nor_the_state_folder() {
    let host = Host::new();
    let token = host.write("work/token", "s3cret");
    assert_has(host.sh("--credential api:TOKEN=token", "true").expect_status(2), "move it out");
    assert_has(host.sh("", "cat token").ok(), "s3cret");
    fs::set_permissions(&token, fs::Permissions::from_mode(0o600)).unwrap();
    host.policy(&filesystem(&format!("/, {}", host.dir().display()), "", true));
    let script =
        "cat ../hosts >/dev/null && echo readable; cat token; ls ../state; ls -A /run /tmp/; touch ../new";
    let ran = host.sh("--credential api:TOKEN=token", script);
    assert_has(&ran, "readable");
    assert!(
        !ran.stdout.contains("s3cret") && !ran.stdout.contains("sandboxes") && !host.path("new").exists(),
        "{ran}"
    );
    chown(&token, Some(NOBODY), None).unwrap();
    assert_has(host.sh("--credential api:TOKEN=token", "true").expect_status(2), "move it out");
}

#[test]
fn the_command_has_the_policys_user_and_nothing_of_its_callers() {
    let host = Host::new();
    host.policy("process: {run_as_user: '1500', run_as_group: '1600'}");
    let script = "id -u; id -G; grep -E '^(Cap|NoNew|Seccomp:)' /proc/self/status; ls /proc/$$/fd; env";
    let mut leaky = host.command("sh");
    let exec = host.exec("--env GIVEN=1 --env PASSED");
    leaky.args(["-c", r#"exec "$@" 7</etc/passwd"#, "sh"]).arg(exec.get_program()).args(exec.get_args());
    let ran = leaky
        .current_dir(host.path("work"))
        .args(["--", "sh", "-c", script])
        .env("SECRET", "x")
        .env("PASSED", "2")
        .run()
        .ok();
    let none = ["Inh", "Prm", "Eff", "Bnd", "Amb"].map(|set| format!("Cap{set}:\t{:016}\n", 0)).concat();
    assert_has(&ran, &format!("1500\n1600\n{none}NoNewPrivs:\t1\nSeccomp:\t2\n0\n1\n2\n"));
    assert!(!ran.stdout.contains("\n7\n") && !ran.stdout.contains("SECRET"), "{ran}");
    assert!(ran.stdout.contains("GIVEN=1") && ran.stdout.contains("PASSED=2"), "{ran}");

    host.policy("");
    let under_sudo = host.exec("-- id -u").envs([("SUDO_UID", "1234"), ("SUDO_GID", "1234")]).run();
    assert_eq!(under_sudo.ok().stdout, "1234\n");
    for root in ["root", "'0'"] {
        host.policy(&format!("process: {{run_as_user: {root}}}"));
        assert_has(host.sh("", "true").expect_status(2), "run_as_user");
    }
}

#[test]
fn the_hosts_sockets_and_processes_are_out_of_reach() {
    let host = Host::new();
    let listen = |name: &str| {
        let listener = UnixListener::bind(host.path(name)).unwrap();
        fs::set_permissions(host.path(name), fs::Permissions::from_mode(0o777)).unwrap();
        listener
    };
    let _sockets = (listen("outside.sock"), listen("work/inside.sock"));
    let _abstract = UnixListener::bind_addr(&SocketAddr::from_abstract_name("host").unwrap()).unwrap();
    let neighbour = host.command("sleep").arg("1000").uid(NOBODY).start();
    let probe = format!(
        "import os, socket\n\
         attempts = [lambda to=to: socket.socket(socket.AF_UNIX).connect(to) for to in ['../outside.sock', 'inside.sock', '\\0host']]\n\
         for attempt in attempts + [lambda: os.kill({}, 0)]:\n\
         \ttry: attempt(); print('reached')\n\
         \texcept OSError: print('refused')",
        neighbour.pid()
    );
    let outside = host
        .command("/usr/bin/python3")
        .args(["-c", &probe])
        .current_dir(host.path("work"))
        .uid(NOBODY)
        .run();
    assert_eq!(outside.ok().stdout, "reached\n".repeat(4));
    assert_eq!(host.exec("-- python3 -c").arg(&probe).run().ok().stdout, "refused\n".repeat(4));
}

#[test]
fn a_signal_to_its_own_group_reaches_nothing_outside() {
    let host = Host::new();
    let mut neighbour = host.command("sleep").arg("1000").uid(NOBODY).process_group(0).spawn().unwrap();
    let script = "trap '' USR1; kill -USR1 0";
    host.exec("-- sh -c").arg(script).process_group(neighbour.id().cast_signed()).run();
    assert!(neighbour.try_wait().unwrap().is_none());
    host.command("sh")
        .args(["-c", script])
        .uid(NOBODY)
        .process_group(neighbour.id().cast_signed())
        .run()
        .ok();
    assert!(!neighbour.wait().unwrap().success());
}

#[test]
fn dangerous_system_calls_are_refused() {
    let host = Host::new();
    let calls = [
        (libc::SYS_memfd_create, "b'x', 0".to_owned()),
        (libc::SYS_ptrace, format!("{}, 0, 0, 0", libc::PTRACE_TRACEME)),
        (
            libc::SYS_socket,
            format!("{}, {}, {}", libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_KOBJECT_UEVENT),
        ),
        (libc::SYS_unshare, libc::CLONE_NEWUSER.to_string()),
    ];
    let lines = calls.map(|(number, arguments)| format!("print(c.syscall({number}, {arguments}) >= 0)\n"));
    let probe = format!("import ctypes\nc = ctypes.CDLL(None)\n{}", lines.concat());
    assert_eq!(host.command("/usr/bin/python3").args(["-c", &probe]).run().ok().stdout, "True\n".repeat(4));
    assert_eq!(host.exec("-- python3 -c").arg(&probe).run().ok().stdout, "False\n".repeat(4));
}

#[test]
fn if_a_control_cannot_be_applied_the_command_does_not_start() {
    for call in [
        libc::SYS_landlock_create_ruleset,
        libc::SYS_seccomp,
        libc::SYS_bpf,
        libc::SYS_pivot_root,
        libc::SYS_capset,
    ] {
        let attempt = || {
            let host = Host::new();
            host.policy("landlock: {compatibility: best_effort}");
            let absent = compile([(call, Vec::new())].into(), SeccompAction::Errno(libc::ENOSYS as u32));
            seccompiler::apply_filter(&absent.unwrap()).unwrap();
            assert_eq!(host.sh("", "echo started").expect_status(3).stdout, "");
        };
        std::thread::scope(|scope| drop(scope.spawn(attempt)));
    }
}

#[test]
fn what_is_not_enforced_is_refused_by_name() {
    let host = Host::new();
    host.allow("{host: api.example.com, port: 443, protocol: rest, access: full, credential_signing: sigv4}");
    assert_has(host.sh("", "true").expect_status(2), "line 2: `credential_signing`");
}
