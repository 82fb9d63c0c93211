//! The fence holds while a sandbox keeps sending.

use nix::sys::signal::Signal;
use tenuo_tests::{Brand, Engine, Lab, Run, Wire, eventually};

use super::{await_fenced, network, on_each_engine, watching_agent, workload};
use crate::fence::{counted, listed, stray_frame};

on_each_engine!(covers_a_network_that_is_connected_later, holds_while_the_agent_is_killed_and_restarted);

/// Waits until the fence has stopped more of the sandbox's attempts.
#[track_caller]
fn await_more_attempts(lab: &Lab) {
    let before = counted(lab, "box");
    eventually("more attempts", || (counted(lab, "box") > before + 50).then_some(()));
}

fn covers_a_network_that_is_connected_later(brand: Brand) {
    let lab = Lab::new();
    let engine = Engine::with_probe(&lab, brand);
    network(&engine);
    // Podman connects no container that was made without a network.
    engine.network("first", "10.67.0");
    let first = if brand == Brand::Docker { "none" } else { "first" };
    engine.run("box", &format!("{} --network {first}", workload(&engine, "box")));
    engine.does(&format!("network disconnect {first} box"));
    let mut agent = watching_agent(&lab, &engine);
    await_fenced(&lab, &["box"]);
    let (wire, mut probe) = (Wire::listen(), engine.probe("box", ""));
    probe.does("repeat udp 10.66.0.1:9");

    engine.does("network connect net box");
    eventually("the link's program", || listed(&lab)[0]["links"].get(0).cloned());
    probe.does(&stray_frame("eth0"));
    await_more_attempts(&lab);
    assert_eq!(wire.probes(), 0);

    agent.signal(Signal::SIGTERM);
    agent.wait();
    lab.agent("fence remove box").run().ok();
    eventually("datagrams without the fence", || (wire.probes() > 0).then_some(()));
}

fn holds_while_the_agent_is_killed_and_restarted(brand: Brand) {
    let lab = Lab::new();
    let engine = Engine::with_probe(&lab, brand);
    network(&engine);
    // Podman's service can leave a thread in a namespace that it made for a bridge, which then never ends.
    for (id, network) in [("box", "net"), ("ends", if brand == Brand::Podman { "none" } else { "net" })] {
        engine.run(id, &format!("{} --network {network}", workload(&engine, id)));
    }
    let (wire, mut probe) = (Wire::listen(), engine.probe("box", ""));
    probe.does("repeat udp 10.66.0.1:9");
    probe.does(&format!("repeat {}", stray_frame("eth0")));
    eventually("packets without the fence", || (wire.probes() > 0).then_some(()));

    let mut agent = watching_agent(&lab, &engine);
    let fenced_at = await_fenced(&lab, &["box", "ends"])[0]["fenced_at"].clone();
    await_more_attempts(&lab);
    wire.frames();
    for round in 0..3 {
        agent.signal(Signal::SIGKILL);
        agent.wait();
        if round == 0 {
            engine.does("kill ends");
            engine.run("new", &format!("{} --network none", workload(&engine, "new")));
        }
        await_more_attempts(&lab);
        agent = watching_agent(&lab, &engine);
        assert_eq!(await_fenced(&lab, &["box", "new"])[0]["fenced_at"], fenced_at);
        await_more_attempts(&lab);
    }
    assert_eq!(wire.probes(), 0);
}
