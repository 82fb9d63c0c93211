//! Where a request is going, and the connection there.

use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::uri::Authority;
use http::{Method, Request, Response, Version, header};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_util::either::Either;

use super::Body;
use super::refusal::Refusal;
use super::session::Session;
use crate::sandbox::rules::{Addresses, Admission, Target};
use crate::text::error_chain;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// How long one address may take before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    /// In lower case, without brackets.
    pub host: String,
    pub port: u16,
    pub tls: bool,
}

pub(super) struct Upstream {
    pub to: Destination,
    pub address: SocketAddr,
    pub stage: Stage,
}

pub(super) enum Stage {
    Connected(TcpStream),
    Speaking(SendRequest<Body>),
}

/// What an open connection carries.
pub(super) enum Traffic {
    /// Requests, each of which is checked on its own.
    Http,
    /// Frames that are not read, after this request.
    WebSocket(Method, Target),
    Opaque,
}

impl Traffic {
    fn may_go_on(&self, admission: &Admission, needs_middleware: bool) -> bool {
        match self {
            Self::Http => true,
            _ if needs_middleware => false,
            Self::WebSocket(method, target) => admission.inspect(target).is_ok_and(|inspection| {
                inspection.mcp_limit().is_none()
                    && (!inspection.is_enforced() || inspection.judge(method, target, None).is_ok())
            }),
            Self::Opaque => admission.allows_opaque(),
        }
    }
}

impl Destination {
    /// Every place in which a request names its server must agree.
    pub fn of(request: &Request<Incoming>, tunnel: Option<&Self>) -> Result<Self, Refusal> {
        let (uri, connects) = (request.uri(), request.method() == Method::CONNECT);
        let to = match (tunnel, uri.authority()) {
            (Some(_), _) if connects => return Err(Refusal::malformed("a tunnel cannot hold another")),
            (Some(tunnel), _) => tunnel.clone(),
            (None, Some(authority)) if connects => return Self::parse(authority, None, false),
            (None, Some(authority)) if uri.scheme_str() == Some("http") => {
                Self::parse(authority, Some(80), false)?
            }
            (None, _) => {
                return Err(Refusal::malformed("this is a proxy: send CONNECT, or a whole http:// URL"));
            }
        };
        let hosts: Vec<_> = request.headers().get_all(header::HOST).iter().collect();
        let host = match hosts[..] {
            [] if request.version() == Version::HTTP_10 => None,
            [host] => Some(Authority::try_from(host.as_bytes()).map_err(Refusal::malformed)?),
            _ => return Err(Refusal::malformed("a request needs exactly one Host header")),
        };
        for named in host.iter().chain(uri.authority()) {
            if Self::parse(named, Some(to.default_port()), to.tls)? != to {
                return Err(Refusal::Request(format!(
                    "the request names {named}, and the connection is to {}",
                    to.authority()
                )));
            }
        }
        Ok(to)
    }

    fn parse(authority: &Authority, default_port: Option<u16>, tls: bool) -> Result<Self, Refusal> {
        let host = authority.host().to_ascii_lowercase();
        let is_name = (1..=253).contains(&host.len())
            && host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
        let ipv6 = host.strip_circumfix('[', ']').and_then(|address| address.parse::<Ipv6Addr>().ok());
        let port = if authority.as_str() == authority.host() { default_port } else { authority.port_u16() };
        match port.filter(|_| !authority.as_str().contains('@') && (is_name || ipv6.is_some())) {
            Some(port) => Ok(Self { host: ipv6.map_or(host, |ip| ip.to_string()), port, tls }),
            None => Err(Refusal::malformed("the destination must be a host's name or address, and a port")),
        }
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls { "https" } else { "http" }
    }

    /// As a `Host` header has it.
    pub fn authority(&self) -> String {
        let host = if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() };
        if self.port == self.default_port() { host } else { format!("{host}:{}", self.port) }
    }

    fn default_port(&self) -> u16 {
        if self.tls { 443 } else { 80 }
    }

    /// Resolves the name once, checks every address, and connects to one of those.
    pub async fn dial(&self, allowed: &Addresses) -> Result<(TcpStream, SocketAddr), Refusal> {
        let dial = async {
            let addresses: Vec<_> =
                lookup_host((&*self.host, self.port)).await.map_err(|error| self.failed(&error))?.collect();
            addresses.iter().try_for_each(|&address| allowed.check(address)).map_err(Refusal::Address)?;
            let connect = async |(turn, address): (u32, SocketAddr)| {
                if turn > 0 {
                    tokio::time::sleep(HEAD_START * turn).await;
                }
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true).map(|()| (stream, address))
            };
            let mut tries: FuturesUnordered<_> = (0..).zip(addresses).map(connect).collect();
            let mut last = std::io::Error::other("the name has no address");
            while let Some(result) = tries.next().await {
                match result {
                    Ok(connected) => return Ok(connected),
                    Err(error) => last = error,
                }
            }
            Err(self.failed(&last))
        };
        timeout(CONNECT_TIMEOUT, dial).await.map_err(|error| self.failed(&error))?
    }

    pub fn failed(&self, error: &(dyn std::error::Error + 'static)) -> Refusal {
        Refusal::Unreachable(format!(
            "connection to {}:{} failed: {}",
            self.host,
            self.port,
            error_chain(error)
        ))
    }
}

