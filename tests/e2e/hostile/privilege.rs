//! What a middleware that has been taken over, or a local user, can do to root's things.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;

use tenuo_agent::keys;
use tenuo_tests::{Agent, Caller, Lab, Probe, Ran, Run, Wire, Workload, intruder, memory, tools};

use crate::agent::CLOSED_POLICY;
use crate::fence::{listed, stray_frame};

const CONFIG: &str = "[middleware]\ninsecure_dev = true\npolicy = 'trust.json'";
const MIDDLEWARE_UID: u32 = 60_707;

#[test]
fn the_confined_child_can_read_no_key_touch_no_program_and_start_no_process() {
    let lab = Lab::new();
    let sandbox = Workload::with_veth();
    sandbox.fence(&lab, "box", "");
    let _caller = Caller::new(&lab, &["box"]);
    let agent = Agent::start(&lab, CONFIG);

    // It inherits nothing: neither the node's key, nor a handle on a program, a map or a namespace.
    let node_key = keys::read_secret(&lab.path("state/node.key")).unwrap().secret_key_bytes();
    assert_eq!(memory::holders(agent.process.pid(), &node_key), [agent.process.pid()]);
    let handles = |pid: u32| {
        let open = fs::read_dir(format!("/proc/{pid}/fd"))
            .unwrap()
            .flatten()
            .flat_map(|fd| fs::read_link(fd.path()));
        open.filter(|to| ["bpf-", "net:", "node.key"].iter().any(|it| to.to_string_lossy().contains(it)))
            .count()
    };
    assert!(handles(agent.process.pid()) > 0 && handles(agent.child()) == 0);
    drop(agent);

    // A probe under the child's own confinement stands in for a child that runs an attacker's code.
    let elsewhere = tempfile::NamedTempFile::new().unwrap();
    elsewhere.as_file().set_permissions(PermissionsExt::from_mode(0o644)).unwrap();
    let start = || {
        let mut probe = Probe::start(&mut lab.command(tools::probe()));
        probe.does(&format!("hold {}", intruder::pins(&lab, "links")[0].display()));
        probe
    };
    let (mut root, mut confined) = (start(), start());
    confined.does(&format!("become-middleware {}", lab.path("state/middleware").display()));
    for (attempt, refusal) in [
        ("read issuer.key", "EACCES"),
        ("read state/node.key", "EACCES"),
        (&format!("read {}", elsewhere.path().display()), "EACCES"),
        (&format!("read /proc/{}/environ", std::process::id()), "EACCES"),
        ("append trust.json", "EACCES"),
        ("append state/node.pub", "EACCES"),
        ("load-program", "EPERM"),
        ("fork", "EPERM"),
        ("spawn /bin/true", "EPERM"),
        ("detach-held", "EPERM"),
    ] {
        assert_eq!([confined.tries(attempt), root.tries(attempt)], [refusal, "ok"], "{attempt}");
    }
    assert_eq!(confined.tries("exec /bin/true"), "EPERM");
    for its_work in ["read trust.json", "append state/middleware/receipt.key", "echo 127.0.0.1:7000"] {
        confined.does(its_work);
    }
}

#[test]
fn links_that_the_child_leaves_give_it_nothing_at_the_next_start() {
    let lab = Lab::new();
    let _caller = Caller::new(&lab, &["box"]);
    drop(Agent::start(&lab, CONFIG));
    symlink(lab.path("state/node.key"), lab.path("state/middleware/to-file")).unwrap();
    symlink(lab.state_dir(), lab.path("state/middleware/to-folder")).unwrap();
    fs::hard_link(lab.path("issuer.key"), lab.path("state/middleware/second-name")).unwrap();
    lab.write("state/middleware/below/made-by-root", "");
    let _agent = Agent::start(&lab, CONFIG);
    let owners = ["state", "state/node.key", "issuer.key", "state/middleware/below/made-by-root"];
    assert_eq!(owners.map(|name| fs::metadata(lab.path(name)).unwrap().uid()), [0, 0, 0, MIDDLEWARE_UID]);
}

#[test]
fn a_local_user_can_remove_no_fence_forge_no_proof_and_read_no_key() {
    let lab = Lab::new();
    let (mut sandbox, wire) = (Workload::with_veth(), Wire::listen());
    let _caller = Caller::new(&lab, &["box"]);
    lab.write("closed.yaml", CLOSED_POLICY);
    Agent::configure(&lab, &format!("[openshell]\npolicy_file = 'closed.yaml'\n{CONFIG}"));
    // The agent makes its files under the loosest mask.
    let mut command = lab.command("sh");
    let mut agent =
        command.args(["-c", r#"umask 0; exec "$0" run --config agent.toml"#]).arg(tools::agent()).start();
    agent.wait_for("the agent is ready");
    sandbox.fence(&lab, "box", "");
    agent.wait_for("open");

    tools::copy_program(tools::agent(), lab.path("agent"));
    fs::create_dir(lab.path("home")).unwrap();
    std::os::unix::fs::chown(lab.path("home"), Some(1500), None).unwrap();
    let sh = |uid, script: &str| -> Ran { lab.command("sh").args(["-c", script]).uid(uid).gid(uid).run() };
    let find = |uid, test: &str| sh(uid, &format!("find state bpf/tenuo-agent issuer.key {test}")).stdout;
    for test in ["-writable", "-readable -name '*.key'"] {
        assert_eq!(find(1500, test), "", "{test}");
        assert!(find(0, test).contains("state/node.key"));
    }

    let forge = "TENUO_STATE_DIR=home ./agent prove box --out home/proof.json";
    for script in
        [&forge.replace("=home", "=state"), forge, "./agent fence remove box", "rm -r bpf/tenuo-agent/*"]
    {
        assert_ne!(sh(1500, script).status, Some(0), "{script}");
    }
    sandbox.probe.does(&stray_frame("eth0"));
    assert_eq!((listed(&lab).len(), wire.probes()), (1, 0));

    // A proof under any other key, and the node's own with a better verdict, are refused.
    sh(0, forge);
    lab.agent("prove box --out real.json").run().expect_status(1);
    let real = fs::read_to_string(lab.path("real.json")).unwrap();
    lab.write("altered.json", real.replace("\"open\"", "\"closed\""));
    let is_valid = |file| {
        lab.agent(&format!("verify {file} --key state/node.pub --format json")).run().json()["valid"] == true
    };
    assert_eq!(["home/proof.json", "altered.json", "real.json"].map(is_valid), [false, false, true]);

    sh(0, "./agent fence remove box").ok();
    sandbox.probe.does(&stray_frame("eth0"));
    assert_eq!(wire.probes(), 1);
}
