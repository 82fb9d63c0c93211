//! No call is allowed without a fresh proof.

use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tenuo_tests::{Agent, Caller, Lab, Probe, Run, Workload, eventually, intruder, tools};

use super::{CLOSED_POLICY, open_policy};

const UNPROVEN: &str = "tenuo_path_unproven";
const MIDDLEWARE: &str = "[middleware]\ninsecure_dev = true\npolicy = 'trust.json'";
const FROM_FILE: &str = "[openshell]\npolicy_file = 'openshell.yaml'";

fn fenced(lab: &Lab) -> (Workload, Caller<'_>) {
    let sandbox = Workload::with_veth().confined();
    sandbox.fence(lab, "box", "");
    lab.write("openshell.yaml", CLOSED_POLICY);
    (sandbox, Caller::new(lab, &["box", "unfenced"]))
}

#[test]
fn calls_follow_the_fence_and_receipts_name_the_proof() {
    let lab = Lab::new();
    let (sandbox, caller) = fenced(&lab);
    let agent = Agent::start(&lab, &format!("{FROM_FILE}\n{MIDDLEWARE}"));
    caller.await_answer("box", "allow");
    assert_eq!(caller.call("unfenced"), UNPROVEN);

    lab.agent("fence remove box").run().ok();
    caller.await_answer("box", UNPROVEN);
    sandbox.fence(&lab, "box", "");
    caller.await_answer("box", "allow");

    let xdp = intruder::xdp_on(&lab, "host0");
    caller.await_answer("box", UNPROVEN);
    let row = agent.await_row("box", "kernel", "open");
    assert!(row["problems"][0].as_str().unwrap().contains("XDP") && row["calls_allowed"] == false, "{row}");
    drop(xdp);
    caller.await_answer("box", "allow");

    let report = lab.agent("receipts verify --format json --node-key state/node.pub").run().ok().json();
    assert!(report["proven"].as_u64() >= Some(3) && report["proven"] == report["allowed"], "{report}");
    let ran = lab.agent("receipts verify --node-key issuer.pub").run().expect_status(1);
    assert!(ran.stdout.contains("not a key that you gave"), "{ran}");
    let proofs = std::fs::read_dir(lab.path("state/receipts/proofs")).unwrap().map(|it| it.unwrap().path());
    for proof in proofs {
        let verified = lab.agent("verify --key state/node.pub --format json").arg(&proof).run().json();
        assert_eq!(verified["valid"], true);
        std::fs::remove_file(proof).unwrap();
    }
    assert!(lab.agent("receipts verify").run().expect_status(1).stdout.contains("its proof is missing"));
    let events = lab.agent("events --sandbox box").run().ok().stdout;
    assert!(
        events.contains("ALLOWED POST") && events.contains(&format!("[reason:{UNPROVEN}] [tool:read_logs]")),
        "{events}"
    );
}

#[test]
fn each_opening_of_a_path_names_its_own_process() {
    let lab = Lab::new();
    let (sandbox, _caller) = fenced(&lab);
    let outside = || {
        let probe = Probe::start(&mut std::process::Command::new(tools::probe()));
        sandbox.cgroup.add(probe.pid()).unwrap();
        (format!("process {} (probe) runs outside", probe.pid()), probe)
    };
    let (first, probe) = outside();
    let agent = Agent::start(&lab, FROM_FILE);
    agent.await_finding("path_open", &first);
    drop(probe);
    agent.await_row("box", "kernel", "closed");
    let (second, _probe) = outside();
    agent.await_finding("path_open", &second);
    assert!(agent.await_row("box", "kernel", "open")["problems"].to_string().contains(&second));
}

#[test]
fn calls_follow_openshells_policy() {
    let lab = Lab::new();
    let (_sandbox, caller) = fenced(&lab);
    lab.write("openshell.yaml", open_policy());
    let agent = Agent::start(&lab, &format!("{FROM_FILE}\n{MIDDLEWARE}"));
    agent.await_finding("policy_open", "10.77.0.10");
    assert_eq!(caller.call("box"), UNPROVEN);

    // An open policy that can no longer be read stays open. A change of its servers has it read now.
    std::fs::remove_file(lab.path("openshell.yaml")).unwrap();
    let add = "policy add --policy trust.json --sandbox-id box --trusted-root issuer.pub --tools a --mcp";
    lab.agent(&format!("{add} http://{}:8932/mcp", Caller::SERVER)).run().ok();
    caller.trust("other", "");
    assert_eq!(caller.call("other"), UNPROVEN);
    assert_eq!(caller.call("box"), UNPROVEN);
    drop(agent);
    let agent = Agent::start(&lab, &format!("{FROM_FILE}\n{MIDDLEWARE}"));
    agent.await_row("box", "policy", "open");
    assert_eq!(caller.call("box"), UNPROVEN);
    lab.write("openshell.yaml", CLOSED_POLICY);
    caller.await_answer("box", "allow");
    agent.await_row("box", "verdict", "closed");
}

