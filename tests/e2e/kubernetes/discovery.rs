//! `run` finds workload pods, and fences each to its own supervisor.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};
use tenuo_tests::{Background, Lab, Run, Workload, eventually, spare_descriptors};

use super::cluster::{Cluster, patiently};
use super::node::Node;
use super::{enter, pod, service};
use crate::fence::{counted, listed, map_entries};

const SERVICE: &str = "10.96.0.20";

#[test]
#[ignore = "runs a Kubernetes cluster"]
fn on_a_bridge_a_pod_reaches_its_own_supervisor_only() {
    reaches_its_own_supervisor_only("bridge");
}

#[test]
#[ignore = "runs a Kubernetes cluster"]
fn on_point_to_point_links_a_pod_reaches_its_own_supervisor_only() {
    reaches_its_own_supervisor_only("ptp");
}

fn reaches_its_own_supervisor_only(cni_plugin: &str) {
    let lab = Lab::new();
    let mut cluster = Cluster::start(&lab);
    let _node = Node::start(&lab, cni_plugin, &[]);
    cluster.start_controllers();
    cluster.create(&[
        service("a", "supervisor", SERVICE),
        service("a", "workload", "10.96.0.21"),
        service("b", "supervisor", "10.96.0.22"),
        pod("a", "a", "workload"),
        pod("first", "a", "supervisor"),
        pod("stranger", "b", "supervisor"),
    ]);
    let [own, first, stranger] = ["a", "first", "stranger"].map(|name| cluster.running(name));
    let (mut workload, mut supervisor) = (enter(&cluster, "a"), enter(&cluster, "first"));
    let others = [&format!("{stranger}:5500"), "10.96.0.22:5500", &format!("{first}:5501"), "192.0.2.1:6443"]
        .map(|to| format!("tcp {to}"));
    for command in others.iter().chain(&[format!("tcp {SERVICE}:5500")]) {
        patiently(command, || workload.tries(command) == "ok");
    }
    patiently("the workload's Service", || supervisor.tries("tcp 10.96.0.21:5500") == "ok");

    // Both directions talk while the fence goes up, and while it learns another supervisor's address.
    workload.does(&format!("talk {SERVICE}:5500"));
    supervisor.does("talk 10.96.0.21:5500");
    let _agent = run(&lab, "");
    fenced(&lab, "a", &[SERVICE, &first]);
    cluster.create(&[pod("second", "a", "supervisor")]);
    let second = cluster.running("second");
    fenced(&lab, "a", &[SERVICE, &first, &second]);
    let mut successor = enter(&cluster, "second");
    successor.does(&format!("talk {own}:5500"));
    workload.does("talking");
    supervisor.does("talking");
    assert_eq!(listed(&lab)[0]["denied"], 0, "a packet of the control channel was dropped");

    for command in &others {
        assert_eq!(workload.tries(command), "ECONNREFUSED", "{command}");
    }
    eventually("the attempts' events", || (counted(&lab, "a") == others.len() as u64).then_some(()));
    assert_eq!(enter(&cluster, "stranger").tries(&format!("tcp {own}:5500")), "TimedOut");
    supervisor.does("tcp 192.0.2.1:6443");

    // Unlike OpenShell's, this workload keeps a container's default capabilities, as its pause process does.
    let proof = lab.agent("prove a").run().expect_status(1).stdout;
    assert!(proof.contains("(probe) has NET_RAW") && !proof.contains("(pause)"), "{proof}");

    // The first supervisor's address may go to any pod now, so it is closed.
    cluster.kubectl("delete pod first").run().ok();
    fenced(&lab, "a", &[SERVICE, &second]);
    assert_eq!(workload.tries(&format!("tcp {first}:5500")), "ECONNREFUSED");
    patiently("the Service to follow", || workload.tries(&format!("tcp {SERVICE}:5500")) == "ok");
    successor.does("talking");

    cluster.kubectl("delete pod a").run().ok();
    eventually("the fence to go", || (map_entries(&lab) == 0).then_some(()));
}

