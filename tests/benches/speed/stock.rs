//! The stock baseline: on each call it does what tenuo-openshell does, with the `tenuo` crate and no cache.
//!
//! It leaves out costs of the peer that are not needed for that: it keeps its log open, makes no key
//! for a reservation, and never scans its replay store.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use redis::Script;
use redis::aio::ConnectionManager;
use serde_json::Value;
use tenuo::meta_envelope::{self, DecodedMeta};
use tenuo::receipt::{Receipt, ReceiptPayload};
use tenuo::sdk::{Call, DenialReporting, Guard, ReceivedAuthorization, RevocationMode};
use tenuo::wire::{WarrantStack, encode_stack};
use tenuo::{Authorizer, PublicKey, SigningKey};
use tenuo_agent::clock::unix_now;
use tenuo_agent::keys;
use tenuo_agent::middleware::proto::supervisor_middleware_server::{
    SupervisorMiddleware, SupervisorMiddlewareServer,
};
use tenuo_agent::middleware::{Gateway, default_audience, proto};
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Request, Response, Status, Streaming};

/// The argument that makes the benchmark this server. A Redis URL may follow.
pub const ROLE: &str = "--stock-server";
pub const PORT: u16 = 50052;

const RESERVE: &str = "for _, key in ipairs(KEYS) do if redis.call('EXISTS', key) == 1 then return 0 end end
    for _, key in ipairs(KEYS) do redis.call('SET', key, 'reserved', 'EX', 30) end return 1";
const COMMIT: &str =
    "for _, key in ipairs(KEYS) do if redis.call('GET', key) ~= 'reserved' then return 0 end end
    for _, key in ipairs(KEYS) do redis.call('SET', key, 'committed', 'EX', 150) end return 1";

pub struct Stock {
    guard: Guard,
    spent: Mutex<HashSet<String>>,
    redis: Option<(ConnectionManager, [Script; 2])>,
    key: SigningKey,
    /// With the hash of its last entry.
    log: Mutex<(File, Option<[u8; 32]>)>,
}

impl Stock {
    pub fn new(root: PublicKey, log: &Path) -> Self {
        let guard = Guard::builder()
            .authorizer(Authorizer::new().with_trusted_root(root))
            .revocation(RevocationMode::TtlOnly { max_lifetime: Duration::from_secs(3600) })
            .denial_reporting(DenialReporting::Debug);
        Self {
            guard: guard.build().unwrap(),
            spent: Mutex::default(),
            redis: None,
            key: SigningKey::generate(),
            log: Mutex::new((File::options().create(true).append(true).open(log).unwrap(), None)),
        }
    }

    /// The body to forward, or `None` for a denial.
    pub async fn decide(&self, body: &[u8]) -> Option<Vec<u8>> {
        let mut message = tenuo::strict_json::parse_json_strict(str::from_utf8(body).ok()?).ok()?;
        if message["method"] != "tools/call" {
            return Some(body.into());
        }
        let envelope = message["params"]["_meta"].as_object_mut()?.remove("tenuo")?;
        let meta = meta_envelope::decode_meta(&envelope).ok()?;
        let params = &message["params"];
        let call = Call::try_from_json(params["name"].as_str()?, &params["arguments"]).ok()?;
        let received = ReceivedAuthorization::new(&meta.warrants, &meta.signature, &meta.approvals).ok()?;
        let is_allowed = self.guard.check_received(&received, &call).is_ok() && self.reserve(&meta).await;
        self.write_receipt(meta, &call, &message["id"], is_allowed);
        is_allowed.then(|| serde_json::to_vec(&message).unwrap())
    }

    async fn reserve(&self, meta: &DecodedMeta) -> bool {
        let proof = meta.signature.to_bytes();
        let claims = meta.approvals.iter().map(|it| &it.payload[..]).chain([&proof[..]]);
        let claims: Vec<_> = claims.map(|claim| const_hex::encode(digest(&SHA256, claim))).collect();
        let Some((redis, scripts)) = &self.redis else {
            let mut spent = self.spent.lock().unwrap();
            return claims.into_iter().all(|claim| spent.insert(claim));
        };
        for script in scripts {
            if !script.key(&claims).invoke_async::<bool>(&mut redis.clone()).await.unwrap() {
                return false;
            }
        }
        true
    }

