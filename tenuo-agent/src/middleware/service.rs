//! The `SupervisorMiddleware` service: it checks the caller, asks the authority and words its answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::HeaderMap;
use tonic::{Request, Response, Status, Streaming};

use super::caller::{Caller, Callers, LastToken};
use super::proto::supervisor_middleware_server::SupervisorMiddleware;
use super::proto::{self, RequestContext, SupervisorMiddlewarePhase};
use super::{Metrics, Readiness, manifest};
use crate::authority::{self, Authority, Decision, Verdict};
use crate::clock::unix_now;

pub struct Service {
    pub authority: Arc<Authority>,
    pub readiness: Arc<Readiness>,
    pub metrics: Arc<Metrics>,
    pub observer: Box<dyn Fn(&Decision) + Send + Sync>,
    /// `None` believes every caller.
    callers: Option<Callers>,
    audience: String,
    log_decisions: bool,
    last_refusal_logged: AtomicI64,
}

impl Service {
    pub fn new(readiness: Arc<Readiness>, callers: Option<Callers>, audience: String) -> Self {
        Self {
            metrics: Arc::new(Metrics::new(readiness.clone())),
            authority: readiness.authority.clone(),
            readiness,
            observer: Box::new(|_| ()),
            callers,
            audience,
            log_decisions: std::env::var("TENUO_DECISION_LOG")
                .is_ok_and(|it| !matches!(&*it, "" | "0" | "false")),
            last_refusal_logged: AtomicI64::new(0),
        }
    }

    pub fn identify(&self, headers: &HeaderMap, last: &LastToken) -> Result<Caller, Status> {
        let Some(callers) = &self.callers else { return Ok(Caller::Unchecked) };
        let header = headers.get("authorization").and_then(|value| value.to_str().ok());
        callers.identify(header, last, unix_now()).map_err(|problem| {
            self.metrics.refused_callers.inc();
            self.log_refusal(problem);
            Status::unauthenticated(problem)
        })
    }

    /// At most one in 10 seconds, since anyone can cause them.
    pub fn log_refusal(&self, problem: impl std::fmt::Display) {
        let period = unix_now() / 10;
        if self.last_refusal_logged.swap(period, Relaxed) != period {
            tracing::warn!("refusing a caller: {problem}");
        }
    }

    /// Every request of every kind is decided, counted and logged here.
    async fn decide(&self, request: &authority::Request<'_>) -> Verdict {
        let verdict = self.authority.decide(request).await;
        self.metrics.decided(&verdict.decision);
        (self.observer)(&verdict.decision);
        if self.log_decisions {
            log(&verdict.decision);
        }
        verdict
    }
}

#[tonic::async_trait]
impl SupervisorMiddleware for Service {
    async fn describe(
        &self,
        request: Request<proto::MiddlewareDescribeRequest>,
    ) -> Result<Response<proto::MiddlewareManifest>, Status> {
        let with_results = self.authority.evaluates_results();
        match &request.get_ref().gateway {
            Some(peer) => manifest::negotiate(peer).map_err(Status::failed_precondition)?,
            None if with_results => {
                tracing::warn!("OpenShell 0.0.x has no response hook, and refuses --evaluate-results")
            }
            None => {}
        }
        Ok(Response::new(manifest::manifest(&self.audience, with_results)))
    }

    async fn validate_config(
        &self,
        mut request: Request<proto::ValidateConfigRequest>,
    ) -> Result<Response<proto::ValidateConfigResponse>, Status> {
        if let Caller::Supervisor(_) = Caller::of(&mut request)? {
            return Err(Status::permission_denied("only the gateway validates configuration"));
        }
        let problem = manifest::strips(request.get_ref().config.as_ref()).err();
        Ok(Response::new(proto::ValidateConfigResponse {
            valid: problem.is_none(),
            reason: problem.unwrap_or_default().into(),
        }))
    }

