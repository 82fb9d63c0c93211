//! Faults that the agent must outlast. `cargo xtask soak` causes these and more under load.

use nix::sys::signal::Signal;
use tenuo_tests::{Agent, Caller, Disk, Lab, Run, Valkey, Workload, eventually, spare_descriptors, tools};

use crate::fence::{listed, map_entries, pins};

const MIDDLEWARE: &str = "[middleware]\ninsecure_dev = true\npolicy = 'trust.json'";

fn fenced(lab: &Lab) -> (Workload, Caller<'_>) {
    let sandbox = Workload::with_veth().confined();
    sandbox.fence(lab, "box", "");
    (sandbox, Caller::new(lab, &["box"]))
}

fn stop(mut agent: Agent) {
    agent.process.signal(Signal::SIGTERM);
    assert_eq!(agent.process.wait(), Some(0));
}

#[track_caller]
pub(super) fn await_page(lab: &Lab, page: &str, text: &str) {
    let get = || lab.command("curl").args(["-s", &format!("http://127.0.0.1:9090/{page}")]).run().stdout;
    eventually(text, || get().lines().any(|line| line.starts_with(text)).then_some(()));
}

#[test]
fn an_agent_that_starts_on_a_full_disk_keeps_fences_and_serves_once_there_is_room() {
    let lab = Lab::new();
    let (disk, (_sandbox, caller)) = (Disk::mount(&lab), fenced(&lab));
    stop(Agent::start(&lab, MIDDLEWARE));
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

#[test]
#[ignore = "needs Valkey from conda-forge"]
fn the_middleware_finds_its_store_through_a_hosts_file_that_was_replaced() {
    let lab = Lab::new();
    let (first, _second, _fenced) = (Valkey::on_loopback(&lab), Valkey::new(&lab), fenced(&lab));
    lab.command("mount").args(["-t", "tmpfs", "-o", "mode=755", "etc", "/etc"]).run().ok();
    std::fs::write("/etc/nsswitch.conf", "hosts: files\n").unwrap();
    let point_at = |address: &str| {
        std::fs::write("/etc/hosts.new", format!("{address} store.test\n")).unwrap();
        std::fs::rename("/etc/hosts.new", "/etc/hosts").unwrap();
    };
    point_at("127.0.0.1");
    let mut agent = Agent::start(&lab, &format!("{MIDDLEWARE}\nreplay_redis_url = 'redis://store.test'"));
    await_page(&lab, "ready", "ready");

    point_at(Valkey::URL.trim_start_matches("redis://"));
    drop(first);
    agent.process.wait_for("/etc/hosts was replaced");
    agent.process.wait_for("lost data");
    await_page(&lab, "ready", "ready");
}

#[test]
fn no_shortage_of_descriptors_makes_a_running_sandbox_look_ended() {
    let lab = Lab::new();
    let sandbox = Workload::with_veth();
    sandbox.fence(&lab, "box", "");
    let list = |limit| {
        let mut command = lab.command("prlimit");
        command.arg(format!("--nofile={limit}")).arg(tools::agent()).args(["fence", "list"]).run().status
    };
    let statuses: Vec<_> = (4..32).map(list).collect();
    assert!(statuses[0] != Some(0) && statuses.last() == Some(&Some(0)), "{statuses:?}");
    assert_eq!(listed(&lab).len(), 1);
}

#[test]
fn a_removal_that_was_cut_short_leaves_no_pin() {
    let lab = Lab::new();
    let sandbox = Workload::isolated();
    sandbox.fence(&lab, "box", "--topology loopback");
    // The folder of its pins cannot be deleted while it holds a mount point.
    let obstacle = pins(&lab, "cgroups")[0].with_file_name("obstacle");
    std::fs::create_dir(&obstacle).unwrap();
    lab.command("mount").args(["-t", "tmpfs", "none"]).arg(&obstacle).run().ok();
    assert_ne!(lab.agent("fence remove box").run().status, Some(0));
    lab.command("umount").arg(&obstacle).run().ok();
    lab.agent("events").run().ok();
    assert_eq!((pins(&lab, "cgroups").len(), map_entries(&lab)), (0, 0));
}

#[test]
fn an_agent_that_is_short_of_descriptors_keeps_its_pins_and_catches_up() {
    let lab = Lab::new();
    let mut agent = Agent::start(&lab, "");
    let maps = || std::fs::read_dir(lab.pin_dir().join("v1/maps")).unwrap().count();
    let (before, mut sandboxes) = (maps(), Vec::new());
    for spare in 0..4 {
        spare_descriptors(agent.process.pid(), Some(spare));
        sandboxes.push(Workload::isolated().confined());
        sandboxes[spare].fence(&lab, &format!("box-{spare}"), "--topology loopback");
        agent.process.wait_for("Too many open files");
        // Time to do harm in. None is needed to pass.
        std::thread::sleep(std::time::Duration::from_millis(400));
        assert_eq!(maps(), before);
    }
    spare_descriptors(agent.process.pid(), None);
    (0..4).for_each(|index| drop(agent.await_row(&format!("box-{index}"), "kernel", "closed")));
}

#[test]
fn a_middleware_that_can_take_no_connection_is_not_ready_until_it_can() {
    let lab = Lab::new();
    let (_sandbox, caller) = fenced(&lab);
    let agent = Agent::start(&lab, MIDDLEWARE);
    caller.await_answer("box", "allow");
    let await_problem = |is_wanted: fn(Option<&str>) -> bool| {
        let middleware = || agent.status()["agent"]["middleware"].take();
        eventually("its readiness", || Some(middleware()).filter(|it| is_wanted(it["problem"].as_str())))
    };
    let listen = await_problem(|problem| problem.is_none())["listen"].take();
    // The sandbox's own connection may still be closing, which would leave room.
    let mut waiting = Vec::new();
    eventually("a connection that must wait", || {
        spare_descriptors(agent.child(), Some(0));
        waiting.push(std::net::TcpStream::connect(listen.as_str()?).unwrap());
        agent.process.output().contains("taking a connection").then_some(())
    });
    await_problem(|problem| problem.is_some_and(|it| it.contains("no connection can be taken")));
    spare_descriptors(agent.child(), None);
    await_problem(|problem| problem.is_none());
}

#[test]
fn a_folder_of_receipts_may_hold_their_key_and_what_a_crash_leaves() {
    let lab = Lab::new();
    let (_sandbox, caller) = fenced(&lab);
    let config = format!("{MIDDLEWARE}\nreceipt_log = 'volume/log.jsonl'\nreceipt_key = 'volume/signer.key'");
    stop(Agent::start(&lab, &config));
    lab.write("volume/.tmpAbC123", "");
    std::fs::create_dir(lab.path("volume/lost+found")).unwrap();
    let agent = Agent::start(&lab, &config);
    caller.await_answer("box", "allow");
    stop(agent);
    lab.write("volume/notes.txt", "");
    assert!(lab.agent("run --config agent.toml").run().expect_status(2).stderr.contains("other files"));
}

#[test]
fn a_trust_policy_that_is_refused_spoils_neither_a_reload_nor_the_next_start() {
    let lab = Lab::new();
    let (_sandbox, caller) = fenced(&lab);
    let saved = || std::fs::read_to_string(lab.path("trust.json")).unwrap();
    let put = |text: &str| std::fs::rename(lab.write("draft", text), lab.path("trust.json")).unwrap();
    let first = saved();
    caller.trust("other", "");
    let (second, mut agent) = (saved(), Agent::start(&lab, MIDDLEWARE));
    put(&first);
    lab.agent("config check --config agent.toml").run().expect_status(2);
    agent.process.signal(Signal::SIGHUP);
    agent.process.wait_for("not reloading");
    caller.await_answer("box", "allow");

    // The middleware cannot enforce this one, so the agent must not count it as having been in force.
    let mut third: serde_json::Value = serde_json::from_str(&second).unwrap();
    third["version"] = 3.into();
    third["sandboxes"]["box"]["max_result_bytes"] = 1000.into();
    put(&third.to_string());
    eventually("both to refuse it", || {
        (agent.process.output().matches("--evaluate-results").count() >= 2).then_some(())
    });
    put(&second);
    stop(agent);
    let _agent = Agent::start(&lab, MIDDLEWARE);
    caller.await_answer("box", "allow");
}

#[test]
fn a_failure_to_read_the_records_of_open_policies_shuts_the_gate_only_if_there_is_one() {
    let lab = Lab::new();
    let (_sandbox, caller) = fenced(&lab);
    let obstacle = lab.write("state/agent/open-policies", "");
    let agent = Agent::start(&lab, MIDDLEWARE);
    caller.await_answer("box", "allow");
    stop(agent);

    std::fs::remove_file(obstacle).unwrap();
    lab.write("state/agent/open-policies/box.json", "{");
    let agent = Agent::start(&lab, MIDDLEWARE);
    agent.await_row("box", "policy", "open");
    assert_eq!(caller.call("box"), "tenuo_path_unproven");
}

#[test]
fn only_proofs_that_receipts_name_are_kept_and_an_archive_takes_the_old_ones() {
    let lab = Lab::new();
    let ((sandbox, caller), silent) = (fenced(&lab), Workload::isolated().confined());
    silent.fence(&lab, "silent", "--topology loopback");
    caller.trust("silent", "");
    let files = |dir| std::fs::read_dir(lab.path(dir)).into_iter().flatten().map(|it| it.unwrap().path());
    let is_stored = |id: &str| {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        files("state/receipts/proofs").any(|path| read(path).contains(&format!("\"{id}\"")))
    };
    let agent = Agent::start(&lab, MIDDLEWARE);
    caller.await_answer("box", "allow");
    eventually("its proof", || is_stored("silent").then_some(()));
    drop((sandbox, silent));
    eventually("its proof to go", || (!is_stored("silent")).then_some(()));
    assert!(is_stored("box"));
    stop(agent);

    // As if the log had filled a segment, long after the sandbox ended.
    let entries = lab.agent("receipts verify --format json").run().ok().json()["entries"].as_u64().unwrap();
    let segment = lab.path(&format!("state/receipts/receipts.{entries:012}.jsonl"));
    std::fs::rename(lab.path("state/receipts/receipts.jsonl"), segment).unwrap();
    lab.command("touch").args(["-d", "2 days ago"]).args(files("state/receipts/proofs")).run().ok();
    let later = Workload::isolated().confined();
    later.fence(&lab, "silent", "--topology loopback");
    let agent = Agent::start(&lab, MIDDLEWARE);
    caller.await_answer("silent", "allow");
    stop(agent);
    assert_eq!(lab.agent("receipts archive --to old --format json").run().ok().json()["segments"], 1);
    assert!(!is_stored("box"));
    for part in ["--log old/receipts.jsonl", "--partial"] {
        assert_eq!(
            lab.agent(&format!("receipts verify --format json {part}")).run().ok().json()["proven"],
            1
        );
    }
}
