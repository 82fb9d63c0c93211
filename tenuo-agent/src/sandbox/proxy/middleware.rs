//! Calls a policy's middleware over OpenShell's gRPC contract, before credentials are attached.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use parking_lot::Mutex;
use prost_types::value::Kind;
use serde_json::Value;
use tokio::sync::OnceCell;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

use super::Proxy;
use super::exchange::Outgoing;
use super::payload::Payload;
use super::refusal::Refusal;
use super::session::{Attempt, Session};
use super::upstream::Destination;
use crate::clock::unix_now;
use crate::middleware::proto::header_mutation::Operation;
use crate::middleware::proto::supervisor_middleware_client::SupervisorMiddlewareClient;
use crate::middleware::proto::{self, Decision, ExistingHeaderAction, SupervisorMiddlewareOperation as Hook};
use crate::openshell::policy::{Middleware, OnError, Section};
use crate::sandbox::link::Question;
use crate::sandbox::spec::{PLACEHOLDER, Registration};
use crate::text::error_chain;
use crate::trouble::Trouble;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PAYLOAD_BYTES: usize = 4 << 20;
/// Well within a token's life.
const TOKEN_REUSE_SECS: i64 = 300;

/// A middleware can neither see nor change these.
const HIDDEN: [&str; 12] = [
    "authorization",
    "proxy-authorization",
    "proxy-authenticate",
    "cookie",
    "host",
    "content-length",
    "transfer-encoding",
    "connection",
    "keep-alive",
    "te",
    "trailer",
    "upgrade",
];

type Failure = Box<dyn Error + Send + Sync>;

pub(super) struct Middlewares(HashMap<String, Service>);

struct Service {
    registration: Registration,
    described: OnceCell<Described>,
    /// When it was got, and the `authorization` value.
    token: Mutex<(i64, Option<AsciiMetadataValue>)>,
    trouble: Mutex<Trouble>,
}

struct Described {
    client: SupervisorMiddlewareClient<Channel>,
    max_payload: usize,
}

impl Middlewares {
    pub fn new(registrations: &[Registration]) -> Self {
        let service = |registration: &Registration| {
            let service = Service {
                registration: registration.clone(),
                described: OnceCell::new(),
                token: Mutex::default(),
                trouble: Trouble::new(format!("the middleware {}", registration.name)).into(),
            };
            (registration.name.clone(), service)
        };
        Self(registrations.iter().map(service).collect())
    }
}

impl Session {
    /// Runs a chain in order. Says whether the request was changed, and must pass the rules again.
    pub async fn consult(
        &self,
        chain: &[(&str, &Section<Middleware>)],
        to: &Destination,
        request: &mut Outgoing,
        attempt: &mut Attempt,
    ) -> Result<bool, Refusal> {
        let mut changed = false;
        for &(key, entry) in chain {
            let id = attempt.request_id.get_or_insert_with(|| uuid::Uuid::new_v4().to_string());
            let applied = match self.evaluate(entry, to, request, id).await {
                Ok(result) if result.decision() == Decision::Deny => {
                    let is_code = |code: &str| {
                        code.len() <= 64 && code.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
                    };
                    let reason_code =
                        Some(result.reason_code).filter(|code| is_code(code)).unwrap_or_default();
                    return Err(Refusal::MiddlewareDenied { entry: key.into(), reason_code });
                }
                result => result.and_then(|result| apply(result, request)),
            };
            match applied.map_err(|error| {
                Refusal::MiddlewareFailed(format!("middleware {key}: {}", error_chain(&*error)))
            }) {
                Err(failure) if entry.on_error == OnError::FailOpen => attempt.tolerated = Some(failure),
                applied => changed |= applied?,
            }
        }
        Ok(changed)
    }