#[test]
fn an_unknown_policy_is_a_finding_and_denies_only_under_strict() {
    let lab = Lab::new();
    let (_sandbox, caller) = fenced(&lab);
    let agent = Agent::start(&lab, MIDDLEWARE);
    agent.await_finding("policy_unknown", "no OpenShell policy");
    caller.await_answer("box", "allow");
    drop(agent);
    caller.await_answer("box", "unreachable");

    let agent = Agent::start(&lab, &format!("gate = 'strict'\n{MIDDLEWARE}"));
    agent.await_row("box", "kernel", "closed");
    assert_eq!(caller.call("box"), UNPROVEN);
}

#[test]
fn audit_mode_and_exemptions_show_in_receipts() {
    let lab = Lab::new();
    let caller = Caller::new(&lab, &["box"]);
    caller.trust("vm", "--path-proof exempt");
    let mut agent = Agent::start(&lab, MIDDLEWARE);
    assert_eq!([caller.call("vm"), caller.call("box")], ["allow", UNPROVEN]);
    agent.process.signal(Signal::SIGTERM);
    agent.process.wait();
    let _agent = Agent::start(&lab, &format!("mode = 'audit'\n{MIDDLEWARE}"));
    assert_eq!(caller.call("box"), "allow");
    let exported = lab.agent("receipts export").run().ok().stdout;
    assert!(exported.contains("proof=exempt") && exported.contains("proof=audit"), "{exported}");
    assert_eq!(lab.agent("receipts verify --format json").run().ok().json()["unproven"], 2);
}

#[test]
fn a_hung_agent_closes_the_gate_and_a_dead_middleware_is_restarted() {
    let lab = Lab::new();
    let (_sandbox, caller) = fenced(&lab);
    let agent = Agent::start(&lab, MIDDLEWARE);
    caller.await_answer("box", "allow");
    agent.process.signal(Signal::SIGSTOP);
    caller.await_answer("box", UNPROVEN);
    agent.process.signal(Signal::SIGCONT);
    caller.await_answer("box", "allow");

    kill(Pid::from_raw(agent.child().cast_signed()), Signal::SIGKILL).unwrap();
    agent.await_finding("middleware_ended", "SIGKILL");
    caller.await_answer("box", "allow");
    let get = |path| lab.command("curl").args(["-sf", &format!("http://127.0.0.1:9090/{path}")]).run();
    eventually("readiness", || (get("ready").status == Some(0)).then_some(()));
    let metrics = get("metrics").ok().stdout;
    assert!(metrics.contains("tenuo_agent_kernel_verdicts{verdict=\"closed\"} 1"), "{metrics}");
    assert!(
        metrics.contains("tenuo_openshell_policy_version") && metrics.matches("# EOF").count() == 1,
        "{metrics}"
    );
}

#[test]
fn a_trust_policy_is_followed_when_its_whole_folder_is_replaced() {
    let lab = Lab::new();
    let (_sandbox, caller) = fenced(&lab);
    let deploy = |folder: &str| {
        lab.write(&format!("{folder}/trust.json"), std::fs::read(lab.path("trust.json")).unwrap());
        lab.command("ln").args(["-sfn", folder, "current"]).run().ok();
    };
    deploy("first");
    let mut agent = Agent::start(&lab, &MIDDLEWARE.replace("trust.json", "current/trust.json"));
    caller.await_answer("box", "allow");
    let warrant = lab.agent("warrant inspect warrant --format json").run().ok().json()["warrant_id"].take();
    let revoke = "revoke --issuer-key issuer.key --policy trust.json";
    lab.agent(revoke).arg(warrant.as_str().unwrap()).run().ok();
    deploy("second");
    caller.await_answer("box", "tenuo_revoked");

    agent.process.wait_for("policy version 3 is in force");
    let child = agent.child();
    lab.command("ln").args(["-sfn", "first", "current"]).run().ok();
    agent.process.wait_for("stays in force");
    // Time to do harm in. None is needed to pass.
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!((agent.child(), &*caller.call("box")), (child, "tenuo_revoked"));
    assert_eq!(agent.findings("middleware_ended"), [""; 0]);
}

#[test]
fn the_middleware_has_no_privilege() {
    let lab = Lab::new();
    let (_sandbox, _caller) = fenced(&lab);
    let agent = Agent::start(&lab, MIDDLEWARE);
    let child = procfs::process::Process::new(agent.child().cast_signed()).unwrap();
    for thread in child.tasks().unwrap().flatten() {
        let status = thread.status().unwrap();
        assert_eq!((status.euid, status.capprm, status.capbnd), (60_707, 0, Some(0)));
        assert_eq!((status.seccomp, status.nonewprivs), (Some(2), Some(1)));
    }

    drop(agent);
    std::fs::set_permissions(lab.path("trust.json"), std::fs::Permissions::from_mode(0o600)).unwrap();
    let ran = lab.agent("run --config agent.toml").run();
    assert!(ran.expect_status(2).stderr.contains("cannot reach"));
}

#[test]
fn the_status_allows_no_calls_of_a_sandbox_that_the_trust_policy_does_not_list() {
    let lab = Lab::new();
    let (sandbox, caller) = (Workload::with_veth().confined(), Caller::new(&lab, &["other"]));
    sandbox.fence(&lab, "box", "");
    let agent = Agent::start(&lab, MIDDLEWARE);
    assert_eq!(agent.await_row("box", "kernel", "closed")["calls_allowed"], false);
    caller.trust("box", "");
    agent.await_row("box", "calls_allowed", true);
}
