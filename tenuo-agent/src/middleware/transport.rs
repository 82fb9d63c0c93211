//! Takes connections, and serves gRPC on each: TLS, HTTP/2, the caller's token and the time limits.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::Status;
use tonic::codegen::Service as _;
use tonic::service::Routes;

use super::caller::LastToken;
use super::proto::http_response_pre_return_server::HttpResponsePreReturnServer;
use super::proto::supervisor_middleware_server::SupervisorMiddlewareServer;
use super::service::Service;
use super::threads::Threads;
use crate::trouble::Trouble;

/// Above OpenShell's largest message, so that an oversized body gets a denial and not a transport error.
const MAX_MESSAGE_BYTES: usize = 5 << 20;
/// Of one connection. OpenShell's supervisor opens at most 64, and more wait.
const MAX_STREAMS: u32 = 256;
/// For a handshake, for a connection's first good token, and for a request to arrive whole and get its turn.
/// A response's stream lasts as long as the response.
const MAX_WAIT: Duration = Duration::from_secs(10);
const KEEP_ALIVE: Duration = Duration::from_secs(60);
/// How long calls in progress get to finish at the end.
const DRAIN: Duration = Duration::from_secs(2);

pub struct Transport {
    tls: Option<TlsAcceptor>,
    service: Arc<Service>,
    routes: Routes,
    threads: Threads,
    connections: TaskTracker,
    stop: CancellationToken,
    trouble: Mutex<Trouble>,
}

impl Transport {
    pub fn new(service: Service, tls: Option<TlsAcceptor>) -> Arc<Self> {
        let service = Arc::new(service);
        let requests = SupervisorMiddlewareServer::from_arc(service.clone());
        let mut routes = Routes::new(requests.max_decoding_message_size(MAX_MESSAGE_BYTES));
        if service.authority.evaluates_results() {
            let responses = HttpResponsePreReturnServer::from_arc(service.clone());
            routes = routes.add_service(responses.max_decoding_message_size(MAX_MESSAGE_BYTES));
        }
        Arc::new(Self {
            tls,
            service,
            routes: routes.prepare(),
            threads: Threads::default(),
            connections: TaskTracker::new(),
            stop: CancellationToken::new(),
            trouble: Mutex::new(Trouble::new(
                "starting a thread, which needs room under the limits on tasks and open files,",
            )),
        })
    }

    /// Its connections outlive this future, until [`Self::close`].
    pub async fn accept(self: &Arc<Self>, listener: TcpListener) -> ! {
        let mut trouble =
            Trouble::new("taking a connection, which needs room under the limit on open files,");
        loop {
            let accepted = listener.accept().await.and_then(|(stream, _)| stream.into_std());
            trouble.report(&accepted);
            let Ok(stream) = accepted else {
                self.service.readiness.note_failure_to_accept();
                // With no descriptor left, `accept` fails at once for as long as a caller waits.
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let this = self.clone();
            self.connections.spawn(async move {
                let served = this.threads.run(this.clone().serve(stream)).await;
                this.trouble.lock().report(&served);
                if let Ok(Err(error)) = served {
                    tracing::debug!("a connection ended: {error}");
                }
            });
        }
    }

    /// Lets the calls in progress finish, and waits until every connection has ended.
    pub async fn close(&self) {
        self.stop.cancel();
        self.connections.close();
        self.connections.wait().await;
    }

    async fn serve(self: Arc<Self>, stream: std::net::TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let stream = TcpStream::from_std(stream)?;
        let stream = match &self.tls {
            Some(tls) => match self.stop.run_until_cancelled(timeout(MAX_WAIT, tls.accept(stream))).await {
                Some(accepted) => Either::Left(accepted?.inspect_err(|error| self.explain(error))?),
                None => return Ok(()),
            },
            None => Either::Right(stream),
        };
        let (last_token, is_known) = (LastToken::default(), AtomicBool::new(false));
        let mut connection = pin!(
            http2::Builder::new(TokioExecutor::new())
                .timer(TokioTimer::new())
                .max_concurrent_streams(MAX_STREAMS)
                .keep_alive_interval(KEEP_ALIVE)
                .serve_connection(
                    TokioIo::new(stream),
                    service_fn(|it| self.answer(it, &last_token, &is_known))
                )
        );
        let stays_a_stranger = async {
            sleep(MAX_WAIT).await;
            if is_known.load(Relaxed) {
                std::future::pending().await
            }
        };
        tokio::select! {
            ended = connection.as_mut() => return ended.map_err(io::Error::other),
            _ = self.stop.run_until_cancelled(stays_a_stranger) => {}
        }
        connection.as_mut().graceful_shutdown();
        timeout(DRAIN, connection).await?.map_err(io::Error::other)
    }

    /// A caller that only looks whether the port is open is not worth a line.
    fn explain(&self, handshake: &io::Error) {
        if handshake.kind() == io::ErrorKind::InvalidData {
            self.service.log_refusal(format_args!(
                "its TLS handshake failed ({handshake}); register the middleware with an https:// endpoint, \
                 and with the authority of a certificate that is in date and has that name"
            ));
        }
    }

    /// A message is read whole before its method runs, so strangers are turned away before that.
    fn answer(
        &self,
        mut request: http::Request<Incoming>,
        last_token: &LastToken,
        is_known: &AtomicBool,
    ) -> impl Future<Output = Result<http::Response<tonic::body::Body>, !>> + use<> {
        let answer = self.service.identify(request.headers(), last_token).map(|caller| {
            is_known.store(true, Relaxed);
            request.extensions_mut().insert(caller);
            timeout(MAX_WAIT, self.routes.clone().call(request))
        });
        async move {
            let late = |_| Status::cancelled("the request did not arrive whole and get its turn in time");
            let answer = async { answer?.await.map_err(late) };
            answer.await.unwrap_or_else(|refusal| Ok(refusal.into_http()))
        }
    }
}
