//! Adding, listing, upgrading and removing fences.

use std::net::TcpListener;

use tenuo_agent::fence::{self, Fences, Plan, Topology};
use tenuo_agent::sys::cgroup;
use tenuo_agent::sys::netns::NetNs;
use tenuo_tests::{Lab, Run, Wire, Workload, eventually};

use super::{counted, listed, map_entries, pins, stray_frame};

#[test]
fn removing_a_fence_opens_it_keeps_its_events_and_leaves_nothing() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    let wire = Wire::listen();
    assert_eq!(lab.agent("fence list").run().ok().stdout, "No sandbox is fenced.\n");
    sandbox.probe.does("udp 10.200.0.1:53");
    sandbox.fence(&lab, "box", "");
    sandbox.fence(&lab, "box", "");
    let [fence] = &listed(&lab)[..] else { panic!("adding twice must make one fence") };
    assert_eq!((&fence["id"], &fence["topology"]), (&"box".into(), &"veth".into()));
    assert_eq!(fence["links"][0]["host_name"], "host0");
    assert!(fence["unfenced"]["packets"].as_u64() >= Some(1), "{fence}");
    wire.frames();
    sandbox.probe.does(&stray_frame("eth0"));

    lab.agent("fence remove box").run().ok();
    sandbox.probe.does("udp 10.200.0.1:53");
    sandbox.probe.does(&stray_frame("eth0"));
    assert_eq!(wire.probes(), 2);
    assert_eq!((map_entries(&lab), pins(&lab, "links").len(), pins(&lab, "cgroups").len()), (0, 0, 0));
    assert_eq!(counted(&lab, "box"), 1);
    lab.agent("fence remove box").run().expect_status(1);
}

#[test]
fn links_with_the_same_index_keep_their_own_rules() {
    let lab = Lab::new();
    let mut sandboxes = [3128, 8080].map(|port| {
        let host = NetNs::create().unwrap();
        let (sandbox, listeners) = host
            .visit(|| {
                (
                    Workload::with_veth(),
                    [3128, 8080].map(|port| TcpListener::bind(("0.0.0.0", port)).unwrap()),
                )
            })
            .unwrap();
        sandbox.fence(&lab, &format!("box-{port}"), &format!("--proxy 10.200.0.1:{port}"));
        (sandbox, host, listeners, port)
    });
    let fences = listed(&lab);
    assert_eq!(fences[0]["links"][0]["host_index"], fences[1]["links"][0]["host_index"]);
    for (sandbox, host, _, allowed) in &mut sandboxes {
        let wire = host.visit(Wire::listen).unwrap();
        for port in [3128, 8080] {
            let syn = tenuo_ebpf::frame::tcp(([10, 200, 0, 2], 9).into(), ([10, 200, 0, 1], port).into(), 2);
            sandbox.probe.does(&super::frame("eth0", &syn));
            assert_eq!(wire.probes(), usize::from(port == *allowed));
        }
    }
}

#[test]
fn the_host_is_never_fenced_and_mistakes_are_explained() {
    let lab = Lab::new();
    let (sandbox, other) = (Workload::with_veth(), Workload::isolated());
    let on_host = lab.command(tenuo_tests::tools::probe()).arg("stay").start();
    sandbox.fence(&lab, "box", "");
    for (flags, message) in [
        (format!("--sandbox-id host --pid {}", on_host.pid()), "host's own network namespace"),
        ("--sandbox-id gone --pid 4194304".into(), "no process 4194304"),
        (format!("--sandbox-id again --pid {}", sandbox.pid()), "already fenced as box"),
        (format!("--sandbox-id box --pid {} --topology loopback", other.pid()), "another running sandbox"),
        (format!("--sandbox-id lonely --pid {}", other.pid()), "no veth that leads to 10.200.0.1"),
        (format!("--sandbox-id ../x --pid {}", other.pid()), "is not a sandbox id"),
    ] {
        let ran = lab.agent(&format!("fence add {flags}")).run().expect_status(2);
        assert!(ran.stderr.contains(message), "{ran}");
    }
    let add = format!("fence add --sandbox-id x --pid {}", other.pid());
    let ran = lab.agent(&add).env("TENUO_PIN_DIR", lab.path("plain")).run().expect_status(2);
    assert!(ran.stderr.contains("not on a bpffs"), "{ran}");
    assert_eq!(listed(&lab).len(), 1);
}

