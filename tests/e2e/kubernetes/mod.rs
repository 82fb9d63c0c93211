//! Pod discovery and the Helm chart, on a real one-node cluster inside a lab.

mod chart;
mod cluster;
mod discovery;
mod node;

use serde_json::{Value, json};
use tenuo_tests::Probe;

use cluster::Cluster;

/// A pod as OpenShell labels it. `role` is `workload` or `supervisor`.
fn pod(name: &str, id: &str, role: &str) -> Value {
    let container = json!({"name": "agent", "image": node::IMAGE, "command": ["/probe", "echo [::]:5500", "echo [::]:5501", "stay"]});
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": pair(id, role)},
        "spec": {
            "nodeName": "node",
            "containers": [container],
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 1,
        },
    })
}

/// The Service by which the pod with this role is dialled.
fn service(id: &str, role: &str, address: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": format!("os-{role}-{id}"), "labels": {"openshell.ai/managed-by": "openshell"}},
        "spec": {
            "selector": pair(id, role),
            "clusterIP": address,
            "ports": [{"port": 5500}],
            "publishNotReadyAddresses": true,
        },
    })
}

fn pair(id: &str, role: &str) -> Value {
    json!({"openshell.ai/boundary-pair": id, "openshell.ai/boundary-role": role})
}

/// A probe inside a pod.
fn enter(cluster: &Cluster, pod: &str) -> Probe {
    Probe::start(&mut cluster.kubectl(&format!("exec --stdin {pod} -- /probe")))
}
