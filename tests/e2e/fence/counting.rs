//! Each attempt is counted exactly once.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use aya::maps::{HashMap, Map, MapData};
use tenuo_agent::audit::{self, Log};
use tenuo_agent::fence::{self, Fences};
use tenuo_agent::sys::netns::NetNs;
use tenuo_ebpf::{Attempt, AttemptKey};
use tenuo_tests::{Lab, Probe, Run, Wire, Workload, eventually, tools};

use super::{counted, events, listed, stray_frame};

fn attempts_map(lab: &Lab) -> HashMap<MapData, AttemptKey, Attempt> {
    let map = MapData::from_pin(lab.pin_dir().join("v1/maps/ATTEMPTS")).unwrap();
    HashMap::try_from(Map::HashMap(map)).unwrap()
}

#[test]
fn a_flood_is_counted_exactly_while_it_is_read_and_hides_no_one() {
    const EACH: u64 = 500_000;
    let lab = Lab::new();
    let loud = Workload::with_veth();
    let other_host = NetNs::create().unwrap();
    let mut quiet = other_host.visit(Workload::with_veth).unwrap();
    loud.fence(&lab, "loud", "");
    quiet.fence(&lab, "quiet", "");

    let (fences, log) = (Fences::open(&lab.pin_dir()).unwrap(), Log::open(&lab.state_dir()));
    std::thread::scope(|scope| {
        let flood =
            |mut probe: Probe| scope.spawn(move || probe.does(&format!("flood {EACH} 50000 10.200.0.1:1")));
        let floods = [loud.another_probe(), loud.another_probe()].map(flood);
        eventually("the flood", || (audit::collect(&fences, &log).unwrap() > 0).then_some(()));
        assert_eq!(quiet.probe.tries("tcp 192.0.2.7:443"), "ECONNREFUSED");
        while !floods.iter().all(|flood| flood.is_finished()) {
            audit::collect(&fences, &log).unwrap();
        }
    });

    assert_eq!(counted(&lab, "loud"), 2 * EACH);
    assert_eq!(listed(&lab)[0]["denied"], 2 * EACH);
    let quiet_events = lab.agent("events --sandbox quiet").run().ok().stdout;
    assert_eq!(quiet_events.lines().count(), 1, "{quiet_events}");
    assert!(quiet_events.contains(&format!("probe({}) -> 192.0.2.7:443", quiet.pid())), "{quiet_events}");
    assert!(events(&lab).len() < 20_000, "a million attempts must not make a million lines");
}

#[test]
fn a_reader_that_dies_part_way_neither_loses_nor_repeats() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    sandbox.fence(&lab, "box", "");
    let fences = Fences::open(&lab.pin_dir()).unwrap();
    let give_up = |_, _| Err(fence::Error::Full);

    sandbox.probe.does("flood 6 3 10.200.0.1:1");
    fences.drain(give_up).unwrap_err();
    assert_eq!(counted(&lab, "box"), 6);

    // This time the log has the events, and the kernel still has them too.
    sandbox.probe.does("flood 4 2 10.200.0.1:1");
    fences.drain(give_up).unwrap_err();
    let mut attempts = attempts_map(&lab);
    let undeleted: Vec<_> = attempts.iter().map(Result::unwrap).collect();
    assert_eq!((undeleted.len(), counted(&lab, "box")), (2, 10));
    undeleted.iter().for_each(|(key, value)| attempts.insert(key, value, 0).unwrap());
    assert_eq!(counted(&lab, "box"), 10);
}

#[test]
fn entries_that_are_deleted_during_a_reading_make_no_attempt_count_twice() {
    const KINDS: u64 = 200;
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    sandbox.fence(&lab, "box", "");
    sandbox.probe.does(&format!("flood {KINDS} {KINDS} 10.200.0.1:1"));
    let (fences, mut attempts) = (Fences::open(&lab.pin_dir()).unwrap(), attempts_map(&lab));
    let (key, value) = attempts.iter().next().unwrap().unwrap();
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        // Entries of an epoch that never ends, which no reading takes.
        scope.spawn(|| {
            let keys = Vec::from_iter((0..50).map(|sandbox| AttemptKey { sandbox, epoch: u64::MAX, ..key }));
            while !is_over.load(Relaxed) {
                keys.iter().for_each(|key| attempts.insert(key, &value, 0).unwrap());
                keys.iter().for_each(|key| attempts.remove(key).unwrap());
            }
        });
        let mut totals = Vec::new();
        for _ in 0..100 {
            // Each reader gives up, so the next finds the same attempts.
            let _ = fences.drain(|all, _| {
                totals.push(all.iter().map(|it| it.count).sum::<u64>());
                Err(fence::Error::Full)
            });
        }
        is_over.store(true, Relaxed);
        assert_eq!(totals, [KINDS; 100]);
    });
}