    async fn evaluate(
        &self,
        entry: &Middleware,
        to: &Destination,
        request: &mut Outgoing,
        id: &str,
    ) -> Result<proto::HttpRequestResult, Failure> {
        let proxy = &*self.proxy;
        let service = proxy.middlewares.0.get(&entry.middleware).ok_or("it is not registered")?;
        let described = service.described.get_or_try_init(|| service.describe(proxy)).await;
        let Described { client, max_payload } = described.inspect_err(|error| service.report(Err(error)))?;
        let body =
            request.body.gather(*max_payload, &proxy.room).await.map_err(|refusal| refusal.reason())?;
        let visible =
            request.head.headers.iter().filter(|(name, _)| !is_hidden(name)).map(|(name, value)| {
                proto::HttpHeader {
                    name: name.as_str().into(),
                    value: String::from_utf8_lossy(value.as_bytes()).into(),
                }
            });
        let evaluation = proto::HttpRequestEvaluation {
            phase: proto::SupervisorMiddlewarePhase::PreCredentials.into(),
            context: Some(proto::RequestContext {
                request_id: id.into(),
                sandbox_id: proxy.id.to_string(),
                sandbox: proxy.id.to_string(),
                ..Default::default()
            }),
            config: Some(to_struct(&entry.config)),
            target: Some(proto::HttpRequestTarget {
                scheme: to.scheme().into(),
                host: to.host.clone(),
                port: to.port.into(),
                method: request.head.method.to_string(),
                path: request.target.path().into(),
                query: request.target.query().unwrap_or_default().into(),
            }),
            headers: visible.collect(),
            body: body.ok_or_else(|| format!("the body is larger than its limit of {max_payload} bytes"))?,
            middleware_name: entry.middleware.clone(),
        };
        let answer = service.evaluate(proxy, client.clone(), evaluation).await;
        service.report(answer.as_ref().map(drop));
        answer
    }
}

impl Service {
    async fn describe(&self, proxy: &Proxy) -> Result<Described, Failure> {
        let url = &self.registration.url;
        let mut endpoint = Endpoint::from_shared(url.to_string())?.timeout(TIMEOUT).connect_timeout(TIMEOUT);
        if url.scheme() == "https" {
            endpoint = endpoint.tls_config(
                ClientTlsConfig::new().ca_certificate(Certificate::from_pem(proxy.tls.roots_pem())),
            )?;
        }
        let mut client = SupervisorMiddlewareClient::new(endpoint.connect_lazy())
            .max_decoding_message_size(2 * MAX_PAYLOAD_BYTES);
        let hello = proto::MiddlewareDescribeRequest { gateway: Some(crate::middleware::peer_metadata()) };
        let answer = client.describe(self.signed(proxy, hello).await?).await;
        let manifest = answer.map_err(|status| self.explain(&status))?.into_inner();
        manifest.extension.as_ref().map_or(Ok(()), crate::middleware::negotiate)?;
        let binding = |hook| manifest.bindings.iter().find(|binding| binding.operation() == hook);
        if binding(Hook::HttpResponse).is_some() {
            return Err(
                "it asks to see responses, which `exec` does not offer; run it without --evaluate-results"
                    .into(),
            );
        }
        let limit = binding(Hook::HttpRequest).ok_or("it does not evaluate HTTP requests")?.max_payload_bytes;
        Ok(Described { client, max_payload: MAX_PAYLOAD_BYTES.min(limit as usize) })
    }

    async fn evaluate(
        &self,
        proxy: &Proxy,
        mut client: SupervisorMiddlewareClient<Channel>,
        evaluation: proto::HttpRequestEvaluation,
    ) -> Result<proto::HttpRequestResult, Failure> {
        let answer = client.evaluate_http_request(self.signed(proxy, evaluation).await?).await;
        Ok(answer.map_err(|status| self.explain(&status))?.into_inner())
    }

    /// A status shows its causes as a dump, and the last of them says it all.
    fn explain(&self, status: &tonic::Status) -> Failure {
        let address = self.registration.url.origin().ascii_serialization();
        match std::iter::successors(status.source(), |&error| error.source()).last() {
            Some(cause) => {
                format!("no answer from {address}: {cause}; start it, or check --middleware and --ca")
            }
            None => format!("{address} answered {:?}: {}", status.code(), status.message()),
        }
        .into()
    }