    fn write_receipt(&self, meta: DecodedMeta, call: &Call<'_>, id: &Value, is_allowed: bool) {
        let (tool, leaf) = (call.capability(), meta.warrants.last().unwrap());
        let holder = Some(leaf.authorized_holder());
        let hash = tenuo::approval::compute_request_hash(&leaf.id().to_string(), tool, call.args(), holder);
        let root = keys::to_hex(meta.warrants[0].issuer());
        let chain = encode_stack(&WarrantStack(meta.warrants)).unwrap();
        let (action, now, id) = (format!("tool:{tool}"), unix_now(), id.to_string());
        let mut payload = match is_allowed {
            true => ReceiptPayload::allow(chain, action, now, id, meta.signature.to_bytes()),
            false => ReceiptPayload::deny_before_pop(chain, action, now, id, "signature-invalid"),
        };
        (payload.authorizer_id, payload.root_principal) = (Some("openshell".into()), Some(root));
        payload.request_hash = is_allowed.then_some(hash);

        let (file, previous) = &mut *self.log.lock().unwrap();
        payload.prev_receipt_hash = *previous;
        let mut bytes = Vec::new();
        ciborium::into_writer(&Receipt::create(&payload, &self.key).unwrap(), &mut bytes).unwrap();
        *previous = digest(&SHA256, &bytes).as_ref().try_into().ok();
        file.write_all((const_hex::encode(bytes) + "\n").as_bytes()).unwrap();
    }
}

/// Serves with the files that `agent::Setup` left in the current folder.
#[tokio::main]
pub async fn serve() {
    let public = |name: &str| keys::read_public(name.as_ref()).unwrap();
    let mut stock = Stock::new(public("root.pub"), "stock.jsonl".as_ref());
    if let Some(url) = std::env::args().nth(2) {
        let redis = ConnectionManager::new(redis::Client::open(url).unwrap()).await.unwrap();
        stock.redis = Some((redis, [RESERVE, COMMIT].map(Script::new)));
    }
    let mut validation = Validation::new(Algorithm::EdDSA);
    validation.set_audience(&[default_audience()]);
    validation.set_issuer(&[format!("openshell-gateway:{}", Gateway::ID)]);
    let service =
        Service { stock, validation, key: DecodingKey::from_ed_der(&public("gateway.pub").to_bytes()) };
    let identity = Identity::from_pem(fs::read("tls.crt").unwrap(), fs::read("tls.key").unwrap());
    let mut server = Server::builder().tls_config(ServerTlsConfig::new().identity(identity)).unwrap();
    let router = server.add_service(SupervisorMiddlewareServer::new(service));
    router.serve(([127, 0, 0, 1], PORT).into()).await.unwrap();
}

struct Service {
    stock: Stock,
    key: DecodingKey,
    validation: Validation,
}

#[derive(serde::Deserialize)]
struct Claims {
    sandbox_id: String,
}

#[tonic::async_trait]
impl SupervisorMiddleware for Service {
    async fn evaluate_http_request(
        &self,
        request: Request<proto::HttpRequestEvaluation>,
    ) -> Result<Response<proto::HttpRequestResult>, Status> {
        let header = request.metadata().get("authorization").and_then(|it| it.to_str().ok());
        let token = header.and_then(|it| it.strip_prefix("Bearer ")).unwrap_or_default();
        let token = jsonwebtoken::decode::<Claims>(token, &self.key, &self.validation).ok();
        let evaluation = request.into_inner();
        if token.zip(evaluation.context).is_none_or(|(token, it)| token.claims.sandbox_id != it.sandbox_id) {
            return Err(Status::unauthenticated("not this sandbox's supervisor"));
        }
        let body = self.stock.decide(&evaluation.body).await;
        let decision = if body.is_some() { proto::Decision::Allow } else { proto::Decision::Deny };
        Ok(Response::new(proto::HttpRequestResult {
            decision: decision.into(),
            has_body: body.is_some(),
            body: body.unwrap_or_default().into(),
            ..Default::default()
        }))
    }

    async fn describe(
        &self,
        _: Request<proto::MiddlewareDescribeRequest>,
    ) -> Result<Response<proto::MiddlewareManifest>, Status> {
        Err(Status::unimplemented("not measured"))
    }

    async fn validate_config(
        &self,
        _: Request<proto::ValidateConfigRequest>,
    ) -> Result<Response<proto::ValidateConfigResponse>, Status> {
        Err(Status::unimplemented("not measured"))
    }

    type EvaluateWebSocketSessionStream = Streaming<proto::WebSocketSessionEventResult>;

    async fn evaluate_web_socket_session(
        &self,
        _: Request<Streaming<proto::WebSocketSessionEvent>>,
    ) -> Result<Response<Self::EvaluateWebSocketSessionStream>, Status> {
        Err(Status::unimplemented("not measured"))
    }
}