impl Session {
    /// Sends a request on this session's connection, or on a new one if that has closed or leads elsewhere.
    pub async fn send(
        &self,
        mut request: Request<Body>,
        to: &Destination,
        allowed: &Addresses,
    ) -> Result<Response<Incoming>, Refusal> {
        let mut kept =
            self.upstream.lock().take().filter(|kept| kept.to == *to && allowed.check(kept.address).is_ok());
        loop {
            let may_be_stale = kept.is_some();
            let (mut sender, address) = match kept.take() {
                Some(Upstream { stage: Stage::Speaking(sender), address, .. }) => (sender, address),
                Some(Upstream { stage: Stage::Connected(stream), address, .. }) if is_quiet(&stream) => {
                    (self.speak(stream, to, address).await?, address)
                }
                _ => {
                    let (stream, address) = to.dial(allowed).await?;
                    (self.speak(stream, to, address).await?, address)
                }
            };
            if sender.ready().await.is_err() && may_be_stale {
                continue;
            }
            match sender.try_send_request(request).await {
                Ok(response) => {
                    *self.upstream.lock() =
                        Some(Upstream { to: to.clone(), address, stage: Stage::Speaking(sender) });
                    return Ok(response);
                }
                Err(mut failure) => match failure.take_message().filter(|_| may_be_stale) {
                    Some(unsent) => request = unsent,
                    None => return Err(to.failed(&failure.into_error())),
                },
            }
        }
    }

    /// Adds TLS if the destination has it, and verifies the server's certificate.
    pub async fn secure(
        &self,
        stream: TcpStream,
        to: &Destination,
    ) -> Result<impl AsyncRead + AsyncWrite + Unpin + use<>, Refusal> {
        if !to.tls {
            return Ok(Either::Left(stream));
        }
        let handshake = timeout(CONNECT_TIMEOUT, self.proxy.tls.connect(&to.host, stream)).await;
        handshake.map_err(|error| to.failed(&error))?.map(Either::Right).map_err(|error| {
            match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidMessage(_)) => Refusal::Unreachable(format!(
                    "{}:{} does not speak TLS; use http://, which `exec --warrant` takes in --mcp-url",
                    to.host, to.port
                )),
                _ => to.failed(&error),
            }
        })
    }

    async fn speak(
        &self,
        stream: TcpStream,
        to: &Destination,
        address: SocketAddr,
    ) -> Result<SendRequest<Body>, Refusal> {
        let stream = TokioIo::new(self.secure(stream, to).await?);
        let handshake =
            http1::Builder::new().preserve_header_case(true).title_case_headers(true).handshake(stream).await;
        let (sender, connection) = handshake.map_err(|error| to.failed(&error))?;
        tokio::spawn(self.while_allowed(to, address, Traffic::Http, connection.with_upgrades()));
        Ok(sender)
    }

    /// Runs `work` until it ends, or until a new policy no longer allows its connection.
    pub fn while_allowed<F: Future>(
        &self,
        to: &Destination,
        address: SocketAddr,
        traffic: Traffic,
        work: F,
    ) -> impl Future<Output = ()> + use<F> {
        let (mut rules, client, to) = (self.proxy.rules.clone(), self.client.clone(), to.clone());
        async move {
            let withdrawn = rules.wait_for(|rules| {
                !client.admit(rules, &to).is_ok_and(|admission| {
                    admission.addresses().check(address).is_ok()
                        && traffic.may_go_on(&admission, rules.needs_middleware(&to.host))
                })
            });
            tokio::select! {
                biased;
                _ = withdrawn => {}
                _ = work => {}
            }
        }
    }
}

/// Whether the server has neither closed a connection nor sent on it since it was made.
fn is_quiet(stream: &TcpStream) -> bool {
    stream.try_read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
}
