//! One HTTP request: the rules, then the middleware, then the credentials, then the upstream.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Version, header};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::payload::{Payload, Room};
use super::refusal::Refusal;
use super::session::{Attempt, Session};
use super::upstream::{Destination, Traffic};
use super::{Body, credentials, tunnel};
use crate::hop_by_hop::end_to_end;
use crate::sandbox::rules::{Inspection, Target};

/// A request on its way through the checks.
pub(super) struct Outgoing {
    pub head: Parts,
    pub target: Target,
    pub body: Payload,
}

impl Session {
    pub async fn exchange(
        self: &Arc<Self>,
        mut request: Request<Incoming>,
        to: &Destination,
        attempt: &mut Attempt,
    ) -> Result<Response<Body>, Refusal> {
        let rules = self.proxy.rules();
        let admission = self.client.admit(&rules, to)?;
        attempt.rule = Some(admission.rule().into());
        let target =
            Target::parse(request.uri().path(), request.uri().query()).map_err(Refusal::malformed)?;
        attempt.path = target.path().into();
        let inspection = admission.inspect(&target).map_err(Refusal::Request)?;
        let chain = rules.policy().middlewares_for(&to.host);

        let websocket = wants_websocket(request.headers()).then(|| hyper::upgrade::on(&mut request));
        if websocket.is_some() && (inspection.mcp_limit().is_some() || rules.needs_middleware(&to.host)) {
            return Err(Refusal::Request("a WebSocket's frames could not be inspected".into()));
        }
        let (mut head, body) = request.into_parts();
        head.headers = end_to_end(head.headers);
        head.headers.remove(header::EXPECT);
        let mut outgoing = Outgoing { head, target, body: Payload::Streaming(body.boxed_unsync()) };

        outgoing.judge(&inspection, &self.proxy.room, attempt).await?;
        if self.consult(&chain, to, &mut outgoing, attempt).await? {
            outgoing.judge(&inspection, &self.proxy.room, attempt).await?;
        }
        let websocket = websocket.map(|client| {
            (client, Traffic::WebSocket(outgoing.head.method.clone(), outgoing.target.clone()))
        });
        let request = outgoing.finish(
            to,
            websocket.is_some(),
            |provider, target| admission.binds(provider, target),
            self,
        )?;
        self.record(attempt, None);
        let response = self.send(request, to, &admission.addresses()).await?;
        self.pass_back(response, to, websocket)
    }

    fn pass_back(
        &self,
        mut response: Response<Incoming>,
        to: &Destination,
        websocket: Option<(OnUpgrade, Traffic)>,
    ) -> Result<Response<Body>, Refusal> {
        let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if response.headers().contains_key(header::TRANSFER_ENCODING) {
            response.headers_mut().remove(header::CONTENT_LENGTH);
        }
        *response.headers_mut() = end_to_end(std::mem::take(response.headers_mut()));
        *response.version_mut() = Version::HTTP_11;
        if switches {
            let Some(((client, traffic), upstream)) = websocket.zip(self.upstream.lock().take()) else {
                return Err(Refusal::Unreachable("the server switched protocols unasked".into()));
            };
            ask_for_websocket(response.headers_mut());
            let server = hyper::upgrade::on(&mut response);
            tokio::spawn(self.while_allowed(to, upstream.address, traffic, async {
                if let Ok((client, server)) = tokio::try_join!(client, server) {
                    tunnel::splice(TokioIo::new(client), TokioIo::new(server)).await;
                }
            }));
        }
        Ok(response.map(BodyExt::boxed_unsync))
    }
}

impl Outgoing {
    async fn judge(
        &mut self,
        inspection: &Inspection<'_>,
        room: &Room,
        attempt: &mut Attempt,
    ) -> Result<(), Refusal> {
        let mut mcp = None;
        if let Some(limit) = inspection.mcp_limit() {
            let body = self.body.gather(limit, room).await?.ok_or(Refusal::TooLarge { limit })?;
            mcp = Some(
                inspection
                    .read_mcp(&self.head.method, &self.head.headers, &body)
                    .map_err(Refusal::Request)?,
            );
        }
        match inspection.judge(&self.head.method, &self.target, mcp.as_ref()).map_err(Refusal::Request) {
            Err(breach) if !inspection.is_enforced() => attempt.tolerated = Some(breach),
            verdict => verdict?,
        }
        Ok(())
    }

    fn finish(
        self,
        to: &Destination,
        websocket: bool,
        binds: impl Fn(&str, &Target) -> bool,
        session: &Session,
    ) -> Result<Request<Body>, Refusal> {
        let Self { mut head, target, body } = self;
        let bound =
            session.proxy.credentials.iter().filter(|(credential, _)| binds(&credential.provider, &target));
        credentials::attach(&bound.collect::<Vec<_>>(), to.tls, &target, &mut head)?;
        head.version = Version::HTTP_11;
        head.headers.insert(header::HOST, to.authority().try_into().map_err(Refusal::malformed)?);
        if websocket {
            ask_for_websocket(&mut head.headers);
        }
        let body = match body {
            Payload::Whole(bytes) => whole(bytes),
            Payload::Streaming(body) => body,
        };
        // The length that is sent is the body's own, whatever the headers said.
        let stated = head.headers.remove(header::CONTENT_LENGTH).is_some();
        match body.size_hint().exact() {
            Some(0) if !stated => None,
            Some(length) => head.headers.insert(header::CONTENT_LENGTH, length.into()),
            None => head.headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked")),
        };
        Ok(Request::from_parts(head, body))
    }
}

pub(super) fn whole(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}

/// Any other upgrade, such as h2c, is dropped, and the request goes on as HTTP/1.1.
fn wants_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

fn ask_for_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}
