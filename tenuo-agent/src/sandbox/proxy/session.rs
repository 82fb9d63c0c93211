//! One connection from the workload, or the HTTP inside one tunnel.

use std::sync::Arc;

use http::{Method, Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use super::framing::{self, Suspicion};
use super::refusal::Refusal;
use super::upstream::{Destination, Upstream};
use super::{Body, PATIENCE, Proxy};
use crate::audit::{Activity, Event, Outcome};
use crate::sandbox::link::Question;
use crate::sandbox::rules::{Admission, Caller, Rules};

const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 128;

pub(super) struct Session {
    pub proxy: Arc<Proxy>,
    pub client: Arc<Client>,
    /// Inside a tunnel, where it leads.
    pub tunnel: Option<Destination>,
    /// Kept between requests.
    pub upstream: Mutex<Option<Upstream>>,
}

pub(super) struct Client {
    /// The error says why the process is not known, or not trusted.
    pub caller: Result<Caller, String>,
    _place: OwnedSemaphorePermit,
}

/// What is known of a connection or a request, for the log and for a refusal.
#[derive(Debug, Default)]
pub(super) struct Attempt {
    pub method: Method,
    pub scheme: &'static str,
    pub host: String,
    pub port: u16,
    /// Without the query, and before any credential is put in. Empty for a connection.
    pub path: String,
    pub binary: String,
    pub rule: Option<String>,
    pub request_id: Option<String>,
    /// A breach that `enforcement: audit` or `on_error: fail_open` let through.
    pub tolerated: Option<Refusal>,
}

impl Session {
    pub async fn accept(proxy: Arc<Proxy>, stream: TcpStream, port: u16, place: OwnedSemaphorePermit) {
        let caller =
            proxy.ask(Question::Caller { port }).await.unwrap_or_else(|error| Err(error.to_string()));
        if stream.set_nodelay(true).is_ok() {
            let client = Arc::new(Client { caller, _place: place });
            Arc::new(Self { proxy, client, tunnel: None, upstream: None.into() }).serve(stream).await;
        }
    }

    /// Boxed, since a tunnel is served from inside a session.
    pub fn serve(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> futures_util::future::BoxFuture<'static, ()> {
        Box::pin(async move {
            let (stream, suspicion) = framing::watch(stream);
            let session = self.clone();
            let service = service_fn(move |request| session.clone().answer(request, suspicion.clone()));
            let mut server = http1::Builder::new();
            server.max_header_size(MAX_HEAD_BYTES).max_headers(MAX_HEADERS).preserve_header_case(true);
            server.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_HEAD_BYTES);
            server.auto_date_header(false).title_case_headers(true).half_close(true);
            match server.serve_connection(TokioIo::new(stream), service).with_upgrades().await {
                Err(error) if error.is_parse() => {
                    self.record(
                        &self.attempt(Method::CONNECT, self.tunnel.as_ref()),
                        Some(&Refusal::malformed(error)),
                    );
                }
                // The other errors are those of a peer that has gone.
                _ => {}
            }
        })
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        suspicion: Suspicion,
    ) -> Result<Response<Body>, !> {
        let destination = Destination::of(&request, self.tunnel.as_ref());
        let mut attempt =
            self.attempt(request.method().clone(), destination.as_ref().ok().or(self.tunnel.as_ref()));
        attempt.path = request.uri().path().into();
        let result = match framing::check(request.headers(), &suspicion).and(destination) {
            Ok(destination) if request.method() == Method::CONNECT => {
                self.open_tunnel(request, destination, &mut attempt).await
            }
            Ok(destination) => self.exchange(request, &destination, &mut attempt).await,
            Err(refusal) => Err(refusal),
        };
        Ok(result.unwrap_or_else(|refusal| {
            self.record(&attempt, Some(&refusal));
            refusal.response(&attempt)
        }))
    }

    pub fn attempt(&self, method: Method, to: Option<&Destination>) -> Attempt {
        Attempt {
            method,
            scheme: to.map_or("http", Destination::scheme),
            host: to.map(|to| to.host.clone()).unwrap_or_default(),
            port: to.map_or(0, |to| to.port),
            binary: self.client.caller.as_ref().map(|caller| caller.binary.clone()).unwrap_or_default(),
            ..Attempt::default()
        }
    }

    pub fn record(&self, attempt: &Attempt, refusal: Option<&Refusal>) {
        let activity = match attempt {
            Attempt { method: Method::CONNECT, .. } => Activity::Network,
            Attempt { method, scheme, path, .. } => Activity::Http { method: method.as_str(), scheme, path },
        };
        let outcome = match (refusal, &attempt.tolerated) {
            (Some(_), _) => Outcome::Denied,
            (None, Some(_)) => Outcome::Audited,
            (None, None) => Outcome::Allowed,
        };
        let mut event = Event::new(Some(&self.proxy.id), activity, outcome, "proxy");
        if !attempt.host.is_empty() {
            event = event.to(&attempt.host, Some(attempt.port));
        }
        if let Ok(caller) = &self.client.caller {
            event = event.by(caller.pid, None, &caller.binary);
        }
        if let Some(rule) = &attempt.rule {
            event = event.under(rule);
        }
        if let Some(id) = &attempt.request_id {
            event = event.with("request_id", id);
        }
        if let Some(breach) = refusal.or(attempt.tolerated.as_ref()) {
            event = event.because(breach.code()).with_message(&breach.reason());
        }
        self.proxy.record(&event);
    }
}

impl Client {
    pub fn admit<'a>(&self, rules: &'a Rules, to: &Destination) -> Result<Admission<'a>, Refusal> {
        let caller = self.caller.as_ref().map_err(String::clone);
        caller.and_then(|caller| rules.admit(caller, &to.host, to.port)).map_err(Refusal::Connection)
    }
}