    async fn evaluate_http_request(
        &self,
        mut request: Request<proto::HttpRequestEvaluation>,
    ) -> Result<Response<proto::HttpRequestResult>, Status> {
        let caller = Caller::of(&mut request)?;
        let mut evaluation = request.into_inner();
        let (context, target) =
            (evaluation.context.take().unwrap_or_default(), evaluation.target.take().unwrap_or_default());
        caller.speaks_for(&context)?;
        let strips = manifest::strips(evaluation.config.as_ref());
        let wrong_phase = evaluation.phase() != SupervisorMiddlewarePhase::PreCredentials;
        let request = authority::Request {
            headers: evaluation.headers.iter().map(|header| (&*header.name, &*header.value)).collect(),
            body: &evaluation.body,
            always_strip: strips == Ok(true),
            refusal: strips.err().or(wrong_phase.then_some("the phase is not PRE_CREDENTIALS")),
            ..head(&context, &target)
        };
        Ok(Response::new(result(self.decide(&request).await)))
    }

    type EvaluateWebSocketSessionStream =
        BoxStream<'static, Result<proto::WebSocketSessionEventResult, Status>>;

    async fn evaluate_web_socket_session(
        &self,
        mut request: Request<Streaming<proto::WebSocketSessionEvent>>,
    ) -> Result<Response<Self::EvaluateWebSocketSessionStream>, Status> {
        let caller = Caller::of(&mut request)?;
        let first = request.into_inner().message().await?.and_then(|message| message.event);
        let Some(proto::web_socket_session_event::Event::Preflight(preflight)) = first else {
            return Err(Status::invalid_argument("a session starts with its preflight"));
        };
        let (context, target) = (preflight.context.unwrap_or_default(), preflight.target.unwrap_or_default());
        caller.speaks_for(&context)?;
        let request =
            authority::Request { refusal: Some(authority::NO_WEBSOCKETS), ..head(&context, &target) };
        let proto::HttpRequestResult { reason, reason_code, .. } = result(self.decide(&request).await);
        let denial = proto::WebSocketPreflightDecision {
            action: proto::WebSocketPreflightAction::Deny.into(),
            reason,
            reason_code,
        };
        let result = Some(proto::web_socket_session_event_result::Result::PreflightDecision(denial));
        Ok(Response::new(
            futures_util::stream::iter([Ok(proto::WebSocketSessionEventResult { result })]).boxed(),
        ))
    }
}

fn head<'a>(context: &'a RequestContext, target: &'a proto::HttpRequestTarget) -> authority::Request<'a> {
    authority::Request {
        sandbox_id: &context.sandbox_id,
        request_id: &context.request_id,
        method: &target.method,
        host: &target.host,
        port: target.port,
        path: &target.path,
        ..authority::Request::default()
    }
}

fn result(Verdict { decision, body, measure_result }: Verdict) -> proto::HttpRequestResult {
    let mut result = proto::HttpRequestResult::default();
    if let Some(denial) = decision.denial() {
        result.set_decision(proto::Decision::Deny);
        (result.reason, result.reason_code) = (denial.detail.to_string(), denial.reason.to_string());
        return result;
    }
    result.set_decision(proto::Decision::Allow);
    (result.has_body, result.body) = (body.is_some(), body.unwrap_or_default().into());
    if measure_result {
        let on_existing = proto::ExistingHeaderAction::Overwrite.into();
        let write =
            proto::WriteHeader { name: "accept-encoding".into(), value: "identity".into(), on_existing };
        result
            .header_mutations
            .push(proto::HeaderMutation { operation: Some(proto::header_mutation::Operation::Write(write)) });
    }
    result
}

/// tenuo-openshell's line for `TENUO_DECISION_LOG`.
fn log(decision: &Decision) {
    use std::io::Write;
    let id = decision.rpc_id.as_deref().unwrap_or("-");
    let plain = !id.is_empty() && id.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
    let id = if plain { id.into() } else { format!("hex:{}", const_hex::encode(id)) };
    let (outcome, reason) =
        decision.denial().map_or(("allow", "-"), |denial| ("deny", denial.reason.as_str()));
    let micros = decision.elapsed.as_micros();
    let line =
        format!("tenuo_decision request_id={id} decision_us={micros} outcome={outcome} reason={reason}\n");
    // A closed stderr must not fail a decision that has its receipt.
    let _ = std::io::stderr().write_all(line.as_bytes());
}
