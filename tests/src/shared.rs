use tenuo::SigningKey;
use tenuo_agent::authority::policy::PolicyFile;
use tenuo_agent::keys;
use tenuo_agent::middleware::proto::supervisor_middleware_client::SupervisorMiddlewareClient;
use tenuo_agent::middleware::{Gateway, proto};
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};

use crate::hostile::{GATED_TOOL, TOOL};
use crate::{Agent, Lab};

/// An agent whose middleware, with TLS, tokens and its default limits, serves several sandboxes.
pub struct Shared<'a> {
    pub agent: Agent<'a>,
    pub issuer: SigningKey,
    gateway: Gateway,
}

/// One sandbox's connection and token.
#[derive(Clone)]
pub struct Supervisor {
    pub channel: Channel,
    pub bearer: AsciiMetadataValue,
    id: String,
}

impl<'a> Shared<'a> {
    /// The sandboxes need no fence, and may repeat a call.
    pub fn start(lab: &'a Lab, sandboxes: &[impl AsRef<str>]) -> Self {
        let (issuer, gateway) = (SigningKey::generate(), Gateway::new(&["127.0.0.1"]).unwrap());
        let root = keys::to_hex(&issuer.public_key());
        let entry = serde_json::json!({
            "trusted_roots": [root],
            "destinations": [{"host": "mcp.example", "port": 443, "path": "/mcp", "tools": ["*"]}],
            "idempotent_tools": [TOOL, GATED_TOOL],
            "path_proof": "exempt",
        });
        let sandboxes: serde_json::Value = sandboxes.iter().map(|id| (id.as_ref(), entry.clone())).collect();
        let policy = serde_json::json!({"max_warrant_lifetime_secs": 3600, "sandboxes": sandboxes});
        PolicyFile::read(&lab.write("trust.json", policy.to_string())).unwrap().sign(&issuer).unwrap();
        lab.write("root.pub", root);
        lab.write("gateway.pub", keys::to_hex(&gateway.credentials().gateway_key));
        lab.write("tls.crt", &gateway.credentials().certificate_pem);
        lab.write("tls.key", &gateway.credentials().key_pem);
        let config = format!(
            "[middleware]
            listen = '127.0.0.1:50051'
            policy = 'trust.json'
            policy_signing_key = 'root.pub'
            tls_cert = 'tls.crt'
            tls_key = 'tls.key'
            openshell_jwt_public_key = 'gateway.pub'
            openshell_gateway_id = '{}'",
            Gateway::ID
        );
        Self { agent: Agent::start(lab, &config), issuer, gateway }
    }

    /// It connects at its first request, and needs a tokio runtime.
    pub fn supervisor(&self, id: &str) -> Supervisor {
        let endpoint = Endpoint::from_static("https://127.0.0.1:50051").tls_config(self.gateway.client_tls());
        let bearer = self.gateway.bearer(Some(&id.parse().unwrap())).unwrap();
        Supervisor { channel: endpoint.unwrap().connect_lazy(), bearer, id: id.into() }
    }
}

impl Supervisor {
    /// Gives `allow` or the reason code, and the denial's sentence.
    pub async fn ask(&self, evaluation: proto::HttpRequestEvaluation) -> tonic::Result<(String, String)> {
        let mut client = SupervisorMiddlewareClient::new(self.channel.clone());
        let result = client.evaluate_http_request(self.signed(evaluation)).await?.into_inner();
        let is_allowed = result.decision() == proto::Decision::Allow;
        Ok((if is_allowed { "allow".into() } else { result.reason_code }, result.reason))
    }

    pub fn evaluation(&self, body: Vec<u8>) -> proto::HttpRequestEvaluation {
        let target = proto::HttpRequestTarget {
            host: "mcp.example".into(),
            port: 443,
            method: "POST".into(),
            path: "/mcp".into(),
            ..Default::default()
        };
        proto::HttpRequestEvaluation {
            phase: proto::SupervisorMiddlewarePhase::PreCredentials.into(),
            context: Some(proto::RequestContext { sandbox_id: self.id.clone(), ..Default::default() }),
            target: Some(target),
            body: body.into(),
            ..Default::default()
        }
    }

    /// Sends a request whose end never comes, and gives the error that ends it.
    pub async fn stall(&self, evaluation: proto::HttpRequestEvaluation) -> tonic::Code {
        use futures_util::{StreamExt, stream};
        use proto::supervisor_middleware_server::SERVICE_NAME;
        let request = self.signed(stream::iter([evaluation]).chain(stream::pending()));
        let path = format!("/{SERVICE_NAME}/EvaluateHttpRequest").parse().unwrap();
        let mut client = tonic::client::Grpc::new(self.channel.clone());
        client.ready().await.unwrap();
        let codec = tonic_prost::ProstCodec::<_, proto::HttpRequestResult>::default();
        client.client_streaming(request, path, codec).await.unwrap_err().code()
    }

    fn signed<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        request.metadata_mut().insert("authorization", self.bearer.clone());
        request
    }
}
