//! Sandboxes that come and go leave nothing behind.

use tenuo_agent::fence::{Fences, Plan, Topology};
use tenuo_tests::{Agent, Lab, Workload, eventually};

use crate::fence::{counted, map_entries, pins};

#[test]
#[ignore = "takes a minute or two"]
fn a_thousand_sandboxes_with_reused_names_leave_no_pin_entry_or_memory() {
    const AT_ONCE: usize = 50;
    let lab = Lab::new();
    let agent = Agent::start(&lab, "");
    let fences = Fences::open(&lab.pin_dir()).unwrap();
    let process = procfs::process::Process::new(agent.process.pid().cast_signed()).unwrap();
    let mut usage = Vec::new();
    for _ in 0..1000 / AT_ONCE {
        let start = |index| {
            let host = tenuo_agent::sys::netns::NetNs::create().unwrap();
            let mut sandbox = host.visit(Workload::with_veth).unwrap();
            let (id, topology) =
                (format!("box-{index}").parse().unwrap(), Topology::Veth { proxy: Topology::DEFAULT_PROXY });
            fences.apply(Plan::for_process(id, sandbox.pid(), topology).unwrap(), Some(&host)).unwrap();
            assert_eq!(sandbox.probe.tries("udp 10.200.0.1:53"), "EPERM");
            (sandbox, host)
        };
        let sandboxes: Vec<_> = (0..AT_ONCE).map(start).collect();
        eventually("adoption", || (agent.status()["sandboxes"].as_array()?.len() == AT_ONCE).then_some(()));
        drop(sandboxes);
        eventually("the fences to go", || (map_entries(&lab) == 0).then_some(()));
        usage.push((process.status().unwrap().rssanon.unwrap(), process.fd_count().unwrap()));
    }
    assert_eq!(pins(&lab, "links").len() + pins(&lab, "cgroups").len(), 0);
    assert_eq!(counted(&lab, "box-7"), (1000 / AT_ONCE) as u64);
    // The first rounds fill the allocator's pools.
    let ((early_kib, early_fds), (late_kib, late_fds)) = (usage[4], usage[usage.len() - 1]);
    assert!(late_kib < early_kib + 2048 && late_fds < early_fds + 8, "{usage:?}");
}
