//! `CONNECT`, and what is done with the bytes that follow it.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::refusal::Refusal;
use super::session::{Attempt, Session};
use super::upstream::{CONNECT_TIMEOUT, Destination, Stage, Traffic, Upstream};
use super::{Body, exchange};

const TLS_HANDSHAKE: u8 = 0x16;
const METHODS: [&str; 9] =
    ["GET ", "HEAD ", "POST ", "PUT ", "DELETE ", "PATCH ", "OPTIONS ", "TRACE ", "CONNECT "];

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

struct Tunnel {
    session: Arc<Session>,
    to: Destination,
    server: TcpStream,
    address: SocketAddr,
    /// Whether bytes that are not HTTP may pass.
    opaque: bool,
}

impl Session {
    pub async fn open_tunnel(
        self: &Arc<Self>,
        request: Request<Incoming>,
        to: Destination,
        attempt: &mut Attempt,
    ) -> Result<Response<Body>, Refusal> {
        let rules = self.proxy.rules();
        let admission = self.client.admit(&rules, &to)?;
        attempt.rule = Some(admission.rule().into());
        let (opaque, skip) =
            (admission.allows_opaque() && !rules.needs_middleware(&to.host), admission.skips_tls());
        if skip && !opaque {
            return Err(Refusal::Connection("`tls: skip` would go around this host's middleware".into()));
        }
        let (server, address) = to.dial(&admission.addresses()).await?;
        self.record(attempt, None);
        let tunnel = Tunnel { session: self.clone(), to, server, address, opaque };
        tokio::spawn(async move {
            match hyper::upgrade::on(request).await.map(TokioIo::new) {
                Ok(client) if skip => tunnel.relay(client).await,
                Ok(client) => tunnel.sort(BufReader::new(client)).await,
                Err(_) => {}
            }
        });
        Ok(Response::new(exchange::whole(Bytes::new())))
    }
}

impl Tunnel {
    async fn sort(mut self, mut client: BufReader<impl Stream>) {
        let mut greeting = [0];
        let starts_tls = tokio::select! {
            first = client.fill_buf() => first.is_ok_and(|first| first.first() == Some(&TLS_HANDSHAKE)),
            // In SMTP and many database protocols the server speaks first.
            _ = self.server.peek(&mut greeting), if self.opaque => return self.relay(client).await,
        };
        if !starts_tls {
            return self.carry(client).await;
        }
        self.to.tls = true;
        let handshake = timeout(CONNECT_TIMEOUT, self.session.proxy.tls.accept(&self.to.host, client)).await;
        match handshake.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(client) => self.carry(BufReader::new(client)).await,
            Err(error) => self.refuse(&Refusal::Malformed(format!(
                "the client's TLS handshake failed ({error}); it must trust SSL_CERT_FILE, or use `tls: skip`"
            ))),
        }
    }

    async fn carry(self, mut client: BufReader<impl Stream>) {
        let Ok(first @ [_, ..]) = client.fill_buf().await else { return };
        if self.opaque && !METHODS.iter().any(|method| first.starts_with(method.as_bytes())) {
            return self.relay(client).await;
        }
        let Self { session, to, server, address, .. } = self;
        let upstream = Some(Upstream { to: to.clone(), address, stage: Stage::Connected(server) }).into();
        let inner = Session {
            proxy: session.proxy.clone(),
            client: session.client.clone(),
            tunnel: Some(to),
            upstream,
        };
        Arc::new(inner).serve(client).await;
    }

    async fn relay(self, client: impl Stream) {
        let Self { session, to, server, address, .. } = self;
        match session.secure(server, &to).await {
            Ok(server) => session.while_allowed(&to, address, Traffic::Opaque, splice(client, server)).await,
            Err(refusal) => session.record(&session.attempt(Method::CONNECT, Some(&to)), Some(&refusal)),
        }
    }

    fn refuse(&self, refusal: &Refusal) {
        self.session.record(&self.session.attempt(Method::CONNECT, Some(&self.to)), Some(refusal));
    }
}

/// Copies both ways until both sides have closed, or one has failed.
pub(super) async fn splice(
    mut one: impl AsyncRead + AsyncWrite + Unpin,
    mut other: impl AsyncRead + AsyncWrite + Unpin,
) {
    const BUFFER: usize = 32 << 10;
    let _ = copy_bidirectional_with_sizes(&mut one, &mut other, BUFFER, BUFFER).await;
}
