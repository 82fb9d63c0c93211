//! The agent, and two replicas of the middleware that share a Valkey.

use std::path::PathBuf;

use tenuo_agent::middleware::Gateway;
use tenuo_tests::{Background, Lab, Run, Valkey};

use crate::routes::SANDBOX_POLICY;
use crate::trust::{POLICY, POLICY_KEY};

const VALKEY: &str = Valkey::URL;

/// `run` or `serve`.
pub struct Service<'a> {
    lab: &'a Lab,
    arguments: String,
    pub state_dir: PathBuf,
    pub port: u16,
    pub admin_port: u16,
    pub process: Background,
    /// It was started during a fault, which may have kept it from starting.
    may_have_failed: bool,
}

impl<'a> Service<'a> {
    /// The agent, whose own middleware has the embedded store, and then the replicas.
    pub fn start_all(lab: &'a Lab, discovery: &str) -> [Self; 3] {
        let shared = [
            ("policy", POLICY),
            ("policy_signing_key", POLICY_KEY),
            ("tls_cert", "tls.crt"),
            ("tls_key", "tls.key"),
            ("openshell_jwt_public_key", "gateway.pub"),
            ("openshell_gateway_id", Gateway::ID),
        ];
        let keys = shared.map(|(key, value)| format!("{key} = '{value}'\n")).concat();
        let flags = shared.map(|(key, value)| format!("--{} {value} ", key.replace('_', "-"))).concat();
        let config = format!(
            "openshell.policy_file = '{SANDBOX_POLICY}'\n{discovery}\n\
             [publish]\nredis_url = '{VALKEY}'\nallow_plaintext = true\n\
             [middleware]\nallow_reusable_approvals = true\n{keys}"
        );
        lab.write("agent.toml", config);
        tenuo_agent::proof::NodeKey::open(&lab.state_dir()).unwrap();
        [0, 1, 2].map(|index| {
            let (port, admin_port) = (50051 + index, 9090 + index);
            let replica = format!(
                "serve {flags} --listen 127.0.0.1:{port} --admin-listen 127.0.0.1:{admin_port} --node-key state/node.pub \
                 --replay-redis-url {VALKEY} --allow-plaintext-replay --allow-reusable-approvals"
            );
            let (arguments, state_dir) = match index {
                0 => ("run --config agent.toml".into(), lab.state_dir()),
                _ => (replica, lab.state_dir().join(format!("replica-{index}"))),
            };
            let process = lab.agent(&arguments).env("TENUO_STATE_DIR", &state_dir).start();
            Self { lab, arguments, state_dir, port, admin_port, process, may_have_failed: true }
        })
    }

    /// `kill -9`, and a new start at once, as a service manager would make.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = self.lab.agent(&self.arguments).env("TENUO_STATE_DIR", &self.state_dir).start();
        self.may_have_failed = true;
    }

    /// Tries a start again that a fault has spoilt. Any other end is a failure.
    pub fn revive(&mut self) {
        if self.process.has_ended() {
            assert!(self.may_have_failed, "`{}` ended by itself", self.arguments);
            self.restart();
        }
    }

    pub fn note_recovery(&mut self) {
        self.may_have_failed = false;
    }
}
