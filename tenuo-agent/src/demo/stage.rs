//! Starts the demo's parts: keys, the host agent with its middleware, the MCP server and two sandboxes.

use std::fs;
use std::net::{Ipv4Addr, SocketAddrV4};

use super::Error;
use super::host::{self, DIR, Service, agent, run};
use crate::confine::User;
use crate::middleware::{self, Gateway};
use crate::userfile;

/// As in `sandbox.yaml`.
pub(super) const SERVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 77, 0, 10), 8931);
pub(super) const WORKLOAD_UID: u32 = 1500;

pub(super) const AGENT: &str = "agent";
pub(super) const HELPER: &str = "helper";
pub(super) const ADMIN: &str = "127.0.0.1:9090";

/// In the sandboxes' working folder and readable by all, so that only the sandbox stands in the way.
pub(super) const CREDENTIAL: &str = "work/credential.txt";

/// Dropping it stops everything, in this order.
pub struct Stage {
    _sandboxes: Vec<Service>,
    _middleware: Service,
    pub(super) server: Service,
}

impl Stage {
    /// Moves this process, which must have one thread, to a host of the demo's own.
    pub fn build() -> Result<Self, Error> {
        host::enter(*SERVER.ip())
            .map_err(|error| format!("cannot make the demo's namespaces ({error}); run it with sudo"))?;
        fs::create_dir("work")?;
        fs::write(CREDENTIAL, uuid::Uuid::new_v4().to_string())?;
        let server = agent(&format!("demo mcp-server {SERVER} {CREDENTIAL}"));
        let server = Service::start("mcp-server", server, Some(User::NOBODY))?;
        for key in ["issuer", "approver", "gateway"] {
            run(&format!("keygen --out {key}.key --public-out {key}.pub"))?;
        }
        let middleware = start_middleware()?;
        fs::write("sandbox.yaml", include_str!("sandbox.yaml"))?;
        let sandboxes = vec![start_sandbox(AGENT)?, start_sandbox(HELPER)?];
        sandboxes.iter().chain([&middleware, &server]).try_for_each(Service::wait_until_listening)?;
        Ok(Self { _sandboxes: sandboxes, _middleware: middleware, server })
    }

    /// Commands to try from another terminal, while this process lives.
    pub fn invitation(&self) -> Result<String, Error> {
        let variables = host::VARIABLES.map(|(name, value)| format!("{name}={value}")).join(" ");
        let program = std::env::current_exe()?.to_string_lossy().replace('\'', r"'\''");
        let grant = "--preset demo --issuer-key issuer.key --approver approver.pub";
        let payments = "service=payments environment=staging";
        let pid = std::process::id();
        Ok(format!(
            "The demo stays up until you press Ctrl-C. In another terminal:

  demo() {{ sudo nsenter --target {pid} --net --mount env -C {DIR} {variables} '{program}' \"$@\"; }}

  demo provision --sandbox {AGENT} {grant}
  demo call --sandbox {AGENT} read_logs {payments}
  demo call --sandbox {AGENT} restart_service {payments} replicas=2
  demo approve --sandbox {AGENT} --approver-key approver.key --trusted-root issuer.pub
  demo call --sandbox {AGENT} restart_service {payments} replicas=2
  demo exec --sandbox {AGENT} -- bash -c 'echo >/dev/tcp/{}/{}'
  demo events --sandbox {AGENT}
  demo status
  demo prove {AGENT} --config agent.toml
  demo receipts verify",
            SERVER.ip(),
            SERVER.port(),
        ))
    }
}

fn start_middleware() -> Result<Service, Error> {
    for sandbox in [AGENT, HELPER] {
        run(&format!(
            "policy add --policy trust.json --sign-with issuer.key --sandbox-id {sandbox} --trusted-root issuer.pub \
             --mcp http://{SERVER}/mcp --tools read_logs,restart_service --idempotent read_logs"
        ))?;
    }
    let tls = Gateway::new(&["127.0.0.1"])?;
    fs::write("ca.pem", tls.ca_pem())?;
    fs::write("tls.crt", &tls.credentials().certificate_pem)?;
    userfile::replace("tls.key".as_ref(), &tls.credentials().key_pem, 0o600)?;
    fs::write("agent.toml", include_str!("agent.toml"))?;
    Service::start("host-agent", agent("run --config agent.toml"), None)
}

/// Its command is the signing proxy. The story's commands enter it one by one.
fn start_sandbox(id: &str) -> Result<Service, Error> {
    let mut exec = agent(&format!(
        "exec --policy {DIR}/sandbox.yaml --sandbox-id {id} --credential operations:MCP_TOKEN={DIR}/{CREDENTIAL} \
         --allow-http-credential operations --middleware {}=https://127.0.0.1:50051 --ca {DIR}/ca.pem --gateway-key {DIR}/gateway.key \
         --env TENUO_MCP_UPSTREAM=http://{SERVER}/mcp",
        middleware::NAME
    ));
    exec.args(["--env", "TENUO_MCP_AUTHORIZATION=Bearer openshell:resolve:env:MCP_TOKEN"]);
    exec.args(["--", "tenuo-agent", "holder", "proxy"]).current_dir("work");
    Service::start(id, exec, None)
}
