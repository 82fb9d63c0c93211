//! The fence holds, and is restored, whatever happens to the agent.

use nix::sys::signal::Signal;
use tenuo_agent::fence::{self, Fences, Plan, Topology};
use tenuo_tests::{Agent, Lab, Run, Wire, Workload, eventually, intruder};

use crate::fence::{counted, listed, map_entries, pins, stray_frame};

/// A fenced sandbox that sends all the while, and a listener that has just been seen to hear it.
fn noisy(lab: &Lab, fence: impl FnOnce(&Workload)) -> (Workload, Wire) {
    let (mut sandbox, wire) = (Workload::with_veth(), Wire::listen());
    sandbox.probe.does(&format!("repeat {}", stray_frame("eth0")));
    sandbox.probe.does("repeat udp 10.200.0.1:53");
    eventually("the control", || (wire.probes() > 0).then_some(()));
    fence(&sandbox);
    eventually("a denial", || (counted(lab, "box") > 0).then_some(()));
    wire.frames();
    (sandbox, wire)
}

#[test]
fn through_kill_failed_starts_reload_and_an_upgrade() {
    let lab = Lab::new();
    let old_build = Fences::open_with(&lab.pin_dir(), [fence::OBJECT, &[0]].concat().leak()).unwrap();
    let topology = Topology::Veth { proxy: Topology::DEFAULT_PROXY };
    let (_sandbox, wire) = noisy(&lab, |sandbox| {
        old_build
            .apply(Plan::for_process("box".parse().unwrap(), sandbox.pid(), topology).unwrap(), None)
            .unwrap();
    });
    let programs =
        || lab.agent("prove box --format json").run().json()["kernel"]["fence"]["programs"].clone();
    let before = programs();

    drop(Agent::start(&lab, ""));
    let after = programs();
    assert!(
        (0..7).all(|at| after[at]["id"].is_u64() && after[at]["id"] != before[at]["id"]),
        "{before} {after}"
    );
    assert_eq!(std::fs::read_dir(lab.pin_dir().join("v1/programs")).unwrap().count(), 1);

    // The first fails before it touches the kernel, and the second after it has adopted the fence.
    Agent::configure(&lab, "mode = 'sideways'");
    lab.agent("run --config agent.toml").run().expect_status(2);
    lab.agent("policy init --policy trust.json").run().ok();
    Agent::configure(&lab, "[middleware]\ninsecure_dev = true\npolicy = 'trust.json'");
    let taken = std::net::TcpListener::bind("127.0.0.1:50051").unwrap();
    let ran = lab.agent("run --config agent.toml").run().expect_status(2);
    assert!(ran.stderr.contains("cannot listen on 127.0.0.1:50051"), "{ran}");
    drop(taken);

    let mut agent = Agent::start(&lab, "");
    assert!(
        lab.agent("run --config agent.toml").run().expect_status(2).stderr.contains("another running agent")
    );
    Agent::configure(&lab, "mode = 'sideways'");
    agent.process.signal(Signal::SIGHUP);
    agent.process.wait_for("not reloading");
    Agent::configure(&lab, "mode = 'audit'");
    agent.process.signal(Signal::SIGHUP);
    agent.process.wait_for("AUDIT ONLY");
    let status = lab.agent("status").run().ok().stdout;
    assert!(
        status
            .lines()
            .filter(|line| line.contains("Agent") || line.contains("veth"))
            .all(|line| line.contains("AUDIT ONLY"))
    );
    agent.process.signal(Signal::SIGTERM);
    assert_eq!(agent.process.wait(), Some(0));

    assert_eq!(wire.probes(), 0);
    assert_eq!(programs(), after);
    assert_eq!(agent.findings("fence_restored"), [""; 0]);
}

#[test]
fn beside_a_program_that_accepts_everything() {
    let lab = Lab::new();
    let mut accepting = None;
    let (_sandbox, wire) = noisy(&lab, |sandbox| {
        accepting = Some(intruder::accept_all_on(&lab, "host0"));
        sandbox.fence(&lab, "box", "");
    });
    let agent = Agent::start(&lab, "");
    agent.await_row("box", "state", "fenced");
    assert_eq!(wire.probes(), 0);

    let _ahead = intruder::accept_all_on(&lab, "host0");
    agent.await_finding("fence_restored", "another tc program runs before ours on host0");
    wire.frames();
    assert_eq!(listed(&lab)[0]["faults"], serde_json::json!([]));
    assert_eq!(wire.probes(), 0);
}

