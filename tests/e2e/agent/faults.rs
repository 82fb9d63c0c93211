//! Faults that the agent must outlast. `cargo xtask soak` causes these and more under load.

use tenuo_tests::{Agent, Caller, Disk, Lab, Run, Valkey, Workload, eventually};

const MIDDLEWARE: &str = "[middleware]\ninsecure_dev = true\npolicy = 'trust.json'";

fn fenced(lab: &Lab) -> (Workload, Caller<'_>) {
    let sandbox = Workload::with_veth().confined();
    sandbox.fence(lab, "box", "");
    (sandbox, Caller::new(lab, &["box"]))
}

#[track_caller]
fn await_page(lab: &Lab, page: &str, text: &str) {
    let get = || lab.command("curl").args(["-s", &format!("http://127.0.0.1:9090/{page}")]).run().stdout;
    eventually(text, || get().lines().any(|line| line.starts_with(text)).then_some(()));
}

#[test]
fn an_agent_that_starts_on_a_full_disk_keeps_fences_and_serves_once_there_is_room() {
    let lab = Lab::new();
    let (disk, (_sandbox, caller)) = (Disk::mount(&lab), fenced(&lab));
    drop(Agent::start(&lab, MIDDLEWARE));
    // The killed agent's child may still be writing.
    std::fs::File::open(lab.path("state/middleware.lock")).unwrap().lock().unwrap();
    let mut agent = None;
    disk.while_full(|| {
        agent.insert(lab.agent("run --config agent.toml").start()).wait_for("No space left");
        await_page(&lab, "metrics", "tenuo_agent_sandboxes{state=\"fenced\"} 1");
    });
    caller.await_answer("box", "allow");
}

#[test]
#[ignore = "needs Valkey from conda-forge"]
fn the_middleware_waits_for_its_store_and_gives_up_a_connection_that_is_cut() {
    let lab = Lab::new();
    let ((_sandbox, caller), valkey) = (fenced(&lab), Valkey::new(&lab));
    valkey.set_reachable(false);
    Agent::configure(&lab, &format!("{MIDDLEWARE}\nreplay_redis_url = '{}'", Valkey::URL));
    let mut agent = lab.agent("run --config agent.toml").start();
    agent.wait_for("the replay store");
    await_page(&lab, "metrics", "tenuo_agent_sandboxes{state=\"fenced\"} 1");
    valkey.set_reachable(true);
    caller.await_answer("box", "allow");

    valkey.set_reachable(false);
    let open = || lab.command("ss").args(["-Htn", "state", "established", "dport", "6379"]).run().ok().stdout;
    eventually("the connection to be given up", || open().is_empty().then_some(()));
    await_page(&lab, "ready", "not ready: the replay store");
    valkey.set_reachable(true);
    await_page(&lab, "ready", "ready");
}
