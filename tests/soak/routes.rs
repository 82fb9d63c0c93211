//! The ways by which a call reaches the MCP server.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpStream};
use std::time::Duration;

use tenuo_agent::clock::unix_now;
use tenuo_agent::middleware::proto::supervisor_middleware_client::SupervisorMiddlewareClient;
use tenuo_agent::middleware::{self, Gateway, TokenIssuer, proto};
use tenuo_tests::{Lab, Probe, tools};
use tokio::runtime::Runtime;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};

use crate::trust::Trust;

pub const SERVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 77, 0, 10), 8931);
pub const CREDENTIAL: &str = "only-supervisors-know-this";
/// The OpenShell policy of every sandbox.
pub const SANDBOX_POLICY: &str = "sandbox.yaml";
const PATIENCE: Duration = Duration::from_secs(10);

pub enum Route {
    /// The soak is the supervisor: it asks the middleware, and forwards what is allowed.
    Supervised(Box<Supervisor>),
    /// A workload under `exec`, whose proxy does that.
    Embedded(Probe),
}

pub struct Supervisor {
    sandbox: String,
    client: SupervisorMiddlewareClient<Channel>,
    tokens: TokenIssuer,
    /// As a real one does, it uses a token for minutes. This is the token, and its time.
    bearer: Option<(AsciiMetadataValue, i64)>,
    runtime: Runtime,
}

impl Route {
    pub fn supervised(trust: &Trust, sandbox: &str, port: u16) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let endpoint = Endpoint::from_shared(format!("https://127.0.0.1:{port}")).unwrap();
        let endpoint = endpoint.tls_config(trust.tls.client_tls()).unwrap();
        let client = SupervisorMiddlewareClient::new(runtime.block_on(async { endpoint.connect_lazy() }));
        let tokens = TokenIssuer::new(Gateway::ID, &trust.gateway).unwrap();
        Self::Supervised(Box::new(Supervisor {
            sandbox: sandbox.into(),
            client,
            tokens,
            bearer: None,
            runtime,
        }))
    }

    /// Writes the OpenShell policy, which lets `probe` reach the server.
    pub fn prepare(lab: &Lab) {
        std::fs::create_dir(lab.path("work")).unwrap();
        let probe = lab.path("work/probe");
        tools::copy_program(tools::probe(), &probe);
        let policy = include_str!("sandbox.yaml").replace("PROBE", &probe.to_string_lossy());
        lab.write(SANDBOX_POLICY, policy);
    }

    pub fn embedded(lab: &Lab, sandbox: &str, port: u16) -> Self {
        let mut exec = lab.agent(&format!(
            "exec --policy {SANDBOX_POLICY} --sandbox-id {sandbox} --credential mcp:TOKEN --allow-http-credential mcp \
             --middleware {}=https://127.0.0.1:{port} --ca ca.pem --gateway-key gateway.key --",
            middleware::NAME
        ));
        let log = std::fs::File::create(lab.path("exec.log")).unwrap();
        let mut probe = Probe::start(exec.arg(lab.path("work/probe")).env("TOKEN", CREDENTIAL).stderr(log));
        assert_eq!(probe.tries("talking"), "ok", "{:?}", std::fs::read_to_string(lab.path("exec.log")));
        Self::Embedded(probe)
    }

    /// `Ok` if the server answered, and otherwise why not.
    pub fn send(&mut self, body: &str) -> Result<(), String> {
        match self {
            Self::Supervised(supervisor) => {
                let body = supervisor.ask(body)?;
                exchange(SERVER, &post("/mcp", CREDENTIAL, &body)).map(drop)
            }
            Self::Embedded(probe) => {
                let request = post(&format!("http://{SERVER}/mcp"), "openshell:resolve:env:TOKEN", body);
                match &*probe.tries(&format!("http 10.200.0.1:3128 {}", const_hex::encode(request))) {
                    "ok" => Ok(()),
                    "" => panic!("the embedded sandbox has ended"),
                    _ => Err("refused by exec".into()),
                }
            }
        }
    }
}

impl Supervisor {
    /// Gives the body to forward.
    fn ask(&mut self, body: &str) -> Result<String, String> {
        let mut request = tonic::Request::new(proto::HttpRequestEvaluation {
            phase: proto::SupervisorMiddlewarePhase::PreCredentials.into(),
            context: Some(proto::RequestContext { sandbox_id: self.sandbox.clone(), ..Default::default() }),
            target: Some(proto::HttpRequestTarget {
                host: SERVER.ip().to_string(),
                port: SERVER.port().into(),
                method: "POST".into(),
                path: "/mcp".into(),
                ..Default::default()
            }),
            body: body.to_owned().into(),
            ..Default::default()
        });
        let now = unix_now();
        self.bearer.take_if(|(_, at)| !(0..300).contains(&(now - *at)));
        let (bearer, _) = self.bearer.get_or_insert_with(|| {
            let sandbox = self.sandbox.parse().unwrap();
            (self.tokens.bearer(&middleware::default_audience(), Some(&sandbox)).unwrap(), now)
        });
        request.metadata_mut().insert("authorization", bearer.clone());
        let ask = async { tokio::time::timeout(PATIENCE, self.client.evaluate_http_request(request)).await };
        let Ok(Ok(answer)) = self.runtime.block_on(ask) else { return Err("no answer".into()) };
        let result = answer.into_inner();
        if result.decision() != proto::Decision::Allow {
            return Err(format!("{}: {}", result.reason_code, result.reason));
        }
        Ok(String::from_utf8(result.body.into()).unwrap())
    }
}

fn post(target: &str, token: &str, body: &str) -> String {
    format!(
        "POST {target} HTTP/1.1\r\nhost: {SERVER}\r\nauthorization: Bearer {token}\r\nconnection: close\r\n\
         accept: application/json, text/event-stream\r\ncontent-type: application/json\r\n\
         mcp-protocol-version: 2025-11-25\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// One of a middleware's admin pages.
pub fn get(port: u16, path: &str) -> Result<String, String> {
    let request = format!("GET {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n");
    exchange(SocketAddrV4::new(Ipv4Addr::LOCALHOST, port), &request)
}

fn exchange(server: SocketAddrV4, request: &str) -> Result<String, String> {
    let mut answer = String::new();
    let mut talk = || {
        let mut stream = TcpStream::connect(server)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(request.as_bytes())?;
        stream.read_to_string(&mut answer)
    };
    talk().map_err(|error| error.to_string())?;
    if answer.starts_with("HTTP/1.1 200") { Ok(answer) } else { Err(answer) }
}
