//! An endpoint of a network rule: where it leads, and how its requests are inspected.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::{Section, keywords, or_empty};
use crate::openshell::glob::HostGlob;

/// An empty string or a zero means that the key is absent, as it does to OpenShell.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Endpoint {
    /// Without a host, `allowed_ips` admits every name that resolves into it.
    #[serde(deserialize_with = "optional_host")]
    pub host: Option<HostGlob>,
    port: u16,
    ports: Vec<u16>,
    pub path: String,
    #[serde(deserialize_with = "networks")]
    pub allowed_ips: Vec<IpNet>,

    pub protocol: Protocol,
    pub tls: Tls,
    pub enforcement: Enforcement,
    pub access: Access,
    #[serde(deserialize_with = "or_empty")]
    pub rules: Vec<Section<AllowRule>>,
    #[serde(deserialize_with = "or_empty")]
    pub deny_rules: Vec<Section<RequestMatch>>,
    pub allow_encoded_slash: bool,

    pub credential_binding: Option<Section<CredentialBinding>>,
    pub request_body_credential_rewrite: bool,
    pub websocket_credential_rewrite: bool,
    pub allow_uninspected_credentials: bool,
    pub credential_signing: String,
    pub signing_service: String,
    pub signing_region: String,

    pub mcp: Option<Section<McpOptions>>,
    pub json_rpc: Option<Section<JsonRpcOptions>>,
    pub graphql_max_body_bytes: u32,
    pub persisted_queries: String,
    pub graphql_persisted_queries: BTreeMap<String, Value>,
}

impl Endpoint {
    /// `ports`, or else `port`.
    pub fn ports(&self) -> &[u16] {
        if self.ports.is_empty() && self.port != 0 { std::slice::from_ref(&self.port) } else { &self.ports }
    }

    /// Whether a connection to this name and port matches, before the name is resolved.
    pub fn admits(&self, host: &str, port: u16) -> bool {
        self.ports().contains(&port)
            && self.host.as_ref().map_or(!self.allowed_ips.is_empty(), |pattern| pattern.matches(host))
    }
}

keywords! {
    /// How requests are parsed. OpenShell takes this one word in any letter case.
    Protocol(to_ascii_lowercase) {
        None = "", Tcp = "tcp", Rest = "rest", Mcp = "mcp", JsonRpc = "json-rpc", Graphql = "graphql",
        Websocket = "websocket", Sql = "sql",
    }
    /// `terminate` and `passthrough` are old words for the default.
    Tls(to_owned) { Terminate = "" | "terminate" | "passthrough", Skip = "skip", }
    Enforcement(to_owned) { Audit = "" | "audit", Enforce = "enforce", }
    Access(to_owned) { None = "", ReadOnly = "read-only", ReadWrite = "read-write", Full = "full", }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct AllowRule {
    pub allow: Section<RequestMatch>,
}

/// What an allow or a deny rule matches. Each protocol reads some of the fields.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct RequestMatch {
    /// The HTTP method under `rest`, and the JSON-RPC method under `mcp` and `json-rpc`.
    pub method: String,
    pub path: String,
    pub query: BTreeMap<String, Matcher>,
    pub tool: Option<Matcher>,
    pub params: BTreeMap<String, ParamMatcher>,
    pub command: String,
    pub operation_type: String,
    pub operation_name: String,
    pub fields: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "a pattern in quotes, or `any:` with a list of them")]
pub enum Matcher {
    Glob(String),
    Any { any: Vec<String> },
}

impl Matcher {
    /// The patterns, of which one must match.
    pub fn globs(&self) -> &[String] {
        match self {
            Self::Glob(glob) => std::slice::from_ref(glob),
            Self::Any { any } => any,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "a pattern in quotes, `any:` with a list of them, or a mapping of those")]
pub enum ParamMatcher {
    Value(Matcher),
    Object(BTreeMap<String, ParamMatcher>),
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct CredentialBinding {
    pub provider: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct McpOptions {
    pub versions: Option<Vec<String>>,
    pub max_body_bytes: u32,
    pub strict_tool_names: Option<bool>,
    pub allow_all_known_mcp_methods: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct JsonRpcOptions {
    pub max_body_bytes: u32,
}

fn optional_host<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<HostGlob>, D::Error> {
    let host = Option::<String>::deserialize(deserializer)?.filter(|host| !host.is_empty());
    host.map(|host| host.parse()).transpose().map_err(serde::de::Error::custom)
}

fn networks<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpNet>, D::Error> {
    let network = |text: &String| {
        let parsed = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        parsed.map_err(|_| serde::de::Error::custom(format!("{text:?} is not an IP address or CIDR range")))
    };
    Vec::<String>::deserialize(deserializer)?.iter().map(network).collect()
}
