//! The signing proxy: an MCP endpoint on loopback, so that an unchanged client makes signed calls.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::serve::ListenerExt;
use http::{HeaderMap, Request, Response, StatusCode, Uri, header};
use tokio::net::TcpListener;

use super::relay::{Relay, is_loopback, refuse};
use super::{Check, Holder, Refusal, Upstream};

pub const DEFAULT_LISTEN: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 7415));

/// The most that OpenShell hands to a middleware.
pub const MAX_REQUEST_BYTES: usize = 4 << 20;

pub struct Proxy {
    listener: TcpListener,
    relay: Relay,
}

#[derive(Debug, thiserror::Error)]
pub enum ProxyError {
    #[error("{0} is not a loopback address, and whoever reaches the proxy signs with its key; use 127.0.0.1")]
    NotLoopback(SocketAddr),
    #[error("cannot listen on {address}; choose another with --listen")]
    Listen { address: SocketAddr, source: io::Error },
    #[error("cannot set up the HTTP client")]
    Client(#[from] reqwest::Error),
}

impl Proxy {
    pub async fn bind(address: SocketAddr, holder: Holder, upstream: Upstream) -> Result<Self, ProxyError> {
        if !address.ip().is_loopback() {
            return Err(ProxyError::NotLoopback(address));
        }
        let relay = Relay::new(upstream, Some((holder, Check::Local)))?;
        let listener =
            TcpListener::bind(address).await.map_err(|source| ProxyError::Listen { address, source })?;
        Ok(Self { listener, relay })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until it is dropped.
    pub async fn serve(self) -> io::Result<()> {
        // Events are small writes, which Nagle's algorithm would hold back.
        let listener = self.listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        axum::serve(listener, axum::Router::new().fallback(handle).with_state(Arc::new(self.relay))).await
    }
}

async fn handle(State(relay): State<Arc<Relay>>, request: Request<Body>) -> Response<Body> {
    let invalid = |status, message: &str| refuse(status, &Refusal::local("invalid-request", message), None);
    let (head, body) = request.into_parts();
    if !is_local(&head.headers) {
        return invalid(
            StatusCode::FORBIDDEN,
            "the signing proxy answers only to localhost or a loopback address",
        );
    }
    match axum::body::to_bytes(body, MAX_REQUEST_BYTES).await {
        Ok(body) => relay.send(Request::from_parts(head, body)).await,
        Err(_) => invalid(StatusCode::PAYLOAD_TOO_LARGE, "the request is cut short, or larger than 4 MiB"),
    }
}

/// An agent may drive a browser, and a page that it opens must not get calls signed, directly or by
/// pointing its own name at 127.0.0.1.
fn is_local(headers: &HeaderMap) -> bool {
    [header::HOST, header::ORIGIN]
        .iter()
        .flat_map(|name| headers.get_all(name))
        .all(|value| Uri::try_from(value.as_bytes()).is_ok_and(|uri| uri.host().is_some_and(is_loopback)))
}