#[test]
fn a_namespace_that_is_fenced_again_under_another_id_has_each_attempt_under_its_own() {
    let (lab, [old, new]) = (Lab::new(), ["old", "new"]);
    let mut sandbox = Workload::with_veth();
    sandbox.fence(&lab, old, "");
    sandbox.probe.does("flood 2 1 10.200.0.1:1");
    // As `fence remove` leaves it when the log cannot be written.
    Fences::open(&lab.pin_dir()).unwrap().remove(&old.parse().unwrap()).unwrap();
    sandbox.fence(&lab, new, "");
    sandbox.probe.does("flood 3 1 10.200.0.1:9");
    assert_eq!([old, new].map(|id| counted(&lab, id)), [2, 3]);
}

#[test]
fn a_process_that_has_exited_is_named_and_its_name_stays_text() {
    let lab = Lab::new();
    let sandbox = Workload::with_veth();
    sandbox.fence(&lab, "box", "");
    let program = lab.path("evil\x1b[2J\nname");
    tools::copy_program(tools::probe(), &program);
    let start = || Probe::start(std::os::unix::process::CommandExt::uid(&mut Command::new(&program), 1500));
    let mut probe = sandbox.netns.visit(start).unwrap();
    sandbox.cgroup.add(probe.pid()).unwrap();
    assert_eq!(probe.tries("udp-connect 192.0.2.1:53"), "ECONNREFUSED");
    drop(probe);

    let process = &events(&lab)[0]["actor"]["process"];
    assert_eq!(process["file"]["path"], program.to_str().unwrap());
    assert_eq!(process["user"]["uid"], "1500");
    let text = lab.agent("events").run().ok().stdout;
    assert!(text.contains(r"evil\u{1b}[2J\nname") && text.lines().count() == 1, "{text}");
}

#[test]
fn the_kernels_own_ipv6_chatter_raises_no_event() {
    let lab = Lab::new();
    let sandbox = Workload::with_veth();
    sandbox.fence(&lab, "box", "");
    sandbox.ip("link set eth0 down; link set eth0 up");
    eventually("housekeeping", || (listed(&lab)[0]["housekeeping"].as_u64() >= Some(2)).then_some(()));
    assert_eq!(listed(&lab)[0]["denied"], 0);
    assert_eq!(events(&lab).len(), 0);
}

#[test]
fn audit_mode_counts_once_and_blocks_nothing() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    let wire = Wire::listen();
    let _server = std::net::TcpListener::bind("10.200.0.1:22").unwrap();
    sandbox.fence(&lab, "box", "--mode audit");
    for command in ["udp 10.200.0.1:53", "keep-tcp 10.200.0.1:22", "send-kept", &stray_frame("eth0")] {
        sandbox.probe.does(command);
    }
    assert_eq!(wire.probes(), 3);
    assert_eq!(counted(&lab, "box"), 3);
    assert!(events(&lab).iter().all(|event| event["action"] == "Observed"));
    assert!(lab.agent("fence list").run().ok().stdout.contains("AUDIT ONLY"));
}

#[test]
fn sandboxes_that_share_or_nest_cgroups_are_counted_once_each() {
    let lab = Lab::new();
    let mut sandboxes = [(); 3].map(|()| Workload::isolated());
    let parent = sandboxes[1].cgroup.path().to_owned();
    std::fs::create_dir(parent.join("child")).unwrap();
    std::fs::write(parent.join("child/cgroup.procs"), sandboxes[0].pid().to_string()).unwrap();
    sandboxes[1].cgroup.add(sandboxes[2].pid()).unwrap();
    for (id, sandbox) in ["a", "b", "c"].iter().zip(&sandboxes) {
        sandbox.fence(&lab, id, "--topology loopback");
    }
    for (id, sandbox) in ["a", "b", "c"].iter().zip(&mut sandboxes) {
        assert_eq!(sandbox.probe.tries("tcp 192.0.2.1:80"), "ECONNREFUSED");
        assert_eq!(counted(&lab, id), 1, "{id}");
    }
    lab.agent("fence remove b").run().ok();
    assert_eq!(sandboxes[1].probe.tries("tcp 192.0.2.1:80"), "ENETUNREACH");
    assert_eq!(sandboxes[0].probe.tries("tcp 192.0.2.1:80"), "ECONNREFUSED");
    assert_eq!(sandboxes[2].probe.tries("tcp 192.0.2.1:80"), "ECONNREFUSED");
}

#[test]
fn attempts_stay_in_the_kernel_while_their_uids_cannot_be_made() {
    use nix::mount::{MsFlags, mount, umount};
    const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    sandbox.fence(&lab, "box", "");
    assert_eq!(sandbox.probe.tries("udp 10.200.0.1:53"), "EPERM");
    // A socket cannot be opened, as no file can once the descriptors have run out.
    let _socket = std::os::unix::net::UnixListener::bind(lab.path("socket")).unwrap();
    mount(Some(&lab.path("socket")), BOOT_ID, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    let ran = lab.agent("events").run();
    umount(BOOT_ID).unwrap();
    assert!(ran.expect_status(3).stderr.contains("the boot's id"));
    assert_eq!(counted(&lab, "box"), 1);
}
