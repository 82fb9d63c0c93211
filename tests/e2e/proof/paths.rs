//! Opens each path in turn. Traffic must really get through, and `prove` must name that cause.

use std::any::Any;
use std::io::Read;
use std::net::UdpSocket;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::process::Command;

use procfs::KernelVersion;
use tenuo_tests::{Lab, Probe, Run, Wire, Workload, intruder, ip, tools};

use crate::fence::stray_frame;

/// A fenced sandbox, and a listener outside it.
struct Scene {
    sandbox: Workload,
    wire: Wire,
    lab: Lab,
}

/// Whatever must stay alive for the path to stay open.
type Held = Option<Box<dyn Any>>;

impl Scene {
    /// Whether `command` gets a packet out, when a passing root process in the sandbox runs it.
    fn leaks(&self, command: &str) -> bool {
        self.wire.frames();
        self.sandbox.another_probe().tries(command);
        self.wire.probes() > 0
    }

    fn assert_leaks(&self, command: &str) {
        assert!(self.leaks(command), "nothing got through: {command}");
    }

    /// The rows of the kernel part that are not closed.
    fn unclosed(&self) -> Vec<String> {
        let proof = self.lab.agent("prove box --format json").run().json();
        let rows =
            proof["kernel"]["paths"].as_array().unwrap().iter().filter(|row| row["verdict"] != "closed");
        let rows: Vec<_> = rows
            .map(|row| format!("{} {} {}", row["verdict"], row["path"], row["evidence"]).replace('"', ""))
            .collect();
        assert_eq!(proof["verdict"] == "open", rows.iter().any(|row| row.starts_with("open")), "{proof}");
        rows
    }
}

fn check(open: impl FnOnce(&mut Scene) -> Held, row: &str, evidence: &str) {
    let lab = Lab::new();
    let mut scene = Scene { sandbox: Workload::with_veth().confined(), wire: Wire::listen(), lab };
    scene.sandbox.fence(&scene.lab, "box", "");
    assert!(!scene.leaks(&stray_frame("eth0")) && !scene.leaks("udp 10.200.0.1:53"));
    assert_eq!(scene.unclosed(), [""; 0]);
    let _held = open(&mut scene);
    let rows = scene.unclosed();
    assert!(rows.iter().any(|it| it.starts_with(row) && it.contains(evidence)), "{rows:#?}");
}

macro_rules! paths {
    ($($name:ident: $row:literal, $evidence:literal, $open:expr;)*) => {$(
        #[test]
        fn $name() {
            check($open, $row, $evidence);
        }
    )*};
}

paths! {
    fence_removed: "open fence", "no sandbox of this id is fenced", |scene| {
        scene.lab.agent("fence remove box").run().ok();
        scene.assert_leaks("udp 10.200.0.1:53");
        None
    };
    audit_mode: "open fence", "only audits", |scene| {
        scene.sandbox.fence(&scene.lab, "box", "--mode audit");
        scene.assert_leaks("udp 10.200.0.1:53");
        None
    };
    link_program_detached: "open links", "not attached to host0", |scene| {
        intruder::detach_from(&scene.lab, "host0");
        scene.assert_leaks(&stray_frame("eth0"));
        None
    };
    another_program_first: "open links", "runs before ours on host0", |scene| {
        let program = intruder::accept_all_on(&scene.lab, "host0");
        scene.assert_leaks(&stray_frame("eth0"));
        Some(Box::new(program))
    };
    xdp_program: "open links", "XDP", |scene| Some(Box::new(intruder::xdp_on(&scene.lab, "host0")));
    second_veth: "open links", "eth1 (veth)", |scene| {
        scene.sandbox.link("host1", "eth1", "10.9.0");
        scene.assert_leaks(&stray_frame("eth1"));
        None
    };
    macvlan: "open links", "mv0 (macvlan)", |scene| {
        ip("link add one up type veth peer name two; link set two up");
        ip(&format!("link add link one name mv0 netns {} type macvlan", scene.sandbox.pid()));
        scene.sandbox.ip("link set mv0 up");
        scene.assert_leaks(&stray_frame("mv0"));
        None
    };
    rule_changed: "open rule", "do not hold", |scene| {
        intruder::weaken_rules(&scene.lab);
        scene.assert_leaks("udp 10.200.0.1:53");
        None
    };
    rule_changed_as_the_test_runs_see_it: "open packets", "passes other IP protocols", |scene| {
        intruder::weaken_rules(&scene.lab);
        None
    };
    hooks_detached: "open socket_hooks", "tenuo_egress does not run", |scene| {
        intruder::detach_hooks(&scene.lab);
        scene.sandbox.link("host1", "eth1", "10.9.0");
        scene.assert_leaks("udp 10.9.0.1:53");
        None
    };
    process_outside_the_hooked_cgroup: "open socket_hooks", "outside the hooked cgroup", |scene| {
        let mut probe = scene.sandbox.netns.visit(|| Probe::start(&mut Command::new(tools::probe()))).unwrap();
        probe.does("confine");
        probe.does("udp 10.200.0.1:53");
        Some(Box::new(probe))
    };
    inherited_socket: "open foreign_sockets", "another network namespace", |scene| {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect("127.0.0.1:53").unwrap();
        let mut command = Command::new(tools::probe());
        let mut probe = scene.sandbox.netns.visit(|| Probe::start(command.stderr(OwnedFd::from(socket)))).unwrap();
        scene.sandbox.cgroup.add(probe.pid()).unwrap();
        ["confine", "write-stderr"].iter().for_each(|command| probe.does(command));
        assert!(scene.wire.probes() > 0);
        Some(Box::new(probe))
    };
    capabilities: "open capabilities", "SYS_ADMIN", |scene| {
        let outside = scene.lab.command(tools::probe()).arg("stay").start();
        let mut leaver = scene.sandbox.another_probe();
        leaver.does(&format!("enter {}", outside.pid()));
        leaver.does("udp 10.200.0.1:53");
        assert!(scene.wire.probes() > 0);
        let mut root = scene.sandbox.another_probe();
        root.does("rename-badly");
        Some(Box::new(root))
    };
    host_socket: "open host_sockets", "engine.sock", |scene| {
        let path = scene.lab.path("an engine.sock");
        let odd = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(b"\xff");
        let odd = UnixListener::bind(scene.lab.dir().join(odd)).unwrap();
        std::os::unix::fs::symlink(&path, scene.lab.path("link")).unwrap();
        let listener = UnixListener::bind(&path).unwrap();
        Command::new("chmod").arg("777").arg(&path).run().ok();
        scene.sandbox.probe.does(&format!("unix {}", scene.lab.path("link").display()));
        let mut received = String::new();
        listener.accept().unwrap().0.read_to_string(&mut received).unwrap();
        assert_eq!(received, "tenuo-probe");
        Some(Box::new((listener, odd)))
    };
    host_socket_outside_the_first_process_root: "open host_sockets", "engine.sock", |scene| {
        let listener = UnixListener::bind(scene.lab.path("engine.sock")).unwrap();
        std::fs::create_dir(scene.lab.path("jail")).unwrap();
        scene.sandbox.probe = scene.sandbox.another_probe();
        scene.sandbox.probe.does(&format!("chroot {}", scene.lab.path("jail").display()));
        scene.sandbox.probe.does("confine");
        assert_eq!(scene.unclosed(), [""; 0]);
        let mut second = scene.sandbox.another_probe();
        second.does(&format!("unix {}", scene.lab.path("engine.sock").display()));
        Some(Box::new((listener, second)))
    };
    host_socket_in_a_root_that_is_no_mount: "open host_sockets", " /run/engine.sock", |scene| {
        std::fs::create_dir_all(scene.lab.path("jail/run")).unwrap();
        scene.sandbox.probe = scene.sandbox.another_probe();
        scene.sandbox.probe.does(&format!("chroot {}", scene.lab.path("jail").display()));
        let listener = UnixListener::bind(scene.lab.path("jail/run/engine.sock")).unwrap();
        scene.sandbox.probe.does("unix /run/engine.sock");
        Some(Box::new(listener))
    };
    process_outside_the_namespace: "open outside_processes", "runs outside", |scene| {
        let mut probe = Probe::start(&mut Command::new(tools::probe()));
        scene.sandbox.cgroup.add(probe.pid()).unwrap();
        probe.does("udp 10.200.0.1:53");
        assert!(scene.wire.probes() > 0);
        Some(Box::new(probe))
    };
}

