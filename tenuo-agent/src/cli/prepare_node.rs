//! `tenuo-agent prepare-node`

use std::path::PathBuf;

use super::exit::{OrExit, Outcome, Status};
use super::output;
use crate::proof::NodeKey;
use crate::{enrol, paths, preflight, userfile};

#[derive(clap::Args)]
pub struct Args {
    /// Where to write preflight's result, for Node Feature Discovery
    #[arg(long, value_name = "FILE")]
    features: PathBuf,
    /// Put the node's public key in this ConfigMap of the pod's namespace
    #[arg(long, value_name = "CONFIGMAP")]
    enrol: Option<String>,
    /// The node's name in the cluster
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node: String,
}

/// It succeeds also on a node that is not ready, since the agent should still fence what lands there.
pub fn run(args: Args) -> Outcome {
    let report = preflight::run();
    output::line(&report)?;
    userfile::replace(&args.features, report.node_labels().as_bytes(), 0o644).or_unknown()?;
    let key = const_hex::encode(NodeKey::open(&paths::state_dir()).or_unknown()?.public());
    output::line(format_args!("node key: {key}"))?;
    let Some(config_map) = args.enrol else { return Ok(Status::Yes) };
    super::block_on(async {
        enrol::enrol(&config_map, &args.node, &key).await.or_unknown()?;
        Ok(Status::Yes)
    })
}
