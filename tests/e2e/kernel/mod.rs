//! What differs between kernels. Expectations come from the kernel's version, which the product never reads.

mod model;

use procfs::KernelVersion;
use tenuo_agent::fence::{Fences, TcKind};
use tenuo_tests::{Lab, Run, Wire, Workload};

use crate::fence::{listed, stray_frame};

fn is_at_least(major: u8, minor: u8) -> bool {
    KernelVersion::current().unwrap() >= KernelVersion::new(major, minor, 0)
}

#[test]
fn the_link_program_attaches_by_tcx_where_there_is_tcx() {
    let lab = Lab::new();
    let sandbox = Workload::with_veth();
    sandbox.fence(&lab, "box", "");
    let fences = Fences::open(&lab.pin_dir()).unwrap();
    let fence = fences.reopen(fences.list().unwrap().remove(0)).unwrap().unwrap();
    let attached = fences.read(&fence).unwrap().attached;
    let links: Vec<_> = attached.into_iter().filter_map(|program| program.link).collect();
    assert_eq!(links, [("host0".into(), if is_at_least(6, 6) { TcKind::Tcx } else { TcKind::Clsact })]);
}

#[test]
fn preflight_is_ready_from_6_2_and_before_that_lacks_only_landlock() {
    let lab = Lab::new();
    let is_ready = is_at_least(6, 2);
    let mut command = lab.agent("preflight --format json");
    let report = command.env("PATH", "/nonexistent").run().expect_status(i32::from(!is_ready)).json();
    let checks = report["checks"].as_array().unwrap().iter();
    let failed: Vec<_> =
        checks.filter(|check| check["status"] == "fail").map(|check| &check["name"]).collect();
    assert_eq!(report["ready"], is_ready);
    assert_eq!(failed, if is_ready { vec![] } else { vec!["landlock"] }, "{report:#}");
    assert_eq!(report["landlock_abi"].as_u64().unwrap() >= 3, is_ready);
    assert_eq!(report["seccomp_listener_mode"], "killable");
}

#[test]
fn a_classic_filter_that_accepts_everything_comes_second_and_is_left_in_place() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    let wire = Wire::listen();
    let tc = |arguments: &str| lab.command("tc").args(arguments.split('|')).run().ok().stdout;
    let accept_all = || tc("filter|add|dev|host0|ingress|prio|1|bpf|da|bytecode|1,6 0 0 0");
    let gets_out = |sandbox: &mut Workload| {
        sandbox.probe.does(&stray_frame("eth0"));
        wire.probes() > 0
    };
    tc("qdisc|add|dev|host0|clsact");
    accept_all();
    sandbox.fence(&lab, "box", "");
    assert!(!gets_out(&mut sandbox));

    // Without tcx, a later filter of the same priority goes in front. That is seen, and can be put right.
    accept_all();
    let is_overtaken = !is_at_least(6, 6);
    assert_eq!(gets_out(&mut sandbox), is_overtaken);
    assert_eq!(listed(&lab)[0]["faults"].as_array().unwrap().len(), usize::from(is_overtaken));
    sandbox.fence(&lab, "box", "");
    assert!(!gets_out(&mut sandbox));

    lab.agent("fence remove box").run().ok();
    assert!(gets_out(&mut sandbox));
    let left = tc("filter|show|dev|host0|ingress");
    assert!(left.matches("bytecode").count() == 2 && !left.contains("tenuo"), "{left}");
}

#[test]
fn a_classic_filter_that_names_a_link_in_no_encoding_hinders_nothing() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    let wire = Wire::listen();
    let script = r"name=$(printf 'x\377') && ip link add $name type veth && tc qdisc add dev host0 clsact &&
        tc filter add dev host0 ingress prio 2 u32 match u32 0 0 indev $name flowid 1:1";
    lab.command("sh").args(["-c", script]).run().ok();
    sandbox.fence(&lab, "box", "");
    assert_eq!(listed(&lab)[0]["faults"], serde_json::json!([]));
    sandbox.probe.does(&stray_frame("eth0"));
    assert_eq!(wire.probes(), 0);

    lab.agent("fence remove box").run().ok();
    sandbox.probe.does(&stray_frame("eth0"));
    assert!(wire.probes() > 0);
}