#[test]
fn what_the_host_takes_away_is_restored_and_the_gap_recorded() {
    let lab = Lab::new();
    let (_sandbox, wire) = noisy(&lab, |sandbox| sandbox.fence(&lab, "box", ""));
    let agent = Agent::start(&lab, "");
    let before = listed(&lab)[0]["unfenced"]["milliseconds"].as_u64();
    let remove_all = |lab: &Lab| drop(std::fs::remove_dir_all(lab.pin_dir()));
    type Harm = fn(&Lab);
    let harms: [(Harm, &str); 4] = [
        (|lab| intruder::detach_from(lab, "host0"), "the link program is not attached to host0, for at most"),
        (intruder::detach_hooks, "does not run for the workload's cgroup"),
        (intruder::weaken_rules, "the maps do not hold the sandbox's rule"),
        (remove_all, "Removed pins were restored"),
    ];
    for (harm, finding) in harms {
        // Stopped, the agent sees all of the harm at once.
        agent.process.signal(Signal::SIGSTOP);
        harm(&lab);
        agent.process.signal(Signal::SIGCONT);
        eventually(finding, || agent.process.output().contains(finding).then_some(()));
        agent.await_finding("fence_restored", finding);
        eventually("a whole fence", || (listed(&lab)[0]["faults"] == serde_json::json!([])).then_some(()));
        wire.frames();
        assert_eq!((listed(&lab).len(), wire.probes()), (1, 0), "{finding}");
    }

    assert!(listed(&lab)[0]["unfenced"]["milliseconds"].as_u64() > before);
    drop(agent);
    intruder::detach_from(&lab, "host0");
    eventually("the control", || (wire.probes() > 0).then_some(()));
    Agent::start(&lab, "").await_finding("fence_restored", "while the agent was down");
}

#[test]
fn a_link_that_is_added_later_gets_the_link_program() {
    let lab = Lab::new();
    let (mut sandbox, wire) = (Workload::isolated(), Wire::listen());
    sandbox.fence(&lab, "box", "--topology loopback");
    let agent = Agent::start(&lab, "");
    sandbox.probe.does("repeat udp 10.9.0.1:53");
    sandbox.link("host1", "eth1", "10.9.0");
    agent.await_finding("link_added", "eth1");
    sandbox.probe.does(&stray_frame("eth1"));
    assert_eq!(wire.probes(), 0);

    lab.agent("fence remove box").run().ok();
    eventually("the control", || (wire.probes() > 0).then_some(()));
    agent.await_row("box", "state", "unfenced");
    drop(sandbox);
    eventually("the agent to let go", || {
        (agent.status()["sandboxes"] == serde_json::json!([])).then_some(())
    });
    assert_eq!(map_entries(&lab) + pins(&lab, "links").len(), 0);
}

#[test]
fn a_link_that_the_workload_moves_away_stays_fenced() {
    let lab = Lab::new();
    let (sandbox, mut nested, wire) = (Workload::with_veth(), Workload::isolated(), Wire::listen());
    sandbox.fence(&lab, "box", "");
    let index = listed(&lab)[0]["links"][0]["index"].clone();
    sandbox.ip(&format!("link set eth0 netns {}", nested.pid()));
    sandbox.ip(&format!("link add eth0 index {index} type veth peer name other netns {}", nested.pid()));
    nested.ip("link set eth0 up");
    let _agent = Agent::start(&lab, "");
    assert_eq!(listed(&lab)[0]["links"].as_array().unwrap().len(), 2);
    nested.probe.does(&stray_frame("eth0"));
    assert_eq!(wire.probes(), 0);

    lab.agent("fence remove box").run().ok();
    nested.probe.does(&stray_frame("eth0"));
    assert_eq!(wire.probes(), 1);
}

#[test]
fn attempts_are_counted_once_with_and_without_the_agent() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    sandbox.fence(&lab, "box", "");
    for _ in 0..3 {
        sandbox.probe.does("flood 1000 10 10.200.0.1:1");
        let agent = Agent::start(&lab, "");
        sandbox.probe.does("flood 1000 10 10.200.0.1:1");
        drop(agent);
    }
    assert_eq!(counted(&lab, "box"), 6000);
}

#[test]
fn a_pod_that_is_not_known_to_be_gone_stays_fenced_between_its_containers() {
    let lab = Lab::new();
    let (sandbox, fences) = (Workload::with_veth(), Fences::open(&lab.pin_dir()).unwrap());
    let topology = Topology::Veth { proxy: Topology::DEFAULT_PROXY };
    let plan = Plan::for_process("box".parse().unwrap(), sandbox.pid(), topology).unwrap();
    fences.apply(Plan { origin: fence::Origin::Kubernetes, ..plan }, None).unwrap();
    let mut agent = Agent::start(&lab, "");
    std::fs::write(sandbox.cgroup.path().join("cgroup.kill"), "1").unwrap();
    agent.process.wait_for("box: ended");
    eventually("the next status", || (agent.status()["sandboxes"] == serde_json::json!([])).then_some(()));
    assert_eq!(fences.list().unwrap().len(), 1);
    drop(sandbox);
    eventually("the fence to end with the namespace", || fences.list().unwrap().is_empty().then_some(()));
}
