//! Sandboxes and engines that come and go.

use nix::sys::signal::Signal;
use tenuo_tests::{Brand, Engine, Lab, eventually, spare_descriptors};

use super::{await_fenced, await_runtime, network, on_each_engine, start_agent, watching_agent, workload};
use crate::fence::{events, listed};

on_each_engine!(
    fences_a_restarted_sandbox_again,
    catches_up_with_an_engine_that_was_away,
    fences_what_started_while_descriptors_were_short,
);

fn fences_a_restarted_sandbox_again(brand: Brand) {
    let lab = Lab::new();
    let engine = Engine::with_probe(&lab, brand);
    network(&engine);
    let agent = watching_agent(&lab, &engine);
    engine.run("box", &format!("{} --network net", workload(&engine, "box")));
    let mut netns = await_fenced(&lab, &["box"])[0]["netns"].clone();
    for is_late in [false, true, false] {
        // A busy agent hears of the end only when the next run has the same cgroup path.
        if is_late {
            agent.signal(Signal::SIGSTOP);
        }
        engine.does("restart --time 0 box");
        agent.signal(Signal::SIGCONT);
        let is_new = |fences: &Vec<serde_json::Value>| fences.len() == 1 && fences[0]["netns"] != netns;
        netns = eventually("a new fence", || Some(listed(&lab)).filter(is_new))[0]["netns"].clone();
        assert_eq!(engine.probe("box", "").tries("udp 10.66.0.1:9"), "EPERM");
    }
    assert!(events(&lab).iter().all(|event| event["status_detail"] != "duplicate_id"));
}

fn catches_up_with_an_engine_that_was_away(brand: Brand) {
    let lab = Lab::new();
    let mut engine = Engine::new(&lab, brand);
    let agent = start_agent(&lab, &engine);
    await_runtime(&lab, "absent");
    engine.start();
    await_runtime(&lab, "watching");
    engine.import_probe();
    let run = |engine: &Engine, id| engine.run(id, &format!("{} --network none", workload(engine, id)));
    run(&engine, "stays");
    run(&engine, "ends");
    let before = await_fenced(&lab, &["stays", "ends"]);

    engine.stop(Signal::SIGKILL);
    await_runtime(&lab, "lost");
    let pid = nix::unistd::Pid::from_raw(before[1]["pid"].as_i64().unwrap().try_into().unwrap());
    nix::sys::signal::kill(pid, Signal::SIGKILL).unwrap();
    await_fenced(&lab, &["stays"]);

    // Held back, the agent misses this start, and it is too old for the stream to replay.
    agent.signal(Signal::SIGSTOP);
    engine.start();
    run(&engine, "missed");
    std::thread::sleep(std::time::Duration::from_secs(2));
    agent.signal(Signal::SIGCONT);
    await_runtime(&lab, "watching");
    run(&engine, "later");
    let after = await_fenced(&lab, &["stays", "missed", "later"]);
    assert_eq!(after[0]["fenced_at"], before[0]["fenced_at"]);
}

fn fences_what_started_while_descriptors_were_short(brand: Brand) {
    let lab = Lab::new();
    let engine = Engine::with_probe(&lab, brand);
    let agent = watching_agent(&lab, &engine);
    spare_descriptors(agent.pid(), Some(1));
    engine.run("box", &format!("{} --network none", workload(&engine, "box")));
    spare_descriptors(agent.pid(), Some(0));
    // Time to give up in. None is needed to pass.
    std::thread::sleep(std::time::Duration::from_millis(1500));
    spare_descriptors(agent.pid(), None);
    await_fenced(&lab, &["box"]);
}
