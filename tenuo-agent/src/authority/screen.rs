//! Everything about a request that can be judged without a warrant.

use super::policy::SandboxEntry;
use super::{Decision, Denial, Reason, Request};
use crate::mcp::{self, Message, ToolCall};

/// The largest body that is read, in bytes.
pub const MAX_BODY_BYTES: usize = 256 * 1024;

/// Methods that set up a session, list what a server offers or steer a call that was already allowed.
const FREE_METHODS: &[&str] = &[
    "initialize",
    "notifications/cancelled",
    "notifications/initialized",
    "notifications/progress",
    "notifications/roots/list_changed",
    "ping",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "server/discover",
    "subscriptions/listen",
    "tools/list",
];

/// Gives the tool call that needs a warrant, or `None` for a request that may pass without one.
pub fn screen<'a>(
    sandbox: &SandboxEntry,
    request: &Request<'a>,
    record: &mut Decision,
) -> Result<Option<ToolCall<'a>>, Denial> {
    // The body is read first, so that the record names the tool even if the destination is wrong.
    let message = read(request, record);
    let mut destinations = sandbox
        .destinations
        .iter()
        .filter(|it| it.matches(request.host, request.port, request.path))
        .peekable();
    let elsewhere = |detail| Denial::new(Reason::DestinationDenied, "destination-denied", detail);
    if destinations.peek().is_none() {
        return Err(elsewhere("the policy does not list this host, port and path for the sandbox"));
    }
    match message? {
        None => Ok(None),
        Some(Message::ToolCall(call)) if call.id.is_none() => Err(Denial::invalid("a tool call needs an id")),
        Some(Message::ToolCall(call)) if destinations.any(|it| it.serves(&call.name)) => Ok(Some(call)),
        Some(Message::ToolCall(_)) => {
            Err(elsewhere("the policy does not list this tool at this destination"))
        }
        Some(Message::Other { method, .. })
            if FREE_METHODS.contains(&&*method) || sandbox.mcp.passthrough_methods.contains(&*method) =>
        {
            Ok(None)
        }
        Some(Message::Other { .. }) => {
            Err(Denial::invalid("this method is not in the sandbox's mcp.passthrough_methods"))
        }
        Some(Message::Response { .. }) if sandbox.mcp.allow_client_responses => Ok(None),
        Some(Message::Response { .. }) => Err(Denial::invalid("responses need mcp.allow_client_responses")),
    }
}

/// The request's message, or `None` if it only opens an event stream or ends a session.
fn read<'a>(request: &Request<'a>, record: &mut Decision) -> Result<Option<Message<'a>>, Denial> {
    if let Some(detail) =
        request.refusal.or_else(|| request.headers.iter().find_map(|(name, value)| fault(name, value)))
    {
        return Err(Denial::invalid(detail));
    }
    match request.method {
        "GET" | "DELETE" if request.body.is_empty() => return Ok(None),
        "POST" if request.body.len() <= MAX_BODY_BYTES => {}
        "POST" => return Err(Denial::invalid("the body is larger than 256 KiB")),
        _ => return Err(Denial::invalid("only POST, and GET or DELETE without a body, are accepted")),
    }
    let message = Message::parse(request.body)?;
    record.rpc_id = message.id().map(|id| id.as_text().into());
    (record.method, record.tool) = match &message {
        Message::ToolCall(call) => (Some(mcp::TOOLS_CALL.into()), Some(call.name.to_string())),
        Message::Other { method, .. } => (Some(method.to_string()), None),
        Message::Response { .. } => (None, None),
    };
    request.headers.iter().try_for_each(|(name, value)| message.check_header(name, value))?;
    Ok(Some(message))
}

/// Why a header would make the server read something other than the JSON that is checked here.
fn fault(name: &str, value: &str) -> Option<&'static str> {
    let is = |text: &str, expected: &str| text.trim().eq_ignore_ascii_case(expected);
    if is(name, "upgrade") || is(name, "sec-websocket-key") || is(name, "sec-websocket-version") {
        return Some(super::NO_WEBSOCKETS);
    }
    if is(name, "content-encoding") && !is(value, "identity") {
        return Some("compressed bodies are not accepted");
    }
    if is(name, "content-type") {
        let mut parts = value.split(';');
        let json = parts.next().is_some_and(|media| is(media, "application/json"));
        let mut charsets =
            parts.filter_map(|part| part.split_once('=')).filter(|(key, _)| is(key, "charset"));
        if !json || !charsets.all(|(_, it)| is(it.trim().trim_matches('"'), "utf-8") || is(it, "utf8")) {
            return Some("the content type must be application/json, in UTF-8");
        }
    }
    None
}