#[test]
fn socket_that_only_a_thread_holds() {
    let open = |scene: &mut Scene| -> Held {
        let mut probe = Probe::start(&mut Command::new(tools::probe()));
        scene.sandbox.cgroup.add(probe.pid()).unwrap();
        let enter = format!("enter {}", scene.sandbox.pid());
        ["keep-udp 127.0.0.1:53", "send-kept", &enter, "confine", "hide-kept"]
            .iter()
            .for_each(|it| probe.does(it));
        assert!(scene.wire.probes() > 0);
        Some(Box::new(probe))
    };
    match KernelVersion::current().unwrap() >= KernelVersion::new(6, 9, 0) {
        true => check(open, "open foreign_sockets", "another network namespace"),
        false => check(open, "unknown foreign_sockets", "Linux 6.9"),
    }
}

#[test]
fn a_process_of_the_host_counts_once_all_its_threads_are_inside() {
    let open = |scene: &mut Scene| -> Held {
        let [mut threaded, mut single] = [(); 2].map(|()| Probe::start(&mut Command::new(tools::probe())));
        let enter = format!("enter {}", scene.sandbox.pid());
        ["hide-kept", &enter].iter().for_each(|command| threaded.does(command));
        assert_eq!(scene.unclosed(), [""; 0]);
        single.does(&enter);
        Some(Box::new(single))
    };
    check(open, "open socket_hooks", "outside the hooked cgroup");
}

#[test]
fn no_shortage_of_descriptors_hides_a_path() {
    let lab = Lab::new();
    let sandbox = Workload::with_veth().confined();
    sandbox.fence(&lab, "box", "");
    let mut command = Command::new(tools::probe());
    command.stderr(OwnedFd::from(UdpSocket::bind("127.0.0.1:0").unwrap()));
    let mut probe = sandbox.netns.visit(|| Probe::start(&mut command)).unwrap();
    sandbox.cgroup.add(probe.pid()).unwrap();
    probe.does("confine");
    for limit in 12.. {
        let mut prove = lab.command("sh");
        prove.args(["-c", &format!(r#"ulimit -n {limit}; exec "$0" prove box --format json"#)]);
        let stdout = prove.arg(tools::agent()).run().stdout;
        let proof = serde_json::from_str::<serde_json::Value>(&stdout).unwrap_or_default();
        assert!(proof["kernel"]["verdict"] != "closed" && limit < 100, "{limit}: {proof}");
        if stdout.contains("a socket of another network namespace") {
            break;
        }
    }
}

/// It is only made. Whatever it could connect to lies outside the lab.
#[test]
fn vsock() {
    let open = |scene: &mut Scene| {
        scene.sandbox.probe.does("keep-vsock");
        None
    };
    check(open, "open foreign_sockets", "a vsock");
}
