//! One MCP call from a shell, with the handshake that the server needs.

mod report;

use std::collections::BTreeMap;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::StreamExt;
use http::{HeaderMap, HeaderValue, Method, Request, Response, header};
use http_body_util::Limited;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

pub use self::report::{Decider, Outcome, Report};
use super::relay::Relay;
use super::{Check, Holder, Upstream};

/// The last revision with a handshake, which OpenShell 0.0.x also knows.
const WITH_SESSION: &str = "2025-11-25";
const SELF_CONTAINED: &str = "2026-07-28";
const SESSION: &str = "mcp-session-id";
const VERSION: &str = "mcp-protocol-version";
const MAX_RESPONSE_BYTES: usize = 16 << 20;

/// A tool and its arguments, each kept as it was typed so that no number is rounded.
#[derive(Debug)]
pub struct Call {
    tool: String,
    arguments: BTreeMap<String, Box<RawValue>>,
    /// Sent with every request.
    headers: HeaderMap,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidArgument {
    #[error("{0:?} is not an argument; write name=value")]
    Form(String),
    #[error("the argument `{0}` is given twice")]
    Repeated(String),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

impl Call {
    /// Reads `name=value` pairs. A value that is JSON keeps its type, and any other is a string.
    pub fn new(tool: &str, pairs: &[String]) -> Result<Self, InvalidArgument> {
        let mut arguments = BTreeMap::new();
        for pair in pairs {
            let split = pair.split_once('=').filter(|(name, _)| !name.is_empty());
            let (name, value) = split.ok_or_else(|| InvalidArgument::Form(pair.clone()))?;
            let value = RawValue::from_string(value.into()).or_else(|_| to_raw_value(value))?;
            if arguments.insert(name.to_owned(), value).is_some() {
                return Err(InvalidArgument::Repeated(name.into()));
            }
        }
        Ok(Self { tool: tool.into(), arguments, headers: HeaderMap::new() })
    }

    pub fn with_authorization(self, value: Option<HeaderValue>) -> Self {
        Self { headers: value.map(|value| (header::AUTHORIZATION, value)).into_iter().collect(), ..self }
    }

    /// Makes the call. Without a `signer` it goes out as it is: unsigned, unless `upstream` is a signing proxy.
    pub async fn send(
        &self,
        upstream: Upstream,
        signer: Option<(Holder, Check)>,
        timeout: Duration,
    ) -> reqwest::Result<Report> {
        let relay = Relay::new(upstream, signer)?;
        let late =
            || format!("no answer within {}; the call may have run", humantime::format_duration(timeout));
        let answer =
            tokio::time::timeout(timeout, self.exchange(&relay)).await.unwrap_or_else(|_| Err(late()));
        Ok(Report::new(&self.tool, answer))
    }

    async fn exchange(&self, relay: &Relay) -> Result<Value, String> {
        let (headers, meta) = match open_session(relay, self.headers.clone()).await {
            Some(headers) => (headers, String::new()),
            // A server of 2026-07-28 may have no handshake. Any other fault shows again in the call's answer.
            None => {
                let meta = json!({
                    "io.modelcontextprotocol/protocolVersion": SELF_CONTAINED,
                    "io.modelcontextprotocol/clientInfo": client_info(),
                    "io.modelcontextprotocol/clientCapabilities": {},
                });
                let fields =
                    [(VERSION, SELF_CONTAINED), ("mcp-method", "tools/call"), ("mcp-name", &self.tool)];
                let headers =
                    fields.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)));
                (
                    self.headers
                        .iter()
                        .map(|(name, value)| (name.clone(), value.clone()))
                        .chain(headers)
                        .collect(),
                    format!(r#","_meta":{meta}"#),
                )
            }
        };
        let arguments = serde_json::to_string(&self.arguments).map_err(|error| error.to_string())?;
        let params = format!(r#"{{"name":{},"arguments":{arguments}{meta}}}"#, json!(self.tool));
        let body = format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#);
        let answer = read_answer(relay.send(request(Method::POST, &headers, body)).await).await;
        if headers.contains_key(SESSION) {
            let close = relay.send(request(Method::DELETE, &headers, String::new()));
            // The answer is in hand, and a server that is slow to close must not cost it.
            let _ = tokio::time::timeout(Duration::from_secs(2), close).await;
        }
        answer
    }
}

/// Does the handshake, and gives the headers that later requests carry.
async fn open_session(relay: &Relay, mut headers: HeaderMap) -> Option<HeaderMap> {
    let params = json!({ "protocolVersion": WITH_SESSION, "capabilities": {}, "clientInfo": client_info() });
    let initialize = json!({ "jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params });
    let response = relay.send(request(Method::POST, &headers, initialize.to_string())).await;
    if let Some(session) = response.headers().get(SESSION) {
        headers.insert(SESSION, session.clone());
    }
    let answer = read_answer(response).await.ok()?;
    headers.insert(VERSION, answer["result"]["protocolVersion"].as_str()?.parse().ok()?);
    let initialized = json!({ "jsonrpc": "2.0", "method": "notifications/initialized" });
    relay.send(request(Method::POST, &headers, initialized.to_string())).await;
    Some(headers)
}

fn client_info() -> Value {
    json!({ "name": env!("CARGO_PKG_NAME"), "version": env!("CARGO_PKG_VERSION") })
}

fn request(method: Method, headers: &HeaderMap, body: String) -> Request<Bytes> {
    let mut request = Request::new(Bytes::from(body));
    *request.method_mut() = method;
    *request.headers_mut() = headers.clone();
    request.headers_mut().extend([
        (header::CONTENT_TYPE, HeaderValue::from_static("application/json")),
        (header::ACCEPT, HeaderValue::from_static("application/json, text/event-stream")),
    ]);
    request
}

/// The JSON-RPC response in a plain body or in a stream of events.
async fn read_answer(response: Response<Body>) -> Result<Value, String> {
    let answer = |text: &[u8]| {
        let message: Value = serde_json::from_slice(text).ok()?;
        (message.get("result").is_some() || message["error"].is_object()).then_some(message)
    };
    let (head, body) = response.into_parts();
    if !head
        .headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream"))
    {
        let body = axum::body::to_bytes(body, MAX_RESPONSE_BYTES).await.map_err(|error| error.to_string())?;
        return answer(&body)
            .ok_or_else(|| format!("HTTP {}: {:.300}", head.status, String::from_utf8_lossy(&body)));
    }
    let mut events = sse_stream::SseStream::new(Body::new(Limited::new(body, MAX_RESPONSE_BYTES)));
    while let Some(event) = events.next().await {
        let data = event.map_err(|error| error.to_string())?.data.unwrap_or_default();
        if let Some(answer) = answer(data.as_bytes()) {
            return Ok(answer);
        }
    }
    Err("the server ended its stream without an answer".into())
}
