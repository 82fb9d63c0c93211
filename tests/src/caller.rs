use std::fs::File;

use tenuo_agent::middleware::proto::supervisor_middleware_client::SupervisorMiddlewareClient;
use tenuo_agent::middleware::proto::{self, Decision, SupervisorMiddlewarePhase};

use crate::{Lab, Run};

/// A supervisor's side of the middleware: it asks about one valid call, of an idempotent tool.
pub struct Caller<'a>(&'a Lab);

impl<'a> Caller<'a> {
    pub const SERVER: &'static str = "10.77.0.10";

    /// Makes an issuer, a holder with a warrant, and `trust.json` with these sandboxes.
    pub fn new(lab: &'a Lab, sandboxes: &[&str]) -> Self {
        lab.agent("keygen --out issuer.key --public-out issuer.pub").run().ok();
        let holder = lab.agent("holder keygen").run().ok().stdout;
        let grant = r#"--issuer-key issuer.key --capabilities {"read_logs":{}}"#;
        lab.agent(&format!("warrant issue --holder {holder} {grant} --out warrant")).run().ok();
        lab.agent("holder install-warrant warrant").run().ok();
        lab.write(
            "call.json",
            r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"read_logs"}}"#,
        );
        let caller = Self(lab);
        sandboxes.iter().for_each(|id| caller.trust(id, ""));
        caller
    }

    /// Adds a sandbox to `trust.json`, with more flags.
    pub fn trust(&self, id: &str, flags: &str) {
        let server =
            format!("--mcp http://{}:8931/mcp --tools read_logs --idempotent read_logs", Self::SERVER);
        let add = format!(
            "policy add --policy trust.json --sandbox-id {id} --trusted-root issuer.pub {server} {flags}"
        );
        self.0.agent(&add).run().ok();
    }

    /// Gives `allow`, the reason code, or `unreachable`.
    pub fn call(&self, sandbox: &str) -> String {
        let body = self
            .0
            .agent("holder sign")
            .stdin(File::open(self.0.path("call.json")).unwrap())
            .run()
            .ok()
            .stdout;
        let target = proto::HttpRequestTarget {
            host: Self::SERVER.into(),
            port: 8931,
            method: "POST".into(),
            path: "/mcp".into(),
            ..Default::default()
        };
        let request = proto::HttpRequestEvaluation {
            phase: SupervisorMiddlewarePhase::PreCredentials.into(),
            context: Some(proto::RequestContext { sandbox_id: sandbox.into(), ..Default::default() }),
            target: Some(target),
            body: body.into_bytes().into(),
            ..Default::default()
        };
        let ask = async {
            let mut client = SupervisorMiddlewareClient::connect("http://127.0.0.1:50051").await.ok()?;
            Some(client.evaluate_http_request(request).await.ok()?.into_inner())
        };
        match tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(ask) {
            None => "unreachable".into(),
            Some(result) if result.decision() == Decision::Allow => "allow".into(),
            Some(result) => result.reason_code,
        }
    }

    /// Repeats the call until it gets this answer.
    #[track_caller]
    pub fn await_answer(&self, sandbox: &str, answer: &str) {
        crate::eventually(answer, || (self.call(sandbox) == answer).then_some(()));
    }
}
