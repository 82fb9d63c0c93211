//! Keeps the ConfigMap from which middleware replicas learn the keys of a cluster's nodes.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read a service account; only a pod can enrol a key")]
    NotInPod(#[from] kube::config::InClusterError),
    #[error("cannot enrol the node's key; the pod must be allowed to patch the ConfigMap and list nodes")]
    Api(#[from] kube::Error),
}

/// Enters `key` under `node`, and drops the keys of nodes that have left the cluster.
pub async fn enrol(config_map: &str, node: &str, key: &str) -> Result<(), Error> {
    let mut config = kube::Config::incluster()?;
    config.read_timeout = Some(Duration::from_secs(30));
    let client = Client::try_from(config)?;
    let maps = Api::<ConfigMap>::default_namespaced(client.clone());
    let merge = async |data: Value| {
        maps.patch(config_map, &PatchParams::default(), &Patch::Merge(json!({"data": data}))).await
    };
    let enrolled = merge(json!({node: key})).await?.data.unwrap_or_default();
    // Nodes are listed after the keys, so that one which joins meanwhile is not taken to have left.
    let nodes = Api::<Node>::all(client).list_metadata(&ListParams::default()).await?;
    let nodes: HashSet<_> = nodes.iter().map(ResourceExt::name_any).collect();
    let left: BTreeMap<_, _> =
        enrolled.keys().filter(|name| !nodes.contains(*name)).map(|name| (name, ())).collect();
    merge(json!(left)).await?;
    Ok(())
}
