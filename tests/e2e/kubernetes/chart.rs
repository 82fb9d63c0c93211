//! The Helm chart, installed and run. The steps are in `tests/python/middleware/test_chart.py`.

use std::path::PathBuf;

use serde_json::json;
use tenuo_tests::{Lab, Run, tools};

use super::cluster::{Cluster, tool};
use super::node::{IMAGE, Node};
use super::{pod, service};

const SANDBOX: &str = "9716b4ed-4f9c-415f-bd76-9e64d7995b4e";

#[test]
#[ignore = "runs a Kubernetes cluster"]
fn one_install_fences_pods_and_gates_their_calls() {
    let lab = Lab::new();
    let mut cluster = Cluster::start(&lab);
    let _node = Node::start(&lab, "bridge", &programs(&lab));
    cluster.start_controllers();
    let mut workload = pod("workload", SANDBOX, "workload");
    workload["spec"]["containers"][0]["securityContext"] = json!({
        "runAsUser": 1000,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    cluster.create(&[
        service(SANDBOX, "supervisor", "10.96.0.20"),
        pod("supervisor", SANDBOX, "supervisor"),
        workload,
    ]);
    cluster.create(&[0, 1, 2].map(|number| {
        let dir = lab.path(&format!("volume-{number}"));
        std::fs::create_dir(&dir).unwrap();
        let spec = json!({"capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": dir},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [
                {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]},
            ]}},
        });
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": format!("v{number}")}, "spec": spec})
    }));

    tool(&lab, "env")
        .arg(tools::python("current"))
        .args(["-B", "-m", "unittest", "test_chart"])
        .env("PYTHONPATH", tools::repo("tests/python/middleware"))
        .env("TENUO_AGENT", tools::agent())
        .env("IMAGE", IMAGE)
        .run()
        .ok();
}

/// The agent, and Valkey with its libraries.
fn programs(lab: &Lab) -> Vec<(String, PathBuf)> {
    let valkey = tools::installed("valkey/bin/valkey-server");
    let linked = lab.command("ldd").arg(&valkey).run().ok().stdout;
    let mut files =
        vec![("usr/bin/tenuo-agent".into(), tools::agent()), ("usr/bin/valkey-server".into(), valkey)];
    files.push(("usr/bin/valkey-cli".into(), tools::installed("valkey/bin/valkey-cli")));
    for library in linked.split_whitespace().filter(|word| word.starts_with('/')) {
        let name = library.rsplit('/').next().unwrap();
        let place = if name.starts_with("ld-") { library[1..].into() } else { format!("usr/lib/{name}") };
        files.push((place, library.into()));
    }
    files
}
