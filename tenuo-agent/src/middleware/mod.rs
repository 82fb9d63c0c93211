//! OpenShell's supervisor middleware contract, around the `authority`.
//!
//! A [`Server`] serves on the listeners that it is handed. It starts no process and binds nothing.

pub mod admin;
mod caller;
mod gateway;
mod manifest;
mod metrics;
mod options;
pub mod proto;
mod response;
mod service;
mod token;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use tenuo::PublicKey;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, ServerTlsConfig};

use crate::authority::{self, Authority, OpenError};
pub use crate::openshell::MIDDLEWARE_NAME as NAME;
use crate::receipts::ReceiptError;
use caller::Callers;
pub use gateway::Gateway;
pub use manifest::{negotiate, peer_metadata};
pub use metrics::Metrics;
pub use options::{OptionError, Options};
use proto::http_response_pre_return_server::HttpResponsePreReturnServer;
use proto::supervisor_middleware_server::SupervisorMiddlewareServer;
use service::Service;
pub use token::TokenIssuer;

pub const DEFAULT_AUDIENCE: &str = "urn:openshell:extension:middleware:tenuo/authorization";

pub const DEFAULT_ADMIN_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9090);

/// Above OpenShell's largest message, so that an oversized body gets a denial and not a transport error.
const MAX_MESSAGE_BYTES: usize = 5 << 20;
/// Of one connection. OpenShell's supervisor opens at most 64, and more wait.
const MAX_STREAMS: u32 = 256;
/// For a request to arrive whole and get its turn. A response's stream lasts as long as the response.
const MAX_WAIT: Duration = Duration::from_secs(10);
/// How long calls in progress get to finish at the end.
const DRAIN: Duration = Duration::from_secs(2);

pub struct Config {
    pub authority: authority::Settings,
    pub security: Security,
    /// The audience in OpenShell's registration of the middleware.
    pub audience: String,
}

pub enum Security {
    /// No TLS and no check of the caller. Only a loopback listener is accepted.
    InsecureDev,
    Tls(Box<Credentials>),
}

/// Our certificate, and what the callers' tokens are checked against.
#[derive(Clone)]
pub struct Credentials {
    pub certificate_pem: Vec<u8>,
    pub key_pem: Vec<u8>,
    pub gateway_key: PublicKey,
    pub gateway_id: String,
    /// The `kid` that tokens must have, if any.
    pub key_id: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error("cannot use the TLS certificate and key; give a PEM chain and its unencrypted PEM key")]
    Tls(#[source] tonic::transport::Error),
    #[error(
        "--insecure-dev checks no caller, so it listens on loopback only; use TLS and the gateway's key for {0}"
    )]
    NotLoopback(SocketAddr),
    #[error("cannot use the listener")]
    Listener(#[from] io::Error),
    #[error("the gRPC server failed")]
    Transport(#[source] tonic::transport::Error),
    #[error(transparent)]
    Receipts(#[from] ReceiptError),
}

/// Binds a listener for tokio. `setting` is what the user would change if the address is taken.
pub fn bind(address: SocketAddr, setting: &str) -> io::Result<std::net::TcpListener> {
    let explain = |error| {
        io::Error::other(format!(
            "cannot listen on {address}: {error}; choose another address with {setting}"
        ))
    };
    let listener = std::net::TcpListener::bind(address).map_err(explain)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub struct Server {
    transport: tonic::transport::Server,
    service: Service,
    insecure: bool,
}

impl Server {
    /// Loads the policy and the keys, and opens the stores.
    pub async fn open(config: Config) -> Result<Self, ServeError> {
        let mut transport = tonic::transport::Server::builder()
            .max_concurrent_streams(MAX_STREAMS)
            .timeout(MAX_WAIT)
            .http2_keepalive_interval(Some(Duration::from_secs(60)));
        let mut callers = None;
        if let Security::Tls(credentials) = &config.security {
            let identity = Identity::from_pem(&credentials.certificate_pem, &credentials.key_pem);
            let tls = ServerTlsConfig::new().identity(identity).timeout(Duration::from_secs(10));
            transport = transport.tls_config(tls).map_err(ServeError::Tls)?;
            callers = Some(Callers::new(credentials, &config.audience));
        }
        let insecure = callers.is_none();
        if insecure {
            tracing::warn!("--insecure-dev: any local process can ask for decisions in any sandbox's name");
        }
        let authority = Arc::new(Authority::open(config.authority).await?);
        Ok(Self { transport, service: Service::new(authority, callers, config.audience), insecure })
    }

    pub fn authority(&self) -> &Arc<Authority> {
        &self.service.authority
    }

    /// Has `observer` see each decision before it is answered.
    pub fn observe(&mut self, observer: impl Fn(&authority::Decision) + Send + Sync + 'static) {
        self.service.observer = Box::new(observer);
    }

    pub fn metrics(&self) -> &Arc<Metrics> {
        &self.service.metrics
    }

    /// Serves gRPC, and `/live`, `/ready` and `/metrics` on `admin`, until `shutdown` completes.
    pub async fn serve(
        mut self,
        listener: TcpListener,
        admin: Option<TcpListener>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), ServeError> {
        let address = listener.local_addr()?;
        if self.insecure && !address.ip().to_canonical().is_loopback() {
            return Err(ServeError::NotLoopback(address));
        }
        let (authority, metrics) = (self.authority().clone(), self.metrics().clone());
        let service = Arc::new(self.service);
        let requests = SupervisorMiddlewareServer::from_arc(service.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let responses = HttpResponsePreReturnServer::from_arc(service.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        // A message is read whole before its method runs, so strangers are turned away before that.
        let requests = InterceptedService::new(requests, move |request: tonic::Request<()>| {
            service.caller(request.metadata()).map(|_| request)
        });
        let stop = CancellationToken::new();
        let grpc = self
            .transport
            .add_service(requests)
            .add_optional_service(authority.evaluates_results().then_some(responses))
            .serve_with_incoming_shutdown(
                TcpIncoming::from(listener).with_nodelay(Some(true)).then(pause_on_failure),
                stop.cancelled(),
            );
        let drained = async {
            shutdown.await;
            stop.cancel();
            tokio::time::sleep(DRAIN).await;
        };
        let serve_admin = async {
            let (Some(listener), authority) = (admin, authority.clone()) else {
                return std::future::pending().await;
            };
            admin::serve(listener, move || authority.readiness(), move || metrics.text()).await
        };
        let served = tokio::select! {
            result = grpc => result.map_err(ServeError::Transport),
            result = serve_admin => result.map_err(ServeError::Listener),
            never = authority.upkeep() => match never {},
            () = drained => Ok(()),
        };
        served.and(authority.close().map_err(ServeError::Receipts))
    }
}

/// With no descriptor left, `accept` fails at once for as long as a caller waits.
async fn pause_on_failure<T>(accepted: io::Result<T>) -> io::Result<T> {
    if accepted.is_err() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    accepted
}