#[test]
#[ignore = "runs a Kubernetes cluster"]
fn a_pod_waits_for_its_supervisor_and_then_stays_fenced_while_it_runs() {
    let lab = Lab::new();
    let mut cluster = Cluster::start(&lab);
    let _node = Node::start(&lab, "bridge", &[]);
    cluster.start_controllers();
    let _agent = run(&lab, "");
    // Early releases have only the workload's Service, and the supervisor dials.
    cluster.create(&[service("a", "workload", SERVICE), pod("a", "a", "workload")]);
    let own = cluster.running("a");
    reported(&lab, "its supervisor's pod has no address yet");
    assert_eq!(listed(&lab), [] as [Value; 0]);
    let mut workload = enter(&cluster, "a");
    workload.does("tcp 192.0.2.1:6443");

    for name in ["first", "second"] {
        cluster.create(&[pod(name, "a", "supervisor")]);
        fenced(&lab, "a", &[&cluster.running(name)]);
        enter(&cluster, name).does(&format!("talk {own}:5500"));
        cluster.kubectl("label pod a openshell.ai/boundary-role-").run().ok();
        cluster.kubectl(&format!("delete pod {name}")).run().ok();
        fenced(&lab, "a", &[]);
        assert_eq!(workload.tries("tcp 192.0.2.1:6443"), "ECONNREFUSED");
    }
}

#[test]
#[ignore = "runs a Kubernetes cluster"]
fn a_supervisor_that_goes_while_the_agent_is_down_loses_its_place_in_the_fence() {
    let lab = Lab::new();
    let mut cluster = Cluster::start(&lab);
    let _node = Node::start(&lab, "bridge", &[]);
    cluster.start_controllers();
    let agent = run(&lab, "");
    cluster.create(&[
        service("a", "workload", SERVICE),
        pod("a", "a", "workload"),
        pod("s", "a", "supervisor"),
    ]);
    let supervisor = cluster.running("s");
    fenced(&lab, "a", &[&supervisor]);
    drop(agent);
    cluster.kubectl("delete pod s").run().ok();
    fenced(&lab, "a", &[&supervisor]);

    let _agent = run(&lab, "");
    fenced(&lab, "a", &[]);
    let status = lab.agent("status --format json").run().stdout;
    assert!(!status.contains("no address yet"), "{status}");
}

#[test]
#[ignore = "runs a Kubernetes cluster"]
fn a_pod_that_starts_while_descriptors_are_short_is_fenced_afterwards() {
    let lab = Lab::new();
    let mut cluster = Cluster::start(&lab);
    let _node = Node::start(&lab, "ptp", &[]);
    cluster.start_controllers();
    let agent = run(&lab, "");
    cluster.create(&[service("a", "supervisor", SERVICE), pod("first", "a", "supervisor")]);
    let first = cluster.running("first");
    spare_descriptors(agent.pid(), Some(0));
    cluster.create(&[pod("a", "a", "workload")]);
    cluster.running("a");
    // Until the pod's last events have passed. No time is needed to pass.
    std::thread::sleep(Duration::from_secs(7));
    assert_eq!(listed(&lab), [] as [Value; 0]);
    spare_descriptors(agent.pid(), None);
    fenced(&lab, "a", &[SERVICE, &first]);
}

#[test]
#[ignore = "runs a Kubernetes cluster"]
fn a_pod_whose_namespace_is_made_anew_is_fenced_anew() {
    let lab = Lab::new();
    let mut cluster = Cluster::start(&lab);
    let _node = Node::start(&lab, "ptp", &[]);
    cluster.start_controllers();
    let _agent = run(&lab, "");
    cluster.create(&[service("a", "supervisor", SERVICE), pod("first", "a", "supervisor")]);
    let first = cluster.running("first");
    cluster.create(&[pod("a", "a", "workload")]);
    cluster.running("a");
    let before = fenced(&lab, "a", &[SERVICE, &first]);

    let cgroup = tenuo_agent::sys::cgroup::mount_point().unwrap().join(before["cgroup"].as_str().unwrap());
    fs::write(cgroup.join("cgroup.kill"), "1").unwrap();
    patiently("a new fence", || matches!(&listed(&lab)[..], [only] if only["netns"] != before["netns"]));
    patiently("the new container", || {
        cluster.kubectl("exec a -- /probe").arg("tcp 192.0.2.1:6443").run().stdout == "ECONNREFUSED\n"
    });
}

