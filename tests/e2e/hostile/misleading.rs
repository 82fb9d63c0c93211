//! Links, pids and names that stand for something else than root takes them for.

use serde_json::{Value, json};
use tenuo_agent::sys::cgroup::OwnedCgroup;
use tenuo_agent::sys::locate;
use tenuo_tests::{Lab, Run, Workload, tools};

use crate::agent::CLOSED_POLICY;

#[test]
fn links_and_pipes_among_a_sandboxs_namespaces_are_neither_followed_nor_opened() {
    let (lab, other) = (Lab::new(), Workload::isolated());
    let script = format!(
        "mount -t tmpfs none /run; ip netns add real; cd /run/netns; mkfifo pipe
         ln -s /proc/{0}/ns/net absolute; ln -s ../../../../proc/{0}/ns/net relative; ln -s loop loop
         stat -c 'inode %i.' real; exec sleep 1000",
        other.pid()
    );
    let mut sandbox = lab.command("unshare").args(["--mount", "sh", "-ec", &script]).start();
    sandbox.wait_for(".");
    let found: Vec<_> = locate::named_by(sandbox.pid()).iter().map(|it| it.inode()).collect();
    assert!(!found.is_empty(), "the real one is the control");
    assert!(found.iter().all(|inode| sandbox.output() == format!("inode {inode}.\n")), "{found:?}");
}

/// In a PID namespace of its own, where the next pid can be chosen.
#[test]
fn a_reused_pid_gets_neither_the_fence_nor_a_say_in_its_proof() {
    let (lab, cgroup) = (Lab::new(), OwnedCgroup::create("tenuo-test").unwrap());
    let script = r#"
        agent=$1 procs=$2/cgroup.procs
        await() { until [ "$(cat /proc/$1/comm)" = sleep ]; do sleep 0.01; done; }
        unshare --user --map-root-user --net sleep 1000 & first=$!; await $first
        nsenter --target $first --user --net sleep 1000 & second=$!; await $second
        echo $first >$procs; echo $second >$procs
        $agent fence add --sandbox-id box --pid $first --topology loopback
        kill $first; wait $first || true
        echo $((first - 1)) >/proc/sys/kernel/ns_last_pid
        unshare --net sleep 1000 & [ $! = $first ]; await $first
        $agent prove box --out proof.json || true
        $agent fence list --format json >fences.json
        printf '%s' $second >second"#;
    let mut command = lab.command("unshare");
    command.args(["--pid", "--fork", "--mount-proc", "sh", "-ec", script, "sh"]);
    command.arg(tools::agent()).arg(cgroup.path()).run().ok();
    let read = |name| serde_json::from_slice::<Value>(&std::fs::read(lab.path(name)).unwrap()).unwrap();
    let (proof, fences) = (read("proof.json"), read("fences.json"));
    let rows = proof["kernel"]["paths"].as_array().unwrap();
    let row = rows.iter().find(|row| row["path"] == "capabilities").unwrap();
    let evidence = row["evidence"].as_str().unwrap();
    assert!(evidence.starts_with(&format!("process {} (sleep) has", read("second"))), "{row}");
    assert_eq!(evidence.matches("process").count(), 1, "{row}");
    assert!(!fences.to_string().contains("\"faults\":[\""), "{fences}");
}

#[test]
fn a_namesake_on_another_gateway_makes_the_policy_unknown() {
    const ID: &str = "9716b4ed-4f9c-415f-bd76-9e64d7995b4e";
    let lab = Lab::new();
    let sandbox = Workload::with_veth().confined();
    sandbox.fence(&lab, ID, "");
    let script = "#!/bin/sh\n[ \"$*\" = 'sandbox get --output json -- triage' ] && cat answer.json";
    lab.write_program("openshell", script);
    lab.write("agent.toml", "openshell.command = './openshell'");
    let policy: Value = serde_saphyr::from_str(CLOSED_POLICY).unwrap();
    for (id, policy, status, text) in [
        (json!(ID.to_uppercase()), &policy, 0, "CLOSED"),
        (json!(ID.replace('9', "0")), &policy, 3, "so it is another one"),
        (Value::Null, &policy, 3, "does not say which sandbox"),
        (json!(ID), &Value::Null, 3, "has no policy yet"),
    ] {
        let answer = json!({"id": id, "name": "triage", "policy_source": "sandbox", "policy": policy});
        lab.write("answer.json", format!("{answer:#}"));
        let ran =
            lab.agent(&format!("prove {ID} --name triage --config agent.toml")).run().expect_status(status);
        assert!(ran.stdout.contains(text), "{ran}");
    }
}
