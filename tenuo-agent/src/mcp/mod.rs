//! Reads one MCP message strictly, and moves `_meta.tenuo` in or out without touching other bytes.
//!
//! The bytes that were checked are the bytes that are forwarded, so whatever two JSON parsers might
//! read differently is refused.

mod call;
mod json;
mod number;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};

pub use call::{Arguments, Envelope, ToolCall};
use json::Object;
pub use json::{folded, same_ignoring_case};

pub const TOOLS_CALL: &str = "tools/call";

/// The longest method, tool name or JSON-RPC id, in bytes.
pub const MAX_NAME_LEN: usize = 256;

/// One JSON-RPC message from an MCP client.
#[derive(Debug)]
pub enum Message<'a> {
    ToolCall(ToolCall<'a>),
    /// Any other request or notification.
    Other {
        id: Option<Id<'a>>,
        method: Cow<'a, str>,
        subject: Option<Cow<'a, str>>,
    },
    /// The answer to a server's request.
    Response {
        id: Option<Id<'a>>,
    },
}

/// Why a message is refused. No variant holds text from the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("the body is not one JSON value in UTF-8, nested at most 128 deep")]
    NotJson,
    #[error("batches are not accepted; send one message in each request")]
    Batch,
    #[error("an object has the same key twice")]
    DuplicateKey,
    #[error("a member could be mistaken for `{0}` by a server that ignores letter case")]
    Lookalike(&'static str),
    #[error("`{0}` must be {1}")]
    Member(&'static str, &'static str),
    #[error("a number has more digits than its proof can cover; send it as a string")]
    ImpreciseNumber,
    #[error(
        "the arguments pass a limit of Tenuo's proofs: 64 KiB of strings, 256 items in a list, \
         4096 values or 8 levels"
    )]
    ArgumentsTooLarge,
    #[error("the {0} header does not agree with the body")]
    Header(&'static str),
}

impl<'a> Message<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, Malformed> {
        let text = str::from_utf8(body).map_err(|_| Malformed::NotJson)?;
        json::check(text)?;
        if text.trim_start().starts_with('[') {
            return Err(Malformed::Batch);
        }
        let message = Object::parse(text.trim()).ok_or(Malformed::Member("the body", "an object"))?;
        message.refuse_lookalikes(&["id", "method", "params"])?;
        if message.get("jsonrpc").and_then(json::string).as_deref() != Some("2.0") {
            return Err(Malformed::Member("jsonrpc", "\"2.0\""));
        }
        let id = message.present("id").map(Id::parse).transpose()?;
        let answers = message.get("result").or(message.get("error")).is_some();
        let method = match (message.get("method"), answers) {
            (None, true) => return Ok(Self::Response { id }),
            (Some(_), true) => return Err(Malformed::Member("method", "absent from a response")),
            (method, false) => name("method", method)?,
        };
        let not_an_object = Malformed::Member("params", "an object");
        let params =
            message.present("params").map(|raw| Object::parse(raw).ok_or(not_an_object)).transpose()?;
        if method == TOOLS_CALL {
            return ToolCall::new(text, id, params.ok_or(not_an_object)?).map(Self::ToolCall);
        }
        let key = match method.split_once('/') {
            Some(("resources", _)) => "uri",
            Some(("tasks", _)) => "taskId",
            _ => "name",
        };
        let subject = params.and_then(|params| json::string(params.get(key)?));
        Ok(Self::Other { id, method, subject })
    }

    pub fn id(&self) -> Option<Id<'a>> {
        match self {
            Self::ToolCall(call) => call.id,
            Self::Other { id, .. } | Self::Response { id } => *id,
        }
    }

    /// Checks an HTTP header that repeats part of the body, since a gateway may route by it.
    /// Other headers pass.
    pub fn check_header(&self, name: &str, value: &str) -> Result<(), Malformed> {
        let (method, subject) = match self {
            Self::ToolCall(call) => (Some(TOOLS_CALL), Some(&*call.name)),
            Self::Other { method, subject, .. } => (Some(&**method), subject.as_deref()),
            Self::Response { .. } => (None, None),
        };
        if name.eq_ignore_ascii_case("mcp-method") && method != Some(value) {
            return Err(Malformed::Header("Mcp-Method"));
        }
        if name.eq_ignore_ascii_case("mcp-name") && !subject.is_some_and(|it| header_says(value, it)) {
            return Err(Malformed::Header("Mcp-Name"));
        }
        Ok(())
    }
}

/// A JSON-RPC id: a string or a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id<'a>(&'a str);

impl<'a> Id<'a> {
    fn parse(raw: &'a str) -> Result<Self, Malformed> {
        let valid = raw.len() <= MAX_NAME_LEN && raw.starts_with(|c| matches!(c, '"' | '-' | '0'..='9'));
        valid.then_some(Self(raw)).ok_or(Malformed::Member("id", "a number or a string of at most 256 bytes"))
    }

    /// The id as it was written, to be repeated in an answer.
    pub fn as_json(self) -> &'a str {
        self.0
    }

    /// The string's value, or the number's digits.
    pub fn as_text(self) -> Cow<'a, str> {
        json::string(self.0).unwrap_or(Cow::Borrowed(self.0))
    }
}

/// Whether a method or a tool may be called so.
pub fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_LEN).contains(&name.len()) && !name.contains(char::is_control)
}

fn name<'a>(member: &'static str, raw: Option<&'a str>) -> Result<Cow<'a, str>, Malformed> {
    raw.and_then(json::string)
        .filter(|name| is_name(name))
        .ok_or(Malformed::Member(member, "a string of 1 to 256 bytes without control characters"))
}

/// MCP writes a value that a header cannot hold as `=?base64?…?=`.
fn header_says(header: &str, value: &str) -> bool {
    match header.strip_circumfix("=?base64?", "?=") {
        Some(encoded) => BASE64_STANDARD.decode(encoded).is_ok_and(|bytes| bytes == value.as_bytes()),
        None => header == value,
    }
}
