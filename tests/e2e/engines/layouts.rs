//! What is fenced, and what is not.

use tenuo_agent::audit::{Activity, Event, Log, Outcome};
use tenuo_tests::{Brand, Engine, Lab, Run, Wire, eventually};

use super::{await_event, await_fenced, labels, network, on_each_engine, status, watching_agent, workload};
use crate::fence::{map_entries, pins};

on_each_engine!(
    fences_workloads_and_nothing_else,
    fences_the_nested_namespace_and_not_its_supervisor,
    is_not_misled_by_a_container,
    fences_both_claimants_of_one_id,
);

/// What the supervisor of OpenShell 0.0.x does, in two steps.
const NAME_NAMESPACE: &str = "ip netns add sandbox-1a2b";
const LINK_NAMESPACE: &str = "
    ip link add veth-h-1a2b type veth peer name veth-s-1a2b; ip link set veth-s-1a2b netns sandbox-1a2b
    ip addr add 10.200.0.1/24 dev veth-h-1a2b; ip link set veth-h-1a2b up
    inside() { nsenter --net=/run/netns/sandbox-1a2b ip \"$@\"; }
    inside addr add 10.200.0.2/24 dev veth-s-1a2b; inside link set veth-s-1a2b up; inside link set lo up
    inside route add default via 10.200.0.1";
const INSIDE: &str = "nsenter --net=/run/netns/sandbox-1a2b";

fn supervisor(engine: &Engine, name: &str) {
    let rights = "--cap-add SYS_ADMIN --cap-add NET_ADMIN --security-opt apparmor=unconfined";
    engine.run(name, &format!("{} {rights} --network net {}", labels(engine, name), Engine::debian()));
}

#[track_caller]
fn shell(engine: &Engine, container: &str, script: &str) {
    engine.client(&format!("exec {container} /bin/sh -ec")).arg(script).run().ok();
}

#[track_caller]
fn await_status(lab: &Lab, text: &str) {
    eventually(text, || status(lab).to_string().contains(text).then_some(()));
}

fn fences_workloads_and_nothing_else(brand: Brand) {
    let lab = Lab::new();
    let engine = Engine::with_probe(&lab, brand);
    network(&engine);
    let role =
        |role: &str| format!("{} --label openshell.ai/isolation-role={role}", labels(&engine, "early"));
    engine.run("early", &format!("{} --network none", workload(&engine, "early")));
    engine.run("paused", &format!("{} --network none", workload(&engine, "paused")));
    engine.does("pause paused");
    engine.run("supervisor", &format!("{} --network host", role("supervisor")));
    let _agent = watching_agent(&lab, &engine);
    await_fenced(&lab, &["early", "paused"]);

    engine.run("staging", &format!("{} --network net", role("staging")));
    engine.run("stranger", "--network net --label openshell.ai/sandbox-id=stranger");
    engine.run("lodger", &format!("{} --network container:stranger", workload(&engine, "lodger")));
    engine.run("on-host", &format!("{} --network host", workload(&engine, "on-host")));
    engine.run("late", &format!("{} --network net", workload(&engine, "late")));
    await_status(&lab, "network mode container:");
    await_status(&lab, "network mode host");
    for fence in await_fenced(&lab, &["early", "paused", "late"]) {
        assert_eq!(fence["topology"], "loopback");
        assert_eq!(fence["origin"], format!("{brand:?}").to_lowercase());
    }
    await_status(&lab, "name-of-late");
    assert_eq!(lab.agent("prove name-of-late --format json").run().json()["sandbox"], "late");
    assert!(lab.agent("events --sandbox name-of-late").run().ok().stderr.contains("name of sandbox late"));
    // Once that name is the id of a sandbox with a record, the running one does not stand in for it.
    let (id, activity) =
        ("name-of-late".parse().unwrap(), Activity::Http { method: "GET", scheme: "http", path: "/" });
    Log::open(&lab.state_dir())
        .append_all(&[Event::new(Some(&id), activity, Outcome::Denied, "proxy")])
        .unwrap();
    assert_eq!(lab.agent("prove name-of-late --format json").run().json()["sandbox"], "name-of-late");

    let wire = Wire::listen();
    for free in ["supervisor", "staging", "stranger"] {
        engine.probe(free, "").does("udp 10.66.0.1:9");
        eventually("its datagram", || (wire.probes() > 0).then_some(()));
    }
    let mut probe = engine.probe("late", "");
    assert_eq!(probe.tries("udp 10.66.0.1:9"), "EPERM");
    probe.does("listen 127.0.0.1:80");
    probe.does("tcp 127.0.0.1:80");
    assert_eq!(wire.probes(), 0);
    assert_eq!(await_event(&lab, "late", "protocol")["actor"]["process"]["name"], "probe");

    engine.does("unpause paused");
    engine.does("kill early paused late");
    eventually("the kernel to be tidy", || (map_entries(&lab) == 0).then_some(()));
    eventually("the pins to go", || {
        (pins(&lab, "links").len() + pins(&lab, "cgroups").len() == 0).then_some(())
    });
}

fn fences_the_nested_namespace_and_not_its_supervisor(brand: Brand) {
    let lab = Lab::new();
    let engine = Engine::with_probe(&lab, brand);
    network(&engine);
    supervisor(&engine, "early");
    shell(&engine, "early", &[NAME_NAMESPACE, LINK_NAMESPACE].join(";"));
    engine.probe("early", INSIDE).does("udp 10.200.0.1:9");
    let _agent = watching_agent(&lab, &engine);

    supervisor(&engine, "late");
    shell(&engine, "late", NAME_NAMESPACE);
    await_status(&lab, "has not made the workload's network yet");
    await_fenced(&lab, &["early"]);
    shell(&engine, "late", LINK_NAMESPACE);

    for fence in await_fenced(&lab, &["early", "late"]) {
        let id = fence["id"].as_str().unwrap();
        assert_eq!((&fence["topology"], &fence["proxy"]), (&"veth".into(), &"10.200.0.1:3128".into()));
        let (mut outside, mut inside) = (engine.probe(id, ""), engine.probe(id, INSIDE));
        outside.does("listen 10.200.0.1:3128");
        outside.does("listen 10.200.0.1:22");
        outside.does("udp 10.66.0.1:9");
        inside.does("tcp 10.200.0.1:3128");
        assert_eq!(inside.tries("tcp 10.200.0.1:22"), "ECONNREFUSED");
        assert_eq!(inside.tries("udp 10.200.0.1:9"), "EPERM");
    }
    engine.does("kill early late");
    await_fenced(&lab, &[]);
}

fn is_not_misled_by_a_container(brand: Brand) {
    let lab = Lab::new();
    let engine = Engine::with_probe(&lab, brand);
    network(&engine);

    // Its names lead to a FIFO, to the reader's own namespace and to a decoy, and the real name is gone.
    supervisor(&engine, "names");
    shell(&engine, "names", &["ip netns add sandbox-0000", NAME_NAMESPACE, LINK_NAMESPACE].join(";"));
    let mut inside = engine.probe("names", INSIDE);
    inside.does("udp 10.200.0.1:9");
    let mislead =
        "ip netns delete sandbox-1a2b; cd /run/netns; mkfifo sandbox-1a2b; ln -s /proc/self/ns/net sandbox-1";
    shell(&engine, "names", mislead);

    // Its first process has left the namespace in which the others run.
    let flags =
        format!("{} --network net --cap-add SYS_ADMIN {}", workload(&engine, "moved"), Engine::debian());
    engine.does(&format!("create --name moved --interactive {flags} localhost/probe:test /bin/sh"));
    let mut moved = tenuo_tests::Probe::start(&mut engine.client("start --attach --interactive moved"));
    let script =
        "exec 3<&0; (read go; exec /probe) <&3 & exec unshare --net sh -c 'echo ok; exec /probe stay'";
    moved.does(script);
    moved.does("go\nudp 10.66.0.1:9");

    let _agent = watching_agent(&lab, &engine);
    await_fenced(&lab, &["names", "moved"]);
    assert_eq!(inside.tries("udp 10.200.0.1:9"), "EPERM");
    assert_eq!(moved.tries("udp 10.66.0.1:9"), "EPERM");
    engine.probe("names", "").does("udp 10.66.0.1:9");
}

fn fences_both_claimants_of_one_id(brand: Brand) {
    let lab = Lab::new();
    let engine = Engine::with_probe(&lab, brand);
    network(&engine);
    let _agent = watching_agent(&lab, &engine);
    for name in ["first", "second"] {
        engine.run(name, &format!("{} --network net", workload(&engine, "twin")));
    }
    await_fenced(&lab, &["twin", "twin"]);
    await_event(&lab, "twin", "duplicate_id");
    engine.does("kill first");
    await_fenced(&lab, &["twin"]);
    assert_eq!(engine.probe("second", "").tries("udp 10.66.0.1:9"), "EPERM");
}
