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
mod readiness;
mod response;
mod service;
mod threads;
mod tls;
mod token;
mod transport;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use tenuo::PublicKey;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::authority::{self, Authority, OpenError};
pub use crate::openshell::MIDDLEWARE_NAME as NAME;
use crate::receipts::ReceiptError;
use caller::Callers;
pub use gateway::Gateway;
pub use manifest::{negotiate, peer_metadata};
pub use metrics::Metrics;
pub use options::{OptionError, Options};
pub use readiness::Readiness;
use service::Service;
pub use token::TokenIssuer;
use transport::Transport;

pub const DEFAULT_ADMIN_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9090);

/// The audience of the gateway's tokens, unless the registration names another.
pub fn default_audience() -> String {
    crate::openshell::audience(NAME)
}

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
    #[error("cannot use the TLS certificate and key")]
    Tls(#[from] tls::BadIdentity),
    #[error(
        "--insecure-dev checks no caller, so it listens on loopback only; use TLS and the gateway's key for {0}"
    )]
    NotLoopback(SocketAddr),
    #[error("cannot use the listener")]
    Listener(#[from] io::Error),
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
    service: Service,
    tls: Option<TlsAcceptor>,
}

impl Server {
    /// Loads the policy and the keys, and opens the stores.
    pub async fn open(config: Config) -> Result<Self, ServeError> {
        let (identity, callers) = match &config.security {
            Security::Tls(credentials) => (
                Some(tls::Identity::new(&credentials.certificate_pem, &credentials.key_pem)?),
                Some(Callers::new(credentials, &config.audience)),
            ),
            Security::InsecureDev => {
                tracing::warn!(
                    "--insecure-dev: any local process can ask for decisions in any sandbox's name"
                );
                (None, None)
            }
        };
        let authority = Arc::new(Authority::open(config.authority).await?);
        let tls = identity.as_ref().map(|identity| identity.acceptor.clone());
        let readiness = Readiness::new(authority, identity);
        if let Err(problem) = readiness.check() {
            tracing::warn!("not ready: {problem}");
        }
        Ok(Self { service: Service::new(readiness.into(), callers, config.audience), tls })
    }

    pub fn authority(&self) -> &Arc<Authority> {
        &self.service.authority
    }

    /// Has `observer` see each decision before it is answered.
    pub fn observe(&mut self, observer: impl Fn(&authority::Decision) + Send + Sync + 'static) {
        self.service.observer = Box::new(observer);
    }

    pub fn readiness(&self) -> &Arc<Readiness> {
        &self.service.readiness
    }

    pub fn metrics(&self) -> &Arc<Metrics> {
        &self.service.metrics
    }

    /// Serves gRPC, and `/live`, `/ready` and `/metrics` on `admin`, until `shutdown` completes.
    pub async fn serve(
        self,
        listener: TcpListener,
        admin: Option<TcpListener>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), ServeError> {
        let address = listener.local_addr()?;
        if self.tls.is_none() && !address.ip().to_canonical().is_loopback() {
            return Err(ServeError::NotLoopback(address));
        }
        let (authority, metrics) = (self.authority().clone(), self.metrics().clone());
        let readiness = self.readiness().clone();
        let transport = Transport::new(self.service, self.tls);
        let serve_admin = async {
            let Some(listener) = admin else {
                return std::future::pending().await;
            };
            admin::serve(listener, move || readiness.check(), move || metrics.text()).await
        };
        let serve_calls = async {
            let served = tokio::select! {
                never = transport.accept(listener) => match never {},
                result = serve_admin => result.map_err(ServeError::Listener),
                () = shutdown => Ok(()),
            };
            transport.close().await;
            served
        };
        let served = tokio::select! {
            served = serve_calls => served,
            never = authority.upkeep() => match never {},
        };
        served.and(authority.close().map_err(ServeError::Receipts))
    }
}
