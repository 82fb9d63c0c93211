//! Decides one HTTP request on a connection that was admitted.

use http::{HeaderMap, Method, header};

use super::route::{Route, allows_known_methods};
use super::{Admission, Target};
use crate::mcp::{Message, TOOLS_CALL};
use crate::openshell::policy::{Enforcement, Protocol};

const DEFAULT_MCP_BODY_BYTES: usize = 65536;

/// How a request to one path is inspected.
#[derive(Debug)]
pub struct Inspection<'a> {
    /// The endpoints that cover the path. Empty if none has a protocol, and all requests pass.
    routes: Vec<&'a Route>,
    /// The most specific of them. Where they tie, the strictest setting holds.
    deciding: Vec<&'a Route>,
}

/// What an MCP request asks for.
#[derive(Debug)]
pub enum McpBody {
    Call {
        method: String,
        tool: Option<String>,
    },
    /// An answer to the server, or the GET that opens its event stream. No rule applies.
    Passive,
}

impl<'a> Admission<'a> {
    /// The error is the reason for a denial, which holds under `enforcement: audit` too.
    pub fn inspect(&self, target: &Target) -> Result<Inspection<'a>, String> {
        let inspected = self.routes.iter().filter(|route| route.endpoint.protocol != Protocol::None);
        let routes: Vec<_> = inspected.filter(|route| route.covers(target.path())).copied().collect();
        if routes.is_empty() && !self.allows_opaque() {
            return Err("no L7 endpoint path matched request".into());
        }
        let most = routes.iter().map(|route| route.specificity()).max();
        let deciding: Vec<_> =
            routes.iter().filter(|route| Some(route.specificity()) == most).copied().collect();
        let takes_slash =
            !deciding.is_empty() && deciding.iter().all(|route| route.endpoint.allow_encoded_slash);
        if target.has_encoded_slash() && !takes_slash {
            return Err(
                "request-target contains an encoded '/' (%2F), which needs `protocol` and `allow_encoded_slash`".into()
            );
        }
        Ok(Inspection { routes, deciding })
    }
}

impl Inspection<'_> {
    pub fn is_enforced(&self) -> bool {
        self.deciding.iter().any(|route| route.endpoint.enforcement == Enforcement::Enforce)
    }

    /// For an MCP endpoint, the largest body that it takes.
    pub fn mcp_limit(&self) -> Option<usize> {
        let limit = |route: &Route| match route.endpoint.mcp.as_ref().map_or(0, |mcp| mcp.max_body_bytes) {
            0 => DEFAULT_MCP_BODY_BYTES,
            bytes => bytes as usize,
        };
        self.mcp_routes().map(limit).min()
    }

    /// Reads an MCP request. The error is the reason for a denial, which holds under audit too.
    pub fn read_mcp(&self, method: &Method, headers: &HeaderMap, body: &[u8]) -> Result<McpBody, String> {
        let accepts = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
        let wants_events =
            accepts.into_iter().any(|value| value.to_ascii_lowercase().contains("text/event-stream"));
        match *method {
            Method::GET if body.is_empty() && wants_events => return Ok(McpBody::Passive),
            Method::POST if !headers.contains_key(header::CONTENT_ENCODING) => {}
            _ => {
                return Err(
                    "an MCP endpoint takes an uncompressed POST, or a GET for its event stream".into()
                );
            }
        }
        let rejected = |error| format!("JSON-RPC request rejected: {error}");
        let message = Message::parse(body).map_err(rejected)?;
        for (name, value) in headers {
            message.check_header(name.as_str(), value.to_str().unwrap_or_default()).map_err(rejected)?;
        }
        Ok(match message {
            Message::ToolCall(call) if self.has_strict_tool_names() && !is_plain_tool_name(&call.name) => {
                return Err("a tool's name must match ^[A-Za-z0-9_.-]{1,128}$".into());
            }
            Message::ToolCall(call) => {
                McpBody::Call { method: TOOLS_CALL.into(), tool: Some(call.name.into()) }
            }
            Message::Other { method, .. } => McpBody::Call { method: method.into(), tool: None },
            Message::Response { .. } => McpBody::Passive,
        })
    }

    /// Applies the allow and deny rules. The error is the reason, which under audit is only recorded.
    pub fn judge(&self, method: &Method, target: &Target, mcp: Option<&McpBody>) -> Result<(), String> {
        let method = method.as_str();
        let denies = |route: &&Route| {
            route.deny.iter().any(|case| match mcp {
                Some(McpBody::Call { method, tool }) if case.matches_mcp(method, tool.as_deref()) => true,
                _ => case.matches_rest(method, target, false),
            })
        };
        let allows = |route: &&Route| match mcp {
            None => route.allow.iter().any(|case| case.matches_rest(method, target, true)),
            Some(McpBody::Passive) => true,
            Some(McpBody::Call { method, tool }) if allows_known_methods(&route.endpoint) => {
                let mut narrowing = route.allow.iter().filter(|case| case.names_tools()).peekable();
                tool.is_none()
                    || narrowing.peek().is_none()
                    || narrowing.any(|case| case.matches_mcp(method, tool.as_deref()))
            }
            Some(McpBody::Call { method, tool }) => {
                route.allow.iter().any(|case| case.matches_mcp(method, tool.as_deref()))
            }
        };
        let request = || match mcp {
            Some(McpBody::Call { method, tool: Some(tool) }) => format!("{method} {tool}"),
            Some(McpBody::Call { method, tool: None }) => method.clone(),
            _ => format!("{method} {}", target.path()),
        };
        if self.routes.iter().any(denies) {
            Err(format!("{} blocked by deny rule", request()))
        } else if self.routes.is_empty() || self.routes.iter().any(allows) {
            Ok(())
        } else {
            Err(format!("{} not permitted by policy", request()))
        }
    }

    fn has_strict_tool_names(&self) -> bool {
        self.mcp_routes()
            .any(|route| route.endpoint.mcp.as_ref().is_none_or(|mcp| mcp.strict_tool_names != Some(false)))
    }

    fn mcp_routes(&self) -> impl Iterator<Item = &Route> {
        self.deciding.iter().copied().filter(|route| route.endpoint.protocol == Protocol::Mcp)
    }
}

fn is_plain_tool_name(name: &str) -> bool {
    (1..=128).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}
