//! How a call ended, and who decided.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::holder::Refusal;
use crate::holder::refusal::Source;
use crate::holder::relay::UNREACHABLE;
use crate::text::Printable;

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub outcome: Outcome,
    pub tool: String,
    /// Who denied or held the call.
    pub by: Option<Decider>,
    pub code: Option<String>,
    /// The tool's text, or the reason.
    pub message: String,
    /// What to approve, for a held call.
    pub request_hash: Option<String>,
    /// The JSON-RPC response, as an MCP client would get it. It stays text, since a sandbox can fill it.
    pub response: Option<Box<RawValue>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Allowed,
    Denied,
    Held,
    /// The call reached the server, which answered with an error.
    Failed,
    /// No answer came.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decider {
    Holder,
    Middleware,
    OpenShell,
}

impl Report {
    pub(super) fn new(tool: &str, answer: Result<Value, String>) -> Self {
        let plain = |outcome, message| Self {
            outcome,
            tool: tool.into(),
            by: None,
            code: None,
            message,
            request_hash: None,
            response: answer.as_ref().ok().and_then(|it| to_raw_value(it).ok()),
        };
        let response = match &answer {
            Ok(response) => response,
            Err(message) => return plain(Outcome::Unknown, message.clone()),
        };
        if let Some(result) = response.get("result") {
            return plain(
                if result["isError"] == true { Outcome::Failed } else { Outcome::Allowed },
                text(result),
            );
        }
        let error = &response["error"];
        let Ok(Refusal { code, message, source, held, .. }) = Refusal::deserialize(&error["data"]["tenuo"])
        else {
            return plain(Outcome::Failed, error["message"].as_str().unwrap_or_default().into());
        };
        let by = match source {
            Source::Agent if code == UNREACHABLE => return plain(Outcome::Unknown, message),
            Source::Agent => Decider::Holder,
            Source::OpenShell if code.starts_with("tenuo_") => Decider::Middleware,
            Source::OpenShell => Decider::OpenShell,
        };
        let outcome = if held.is_some() { Outcome::Held } else { Outcome::Denied };
        Self {
            by: Some(by),
            code: Some(code),
            request_hash: held.map(|it| it.request_hash),
            ..plain(outcome, message)
        }
    }
}

fn text(result: &Value) -> String {
    let parts = result["content"].as_array().into_iter().flatten().filter_map(|part| part["text"].as_str());
    Some(parts.collect::<Vec<_>>().join("\n"))
        .filter(|text| !text.is_empty())
        .unwrap_or_else(|| result.to_string())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:8} {}", format!("{:?}", self.outcome).to_lowercase(), Printable(&self.tool))?;
        if let (Outcome::Denied, Some(by), Some(code)) = (self.outcome, self.by, &self.code) {
            let by = match by {
                Decider::Holder => "the local check",
                Decider::Middleware => "the middleware",
                Decider::OpenShell => "the supervisor",
            };
            write!(f, " by {by} ({})", Printable(code))?;
        }
        let mut lines = self.message.lines().map(Printable);
        write!(f, ": {}", lines.next().unwrap_or(Printable("")))?;
        lines.try_for_each(|line| write!(f, "\n         {line}"))
    }
}