    fn report(&self, result: Result<(), &Failure>) {
        self.trouble.lock().report_any(result.map_err(|error| &**error as _));
    }

    /// Adds the extension token, which is never sent in the clear.
    async fn signed<T>(&self, proxy: &Proxy, message: T) -> Result<tonic::Request<T>, Failure> {
        let (mut request, now) = (tonic::Request::new(message), unix_now());
        let got = self.token.lock().0;
        if self.registration.url.scheme() == "https" && !(got..got + TOKEN_REUSE_SECS).contains(&now) {
            let token: Option<String> =
                proxy.ask(Question::Token { middleware: self.registration.name.clone() }).await?;
            *self.token.lock() = (now, token.map(|token| token.parse()).transpose()?);
        }
        if let Some(token) = self.token.lock().1.clone() {
            request.metadata_mut().insert("authorization", token);
        }
        Ok(request)
    }
}

/// Makes all of an allow's changes, or none.
fn apply(result: proto::HttpRequestResult, request: &mut Outgoing) -> Result<bool, Failure> {
    if result.decision() != Decision::Allow || result.body.len() > MAX_PAYLOAD_BYTES {
        return Err("it gave no decision, or too large a body".into());
    }
    let changes_headers = !result.header_mutations.is_empty();
    if changes_headers {
        let mut headers = request.head.headers.clone();
        result
            .header_mutations
            .into_iter()
            .try_for_each(|mutation| mutate(&mut headers, mutation.operation))?;
        request.head.headers = headers;
    }
    if result.has_body {
        request.body = Payload::Whole(result.body);
    }
    Ok(changes_headers || result.has_body)
}

fn mutate(headers: &mut HeaderMap, operation: Option<Operation>) -> Result<(), Failure> {
    let open = |name: &str| match HeaderName::try_from(name)? {
        name if is_hidden(&name) => Err(Failure::from(format!("it may not change the {name} header"))),
        name => Ok(name),
    };
    match operation.ok_or("a header change is empty")? {
        Operation::Remove(remove) => drop(headers.remove(open(&remove.name)?)),
        Operation::Write(write) if write.value.contains(PLACEHOLDER) => {
            return Err("it may not ask for a credential".into());
        }
        Operation::Write(write) => {
            let (name, value) = (open(&write.name)?, HeaderValue::try_from(&write.value)?);
            match write.on_existing() {
                ExistingHeaderAction::Append => drop(headers.append(name, value)),
                ExistingHeaderAction::Overwrite => drop(headers.insert(name, value)),
                ExistingHeaderAction::Skip => drop(headers.entry(name).or_insert(value)),
                ExistingHeaderAction::Unspecified => return Err("a header write has no action".into()),
            }
        }
    }
    Ok(())
}

fn is_hidden(name: &HeaderName) -> bool {
    let name = name.as_str();
    HIDDEN.contains(&name) || name.starts_with("x-amz-") || name.starts_with("x-openshell-credential")
}

fn to_struct<'a>(members: impl IntoIterator<Item = (&'a String, &'a Value)>) -> prost_types::Struct {
    let fields: BTreeMap<_, _> =
        members.into_iter().map(|(key, value)| (key.clone(), to_value(value))).collect();
    prost_types::Struct { fields }
}

fn to_value(value: &Value) -> prost_types::Value {
    let kind = match value {
        Value::Null => Kind::NullValue(0),
        Value::Bool(truth) => Kind::BoolValue(*truth),
        Value::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
        Value::String(text) => Kind::StringValue(text.clone()),
        Value::Array(items) => {
            Kind::ListValue(prost_types::ListValue { values: items.iter().map(to_value).collect() })
        }
        Value::Object(members) => Kind::StructValue(to_struct(members)),
    };
    prost_types::Value { kind: Some(kind) }
}
