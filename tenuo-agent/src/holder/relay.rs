//! Sends one HTTP request to the MCP server, signed, and gives back what an MCP client should see.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http::header::{self, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use url::Url;

use super::{Check, Holder, Refusal};
use crate::hop_by_hop::end_to_end;
use crate::text::error_chain;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// OpenShell's denials are a few hundred bytes, and state their length.
const MAX_DENIAL_BYTES: u64 = 64 * 1024;

/// An MCP server's `http` or `https` URL.
#[derive(Clone, Debug)]
pub struct Upstream(Url);

#[derive(Debug, thiserror::Error)]
#[error("give the MCP server's whole URL, such as https://mcp.internal/mcp")]
pub struct InvalidUpstream;

impl FromStr for Upstream {
    type Err = InvalidUpstream;

    fn from_str(text: &str) -> Result<Self, InvalidUpstream> {
        Url::parse(text)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .map(Self)
            .ok_or(InvalidUpstream)
    }
}

impl Upstream {
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    fn is_loopback(&self) -> bool {
        is_loopback(self.0.host_str().unwrap_or_default())
    }

    fn with_query(&self, query: Option<&str>) -> Url {
        let mut url = self.0.clone();
        if let Some(query) = query {
            url.set_query(Some(&self.0.query().map_or(query.into(), |own| format!("{own}&{query}"))));
        }
        url
    }
}

pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}

pub(super) struct Relay {
    upstream: Upstream,
    client: reqwest::Client,
    /// Without one, calls go out as they are.
    signer: Option<(Arc<Holder>, Check)>,
}

impl Relay {
    /// Follows the usual proxy and CA variables, which is how a sandbox leads traffic to its supervisor.
    pub fn new(upstream: Upstream, signer: Option<(Holder, Check)>) -> reqwest::Result<Self> {
        // Loaded here, since reqwest would refuse to start in an image that has no CA certificates.
        let roots = (upstream.0.scheme() == "https").then(|| rustls_native_certs::load_native_certs().certs);
        let roots = roots.into_iter().flatten().filter_map(|der| reqwest::Certificate::from_der(&der).ok());
        let mut client = reqwest::Client::builder()
            .tls_certs_only(roots)
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(CONNECT_TIMEOUT);
        if upstream.is_loopback() {
            client = client.no_proxy();
        } else if upstream.0.scheme() == "http" {
            // OpenShell closes a plain connection after one request without saying so, and a call sent on it is lost.
            client = client.pool_max_idle_per_host(0);
        }
        let signer = signer.map(|(holder, check)| (Arc::new(holder), check));
        Ok(Self { upstream, client: client.build()?, signer })
    }

    /// The response's body streams. The request's path is ignored, and its query kept.
    pub async fn send(&self, request: Request<Bytes>) -> Response<Body> {
        let (head, original) = request.into_parts();
        let answer = |refusal: &Refusal, otherwise| match Refusal::id_of(&original) {
            id @ Some(_) => refuse(StatusCode::OK, refusal, id),
            None => refuse(otherwise, refusal, None),
        };
        let (body, claimed) = match self.sign(&head.method, original.clone()).await {
            Ok(signed) => signed,
            Err(refusal) => return answer(&refusal, StatusCode::BAD_REQUEST),
        };
        let mut headers = end_to_end(head.headers);
        // The middleware cannot measure a compressed result.
        for name in [header::HOST, header::CONTENT_LENGTH, header::EXPECT, header::ACCEPT_ENCODING] {
            headers.remove(name);
        }
        let url = self.upstream.with_query(head.uri.query());
        let unreachable = |error: reqwest::Error| {
            let error = error.without_url();
            // The client keeps the proxy's answer to a CONNECT to itself.
            let message = format!("no answer from the MCP server: {}", error_chain(&error)).replace(
                "tunnel error: unsuccessful",
                "the sandbox's proxy refused the tunnel; its policy must admit this host and port for this program",
            );
            refuse(StatusCode::BAD_GATEWAY, &Refusal::local(UNREACHABLE, message), Refusal::id_of(&original))
        };
        let response = match self.client.request(head.method, url).headers(headers).body(body).send().await {
            Ok(response) => response,
            Err(error) => {
                if error.is_connect() {
                    self.give_back(&claimed);
                }
                return unreachable(error);
            }
        };
        let mut relayed = Response::new(Body::empty());
        *relayed.status_mut() = response.status();
        *relayed.headers_mut() = end_to_end(response.headers().clone());
        let may_be_denial = response.status() == StatusCode::FORBIDDEN
            && response.content_length().is_some_and(|length| length <= MAX_DENIAL_BYTES);
        if !may_be_denial {
            return relayed.map(|_| Body::from_stream(response.bytes_stream()));
        }
        match response.bytes().await.map(|body| (Refusal::from_openshell(&body), body)) {
            Ok((Some(refusal), _)) => {
                if refusal.spares_approvals() {
                    self.give_back(&claimed);
                }
                answer(&refusal, StatusCode::FORBIDDEN)
            }
            Ok((None, body)) => relayed.map(|_| body.into()),
            Err(error) => unreachable(error),
        }
    }

    async fn sign(&self, method: &Method, body: Bytes) -> Result<(Bytes, Vec<String>), Box<Refusal>> {
        let Some((holder, check)) = self.signer.clone().filter(|_| method == Method::POST) else {
            return Ok((body, Vec::new()));
        };
        let sign =
            move || Ok(holder.sign(&body, check)?.map_or((body, vec![]), |it| (it.body.into(), it.claimed)));
        tokio::task::spawn_blocking(sign).await.map_err(|error| Refusal::local("signing-failed", error))?
    }

    fn give_back(&self, claimed: &[String]) {
        if let Some((holder, _)) = &self.signer {
            holder.approvals.give_back(claimed);
        }
    }
}

/// The code of the one local error that is not a denial: the call may or may not have run.
pub(super) const UNREACHABLE: &str = "upstream-unreachable";

pub(super) fn refuse(status: StatusCode, refusal: &Refusal, id: Option<&str>) -> Response<Body> {
    let mut response = Response::new(refusal.response(id).into());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