#[test]
fn a_workload_in_the_root_cgroup_gets_one_of_its_own() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    let (root, pid) = (cgroup::mount_point().unwrap(), sandbox.pid());
    std::fs::write(root.join("cgroup.procs"), pid.to_string()).unwrap();
    sandbox.fence(&lab, "box", "");
    let own = root.join(tenuo_agent::sys::locate::cgroup_of(pid).unwrap());
    std::fs::create_dir_all(own.join("made/below")).unwrap();
    let answer = sandbox.probe.tries("udp 10.200.0.1:53");
    lab.agent("fence remove box").run().ok();
    assert_eq!(answer, "EPERM");
    assert!(own != root && !own.exists());
    sandbox.probe.does("udp 10.200.0.1:53");
}

#[test]
fn the_fence_of_an_ended_sandbox_goes_and_frees_its_id() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    sandbox.fence(&lab, "box", "");
    sandbox.probe.tries("udp 10.200.0.1:53");
    drop(sandbox);
    eventually("the fence to go", || listed(&lab).is_empty().then_some(()));
    assert_eq!((counted(&lab, "box"), map_entries(&lab)), (1, 0));
    Workload::with_veth().fence(&lab, "box", "");
}

#[test]
fn fencing_a_sandbox_with_child_cgroups_leaves_hooks_whose_record_is_lost() {
    let lab = Lab::new();
    let [lost, pod] = [(); 2].map(|()| Workload::isolated());
    lost.fence(&lab, "lost", "--topology loopback");
    let hooks = tenuo_tests::intruder::pins(&lab, "cgroups");
    std::fs::remove_file(lab.pin_dir().join("v1/maps/RECORDS")).unwrap();
    std::fs::create_dir(pod.cgroup.path().join("container")).unwrap();
    let mut add = lab.agent(&format!("fence add --sandbox-id pod --pid {} --topology loopback", pod.pid()));
    let added = add.run();
    std::fs::remove_dir(pod.cgroup.path().join("container")).unwrap();
    added.ok();
    assert!(hooks.len() == 6 && hooks.iter().all(|pin| pin.exists()));
}

#[test]
fn changing_the_programs_leaks_nothing() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    let wire = Wire::listen();
    let builds = [fence::OBJECT, [fence::OBJECT, &[0]].concat().leak()]
        .map(|object| Fences::open_with(&lab.pin_dir(), object).unwrap());
    let topology = Topology::Veth { proxy: Topology::DEFAULT_PROXY };
    let plan = Plan::for_process("box".parse().unwrap(), sandbox.pid(), topology).unwrap();
    let mut fence = builds[0].apply(plan, None).unwrap();
    sandbox.probe.does(&format!("repeat {}", stray_frame("eth0")));
    sandbox.probe.does("repeat udp 10.200.0.1:53");

    let mut before = builds[0].read(&fence).unwrap().attached;
    for build in builds.iter().cycle().skip(1).take(10) {
        build.repair(&mut fence).unwrap();
        let now = build.read(&fence).unwrap();
        assert_eq!((now.faults, now.attached.len()), (vec![], 7));
        assert!(now.attached.iter().all(|program| !before.contains(program)));
        before = now.attached;
    }
    assert_eq!(wire.probes(), 0);
    lab.agent("fence remove box").run().ok();
    eventually("the control", || (wire.probes() > 0).then_some(()));
}