#[test]
#[ignore = "runs a Kubernetes cluster"]
fn other_layouts_are_reported_and_other_namespaces_are_not_believed() {
    let lab = Lab::new();
    let mut cluster = Cluster::start(&lab);
    let _node = Node::start(&lab, "bridge", &[]);
    cluster.start_controllers();
    cluster.kubectl("create namespace tenant").run().ok();
    patiently("a service account", || cluster.succeeds("get serviceaccount default --namespace tenant"));
    let with = |mut object: Value, section: &str, key: &str, value: Value| {
        object[section][key] = value;
        object
    };
    let tenants = |object| with(object, "metadata", "namespace", json!("tenant"));
    let old = with(pod("old", "", ""), "metadata", "labels", json!({}));
    cluster.create(&[
        pod("shared", "shared", "workload"),
        with(pod("host", "host", "workload"), "spec", "hostNetwork", json!(true)),
        with(old, "metadata", "annotations", json!({"openshell.io/sandbox-id": "old"})),
        with(pod("far", "elsewhere", "workload"), "spec", "nodeName", json!("another")),
        tenants(service("claimed", "supervisor", SERVICE)),
        tenants(pod("claimed", "claimed", "workload")),
        tenants(pod("first", "claimed", "supervisor")),
    ]);
    cluster.kubectl("wait --for condition=Ready --timeout 3m pods --all --namespace tenant").run().ok();

    let agent = run(&lab, r#"namespaces = ["open*"]"#);
    reported(&lab, "no control Service of its own");
    reported(&lab, "the pod uses the node's network");
    let status = reported(&lab, "not labelled as a workload");
    assert!(!status.contains("claimed") && !status.contains("elsewhere"), "{status}");
    assert_eq!(listed(&lab), [] as [Value; 0]);
    enter(&cluster, "shared").does("tcp 192.0.2.1:6443");

    drop(agent);
    let _agent = run(&lab, r#"namespaces = ["openshell", "tenant"]"#);
    let first = cluster.get("pod first --namespace tenant");
    fenced(&lab, "claimed", &[SERVICE, first["status"]["podIP"].as_str().unwrap()]);
}

/// The systemd driver needs systemd, so this test makes the pod's cgroup and reports its status by hand.
#[test]
#[ignore = "runs a Kubernetes cluster"]
fn an_api_server_that_is_absent_or_restarts_is_caught_up_with() {
    let lab = Lab::new();
    let mut cluster = Cluster::start(&lab);
    cluster.kubectl("create serviceaccount default").run().ok();
    cluster.create(&[
        service("a", "supervisor", SERVICE),
        pod("a", "a", "workload"),
        pod("s", "a", "supervisor"),
    ]);
    let move_supervisor = |cluster: &Cluster, ip: &str| {
        let patch = json!({"status": {"podIP": ip, "podIPs": [{"ip": ip}]}});
        cluster.kubectl(&format!("patch pod s --subresource status --type merge --patch {patch}")).run().ok();
    };
    move_supervisor(&cluster, "10.200.0.1");
    let mut sandbox = Workload::with_veth();
    let uid = cluster.get("pod a")["metadata"]["uid"].as_str().unwrap().replace('-', "_");
    let slice = format!("kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{uid}.slice");
    let scope = sandbox.cgroup.path().join(&slice).join("cri-containerd-1.scope");

    cluster.api_server = None;
    let agent = run(&lab, "");
    reported(&lab, "Connection refused");
    cluster.start_api_server();
    reported(&lab, "watching");
    fs::create_dir_all(&scope).unwrap();
    fs::write(scope.join("cgroup.procs"), sandbox.pid().to_string()).unwrap();
    let fence = fenced(&lab, "a", &[SERVICE, "10.200.0.1"]);
    assert!(fence["cgroup"].as_str().unwrap().ends_with(&slice), "{fence}");

    sandbox.probe.does("echo [::]:5500");
    cluster.api_server = None;
    reported(&lab, "Connection refused");
    TcpStream::connect_timeout(&SocketAddr::from(([10, 200, 0, 2], 5500)), Duration::from_secs(30)).unwrap();
    assert_eq!(sandbox.probe.tries("tcp 10.200.0.7:5500"), "ECONNREFUSED");
    // The agent sleeps through the change, so that it can learn of it only by catching up.
    agent.signal(nix::sys::signal::SIGSTOP);
    cluster.start_api_server();
    move_supervisor(&cluster, "10.200.0.7");
    agent.signal(nix::sys::signal::SIGCONT);
    fenced(&lab, "a", &[SERVICE, "10.200.0.7"]);
    reported(&lab, "watching");
}

fn run(lab: &Lab, settings: &str) -> Background {
    let config = format!("[discovery.kubernetes]\nkubeconfig = 'admin.json'\nnode = 'node'\n{settings}",);
    lab.write("agent.toml", config);
    lab.agent("run --config agent.toml").start()
}

/// Waits until the one fence is `id`'s, is whole, and lets these addresses through.
#[track_caller]
pub fn fenced(lab: &Lab, id: &str, peers: &[&str]) -> Value {
    let peers = if peers.is_empty() { Value::Null } else { json!(peers) };
    eventually(&format!("a fence around {id} that allows {peers}"), || match &listed(lab)[..] {
        [it] if it["id"] == id && it["supervisor"] == peers && it["faults"] == json!([]) => Some(it.clone()),
        _ => None,
    })
}

#[track_caller]
fn reported(lab: &Lab, text: &str) -> String {
    eventually(text, || Some(lab.agent("status --format json").run().stdout).filter(|it| it.contains(text)))
}
