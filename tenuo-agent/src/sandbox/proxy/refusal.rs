//! Why the proxy did not pass something on, in the bodies that OpenShell answers with.

use std::fmt::Display;

use http::{HeaderValue, Response, StatusCode, header};
use serde_json::{Value, json};

use super::session::Attempt;
use super::{Body, exchange};

#[derive(Debug)]
pub enum Refusal {
    /// The request cannot be read in only one way.
    Malformed(String),
    TooLarge {
        limit: usize,
    },
    /// A body that must be read whole did not arrive in time.
    TooSlow,
    /// No rule lets this caller reach this host and port.
    Connection(String),
    /// The name resolves to an address that is not allowed.
    Address(String),
    Unreachable(String),
    /// The endpoint's rules do not allow the request.
    Request(String),
    /// A placeholder is on its way to an endpoint that its credential is not bound to.
    Credential,
    /// A credential of this provider would be sent without TLS.
    Cleartext(String),
    MiddlewareDenied {
        entry: String,
        reason_code: String,
    },
    MiddlewareFailed(String),
}

impl Refusal {
    pub fn malformed(reason: impl Display) -> Self {
        Self::Malformed(reason.to_string())
    }

    pub fn code(&self) -> &'static str {
        match self {
            Self::Malformed(_) => "bad_request",
            Self::TooLarge { .. } => "body_too_large",
            Self::TooSlow => "request_timeout",
            Self::Connection(_) | Self::Request(_) => "policy_denied",
            Self::Address(_) => "ssrf_denied",
            Self::Unreachable(_) => "upstream_unreachable",
            Self::Credential | Self::Cleartext(_) => "credential_endpoint_mismatch",
            Self::MiddlewareDenied { .. } => "middleware_denied",
            Self::MiddlewareFailed(_) => "middleware_failed",
        }
    }

    /// For the log, which may say more than the workload is told.
    pub fn reason(&self) -> String {
        match self {
            Self::Malformed(reason)
            | Self::Connection(reason)
            | Self::Address(reason)
            | Self::Unreachable(reason)
            | Self::Request(reason)
            | Self::MiddlewareFailed(reason) => reason.clone(),
            Self::TooLarge { limit } => format!("the body is larger than mcp.max_body_bytes, {limit}"),
            Self::TooSlow => format!("the body did not arrive within {} seconds", super::PATIENCE.as_secs()),
            Self::Credential => "credential is not authorized for this request endpoint".into(),
            Self::Cleartext(provider) => format!(
                "a credential is sent only over TLS; use https://, or start with `--allow-http-credential {provider}`"
            ),
            Self::MiddlewareDenied { entry, reason_code } => {
                format!("middleware {entry} denied it: {reason_code}")
            }
        }
    }

    pub(super) fn response(&self, attempt: &Attempt) -> Response<Body> {
        let mut body = self.details(attempt);
        body["error"] = self.code().into();
        let mut response = Response::new(exchange::whole(body.to_string().into()));
        *response.status_mut() = match self {
            Self::Malformed(_) => StatusCode::BAD_REQUEST,
            Self::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooSlow => StatusCode::REQUEST_TIMEOUT,
            Self::Unreachable(_) => StatusCode::BAD_GATEWAY,
            _ => StatusCode::FORBIDDEN,
        };
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        if let Some(rule) = attempt.rule.as_ref().and_then(|rule| rule.parse().ok()) {
            headers.insert("x-openshell-policy", rule);
        }
        response
    }

    fn details(&self, attempt: &Attempt) -> Value {
        let Attempt { method, path, host, port, binary, rule, .. } = attempt;
        let request = json!({"layer": "l7", "method": method.as_str(), "path": path, "host": host, "port": port, "binary": binary});
        let about_request = |more: Value| {
            let members =
                [request.clone(), more].into_iter().filter_map(|object| object.as_object().cloned());
            Value::Object(members.flatten().collect())
        };
        let asked = format!("{method} {host}:{port}{path}");
        match self {
            Self::Connection(reason) => {
                json!({"detail": format!("{asked} not permitted by policy"), "reason": reason})
            }
            Self::Address(_) => json!({"detail": format!("{asked} blocked: internal address")}),
            Self::Request(reason) => about_request(json!({
                "policy": rule,
                "rule": format!("{method} {path}"),
                "detail": reason,
                "protocol": "rest",
                "rule_missing": about_request(json!({"type": "rest_allow"})),
            })),
            Self::MiddlewareDenied { entry, reason_code } => about_request(json!({
                "policy": rule,
                "detail": "Request rejected by configured middleware",
                "middleware": entry,
                "reason_code": reason_code,
            })),
            Self::MiddlewareFailed(_) => about_request(json!({
                "policy": rule,
                "detail": "Request could not be processed by configured middleware",
            })),
            _ => json!({"detail": self.reason()}),
        }
    }
}
