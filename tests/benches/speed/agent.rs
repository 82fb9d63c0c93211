//! `tenuo-agent run` as in production: TLS, tokens, a signed policy, and fenced sandboxes behind the gate.

use tenuo_agent::agent::status::Status;
use tenuo_agent::authority::policy::PolicyFile;
use tenuo_agent::keys;
use tenuo_agent::middleware::Gateway;
use tenuo_tests::{Background, Lab, Probe, Run, Workload, eventually, tools};

use crate::calls::Issuer;

pub const PORT: u16 = 50051;

/// A sandbox that can get a closed proof, since its only process has no privileges.
pub fn workload() -> Workload {
    let (mut workload, mut command) = (Workload::isolated(), std::process::Command::new("setpriv"));
    command
        .args("--reuid 65534 --regid 65534 --clear-groups --no-new-privs --bounding-set -all cat".split(' '));
    let mut idler = workload.netns.visit(|| Probe::start(&mut command)).unwrap();
    idler.does("ok");
    workload.cgroup.add(idler.pid()).unwrap();
    workload.probe = idler;
    workload
}

pub struct Setup {
    pub issuer: Issuer,
    pub gateway: Gateway,
    sandboxes: usize,
}

impl Setup {
    /// Writes the keys and the policy into the lab.
    pub fn write(lab: &Lab, sandboxes: usize) -> Self {
        let (issuer, gateway) = (Issuer::generate(), Gateway::new(&["127.0.0.1"]).unwrap());
        let policy = lab.write("trust/policy.json", issuer.policy(sandboxes).to_string());
        PolicyFile::read(&policy).unwrap().sign(&issuer.root).unwrap();
        lab.write("root.pub", keys::to_hex(&issuer.root.public_key()));
        lab.write("gateway.pub", keys::to_hex(&gateway.credentials().gateway_key));
        lab.write("tls.crt", &gateway.credentials().certificate_pem);
        lab.write("tls.key", &gateway.credentials().key_pem);
        Self { issuer, gateway, sandboxes }
    }

    /// Starts the agent, with more keys for `[middleware]`, and waits until each sandbox has its proof.
    pub fn run(&self, lab: &Lab, more: &str) -> Background {
        let (openshell_policy, gateway) = (tools::repo("policies/signing-proxy.yaml"), Gateway::ID);
        let config = format!(
            r#"
            discovery = {{ docker = [], podman = [], kubernetes = {{ namespaces = [] }} }}
            openshell.policy_file = {openshell_policy:?}
            [middleware]
            listen = "127.0.0.1:{PORT}"
            policy = "trust/policy.json"
            policy_signing_key = "root.pub"
            tls_cert = "tls.crt"
            tls_key = "tls.key"
            openshell_jwt_public_key = "gateway.pub"
            openshell_gateway_id = "{gateway}"
            max_calls_per_sec = 0
            receipt_mib_per_day = 1_000_000
            {more}"#
        );
        lab.write("config.toml", config);
        let mut agent = lab.agent("run --config config.toml").start();
        agent.wait_for("the agent is ready");
        eventually("a proof for each sandbox", || {
            let rows = Status::of_running_agent(&lab.state_dir()).unwrap()?.sandboxes;
            (rows.iter().filter(|row| row.calls_allowed == Some(true)).count() == self.sandboxes)
                .then_some(())
        });
        agent
    }
}
