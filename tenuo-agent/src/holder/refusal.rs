//! A denial as a JSON-RPC error, which an MCP client survives and an agent can act on.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const DENIED: i32 = -32001;
const APPROVAL_NEEDED: i32 = -32002;

/// The `error.data.tenuo` of a denial.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub code: String,
    #[serde(default)]
    pub message: String,
    pub source: Source,
    #[serde(flatten)]
    pub held: Option<Held>,
    /// OpenShell's own answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub openshell: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// The holder, before the call left the sandbox.
    Agent,
    /// The supervisor, or the middleware through it.
    OpenShell,
}

/// A call that waits for approval.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Held {
    pub request_hash: String,
    #[serde(default)]
    pub got: usize,
    #[serde(default)]
    pub need: u32,
}

impl Refusal {
    pub(super) fn local(code: &str, message: impl ToString) -> Self {
        Self {
            code: code.into(),
            message: message.to_string(),
            source: Source::Agent,
            held: None,
            openshell: None,
        }
    }

    pub(super) fn held(held: Held) -> Self {
        let Held { request_hash, got, need } = &held;
        let message = format!(
            "the call waits for approval ({got} of {need} so far); ask an operator to approve request \
             {request_hash}, then make the same call again"
        );
        Self { held: Some(held), ..Self::local("approval-required", message) }
    }

    /// Reads the body of a 403, if the supervisor wrote it. An MCP server's own 403 is not ours to change.
    pub(super) fn from_openshell(body: &[u8]) -> Option<Self> {
        let answer: Value = serde_json::from_slice(body).ok()?;
        let error = answer["error"].as_str()?;
        let known = ["middleware_denied", "middleware_failed", "policy_denied", "ssrf_denied"];
        if !known.contains(&error) && !answer["policy"].is_string() {
            return None;
        }
        let code = answer["reason_code"].as_str().unwrap_or(error);
        let message = advice(code).or(answer["detail"].as_str()).unwrap_or("OpenShell refused the request");
        Some(Self {
            code: code.into(),
            message: message.into(),
            source: Source::OpenShell,
            held: None,
            openshell: Some(answer.clone()),
        })
    }

    /// Whether the approvals that the refused call carried may be good for another try.
    pub(super) fn spares_approvals(&self) -> bool {
        !matches!(
            &*self.code,
            "tenuo_approval_replayed"
                | "tenuo_approval_required"
                | "tenuo_invalid_authority"
                | "tenuo_result_too_large"
                | "tenuo_result_unmeasurable"
        )
    }

    /// The JSON-RPC response, for a request whose id was written as `id`.
    pub fn response(&self, id: Option<&str>) -> Vec<u8> {
        let code = if self.held.is_some() || self.code == "tenuo_approval_required" {
            APPROVAL_NEEDED
        } else {
            DENIED
        };
        // Most clients show an agent only `message`, so it carries the code too.
        let message = format!("{}: {}", self.code, self.message);
        let error = json!({ "code": code, "message": message, "data": { "tenuo": self } });
        format!(r#"{{"jsonrpc":"2.0","id":{},"error":{error}}}"#, id.unwrap_or("null")).into_bytes()
    }
}

/// OpenShell passes on the middleware's code but not its reason, so the words are supplied here.
fn advice(code: &str) -> Option<&'static str> {
    Some(match code {
        "tenuo_missing_warrant" => "the call carried no warrant; send it through the signing proxy",
        "tenuo_invalid_request" => {
            "the middleware does not accept this method, or could not read the request"
        }
        "tenuo_destination_denied" => "the trust policy does not list this server, or this tool on it",
        "tenuo_untrusted_issuer" => "this sandbox does not trust the warrant's issuer; ask an operator",
        "tenuo_tool_denied" => "the warrant does not grant this tool",
        "tenuo_constraint_denied" => "the arguments are outside what the warrant allows",
        "tenuo_expired" => {
            "the warrant has expired or lives longer than the policy allows; ask for a new one"
        }
        "tenuo_revoked" => "the warrant, or one above it, is revoked; ask an operator for a new one",
        "tenuo_invalid_pop" | "tenuo_invalid_authority" => {
            "the proof or an approval is not valid for this call, or the sandbox's clock is wrong"
        }
        "tenuo_approval_required" => "the call needs an operator's approval",
        "tenuo_approval_replayed" => "the approval has been used; make the call again to ask for a new one",
        "tenuo_pop_replayed" => {
            "the same call was made within 30 seconds; wait that long if it must run again"
        }
        "tenuo_rate_limited" => "this sandbox is calling too fast; slow down and try again",
        "tenuo_path_unproven" => {
            "the sandbox's network is not proven closed; an operator can see why in `status`"
        }
        "tenuo_verifier_failed" => {
            "the middleware could not decide, or has no policy for this sandbox; ask an operator"
        }
        "tenuo_result_too_large" | "tenuo_result_unmeasurable" => {
            "the tool has run, but its result was withheld by the size limit; do not repeat its effect"
        }
        "middleware_failed" => {
            "the middleware did not answer, or the request is too large; the call did not run"
        }
        _ => return None,
    })
}
