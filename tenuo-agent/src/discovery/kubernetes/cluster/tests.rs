use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

fn pod(namespace: &str, id: &str, role: &str, status: Value) -> Option<Object> {
    let metadata = json!({"namespace": namespace, "uid": "pod-uid", "labels": {ROLE: role, PAIR: id}});
    let pod = json!({"metadata": metadata, "spec": {"containers": []}, "status": status});
    Object::of_pod(&serde_json::from_value(pod).unwrap())
}

fn supervisor(namespace: &str, id: &str, ip: &str) -> Option<Object> {
    pod(namespace, id, "supervisor", json!({"podIPs": [{"ip": ip}]}))
}

fn service(role: &str, ip: &str) -> Option<Object> {
    let spec = json!({"selector": {ROLE: role, PAIR: "a"}, "clusterIPs": [ip], "ports": [{"port": 6600}]});
    let service = json!({"metadata": {"namespace": "os-1"}, "spec": spec});
    Object::of_service(&serde_json::from_value(service).unwrap())
}

fn channel_of_a(objects: Vec<Option<Object>>) -> Channel {
    let mut cluster = Cluster::new(vec!["os-*".to_owned().try_into().unwrap()], 1);
    for (uid, object) in objects.into_iter().enumerate() {
        cluster.apply(0, Event::Set(uid.to_string(), object));
    }
    cluster.channel(&Pair { namespace: "os-1".into(), id: "a".parse().unwrap() })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn only_the_live_supervisor_and_its_service_are_peers_in_any_order(objects in Just(vec![
        supervisor("os-1", "a", "10.0.0.1"),
        supervisor("os-1", "b", "10.0.0.2"),
        supervisor("os-2", "a", "10.0.0.3"),
        pod("os-1", "a", "supervisor", json!({"phase": "Failed", "podIPs": [{"ip": "10.0.0.4"}]})),
        pod("os-1", "a", "workload", json!({"podIPs": [{"ip": "10.0.0.5"}]})),
        service("supervisor", "10.96.0.1"),
        service("workload", "10.96.0.2"),
    ]).prop_shuffle()) {
        let peers = ["10.96.0.1", "10.0.0.1"].map(|ip| ip.parse().unwrap()).into();
        prop_assert_eq!(channel_of_a(objects), Channel { port: Some(6600), has_supervisor: true, peers });
    }
}

#[test]
fn a_label_that_is_no_id_hides_no_pod() {
    assert_eq!(pod("os-1", "", "workload", json!({})).unwrap().pair.id.as_str(), "pod-uid");
}

#[test]
fn a_list_that_is_not_whole_changes_nothing_and_strange_namespaces_never_do() {
    let mut cluster = Cluster::new(vec!["os-*".to_owned().try_into().unwrap()], 2);
    let workload = |namespace: &str| Event::Set(namespace.into(), pod(namespace, "a", "workload", json!({})));
    assert!(matches!(cluster.apply(0, workload("os-1")), Changed::Nothing));
    assert!(matches!(cluster.apply(0, Event::Listed), Changed::Nothing));
    assert!(matches!(cluster.apply(1, Event::Listed), Changed::Everything));
    cluster.apply(0, workload("default"));
    assert_eq!(cluster.workloads().map(|(uid, ..)| uid).collect::<Vec<_>>(), ["os-1"]);
    assert!(matches!(cluster.apply(0, Event::Listing), Changed::Nothing));
    assert!(!cluster.is_listed());
}
