//! The trust policy as it is written. Each rule is checked while parsing, so its error has a line.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::num::{NonZeroU16, NonZeroU64};
use std::path::PathBuf;

use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use tenuo::PublicKey;
use url::{Host, Url};

use crate::sandbox_id::SandboxId;
use crate::{keys, mcp};

/// As a path or a tool: every one.
pub const ANY: &str = crate::warrant::ANY;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a trust policy")]
pub struct Document {
    #[serde(default = "first_version")]
    pub version: NonZeroU64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub valid_until: Option<NonZeroU64>,
    pub max_warrant_lifetime_secs: NonZeroU64,
    #[serde(default = "yes")]
    pub approval_replay_protection: bool,
    #[serde(deserialize_with = "each_sandbox_once")]
    pub sandboxes: BTreeMap<SandboxId, SandboxEntry>,
    /// Each applies to every sandbox that trusts its signer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revocations: Vec<RevocationEntry>,
}

impl Document {
    pub fn new(max_warrant_lifetime_secs: NonZeroU64) -> Self {
        Self {
            version: first_version(),
            valid_until: None,
            max_warrant_lifetime_secs,
            approval_replay_protection: true,
            sandboxes: BTreeMap::new(),
            revocations: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a sandbox's entry")]
pub struct SandboxEntry {
    #[serde(deserialize_with = "not_empty")]
    pub trusted_roots: Vec<Root>,
    #[serde(deserialize_with = "not_empty")]
    pub destinations: Vec<Destination>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub idempotent_tools: BTreeSet<Name>,
    /// Has no effect, since every tool that is not idempotent is single-use.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub single_use_tools: BTreeSet<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub forward_proof: ForwardProof,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mcp: McpOptions,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_result_bytes: Option<NonZeroU64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revocation: Option<RevocationEntry>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub path_proof: PathProof,
}

/// Whether a sandbox's calls need a proof that its other paths are closed, where there is a gate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum PathProof {
    #[default]
    Required,
    /// For a sandbox that no host can see into, such as a microVM
    Exempt,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ForwardProof {
    #[default]
    Strip,
    Preserve,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "MCP options")]
pub struct McpOptions {
    #[serde(deserialize_with = "no_tool_calls")]
    pub passthrough_methods: BTreeSet<Name>,
    pub allow_client_responses: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a revocation entry")]
pub struct RevocationEntry {
    pub signed_list_base64: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_staleness_secs: Option<NonZeroU64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clock_tolerance_secs: Option<u32>,
    /// tenuo-openshell's floor file, which is read and never written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollback_floor_path: Option<PathBuf>,
}

/// An MCP server, and the tools that may be called there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "WrittenDestination")]
pub struct Destination {
    /// In lower case, without brackets or a final dot.
    pub host: String,
    pub port: NonZeroU16,
    pub path: String,
    pub tools: BTreeSet<Name>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a destination")]
struct WrittenDestination {
    host: String,
    port: NonZeroU16,
    path: Option<String>,
    tools: BTreeSet<Name>,
}

impl Destination {
    pub fn from_url(url: &Url, tools: BTreeSet<Name>) -> Result<Self, String> {
        let port = url.port_or_known_default().and_then(NonZeroU16::new);
        let (Some(host), Some(port), "http" | "https") = (url.host_str(), port, url.scheme()) else {
            return Err("the MCP server's URL must look like https://mcp.example.com/mcp".into());
        };
        let path = if url.path() == "/*" { ANY } else { url.path() };
        WrittenDestination { host: host.into(), port, path: Some(path.into()), tools }.try_into()
    }

    pub fn matches(&self, host: &str, port: u32, path: &str) -> bool {
        u32::from(self.port.get()) == port
            && same_host(&self.host, host)
            && (self.path == ANY || self.path == path)
    }

    pub fn serves(&self, tool: &str) -> bool {
        self.tools.contains(tool) || self.tools.contains(ANY)
    }
}

impl TryFrom<WrittenDestination> for Destination {
    type Error = String;

    fn try_from(WrittenDestination { host, port, path, tools }: WrittenDestination) -> Result<Self, String> {
        let host = match (bare_host(host.trim()).parse::<std::net::Ipv6Addr>(), bare_host(host.trim())) {
            (Ok(address), _) => address.to_string(),
            // Parsing may turn an escape or a full-width sign into `*` or a final dot.
            (_, name) => Host::parse(name)
                .ok()
                .map(|parsed| bare_host(&parsed.to_string()).to_owned())
                .filter(|name| !name.is_empty() && !name.contains('*'))
                .ok_or(format!(
                    "{host:?} is not a host: write one name or address, with no scheme, port or wildcard"
                ))?,
        };
        let Some(path) = path.as_deref().map(str::trim) else {
            return Err(format!(
                "{host}:{port} has no path, so requests without a warrant would get credentials on all its \
                 paths. Add the server's path, such as \"path\": \"/mcp\", or \"path\": \"*\" to mean every \
                 path, to the destination that ends"
            ));
        };
        if path != ANY && (!path.starts_with('/') || path.contains(['*', '?', '#', ' '])) {
            return Err(format!("the path {path:?} must be one exact path that starts with '/', or \"*\""));
        }
        if tools.is_empty() || (tools.len() > 1 && tools.contains(ANY)) {
            return Err(format!("the tools of {host}:{port} must be a list of names, or \"*\" alone"));
        }
        Ok(Self { host, port, path: path.into(), tools })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = if self.path == ANY { "/*" } else { &self.path };
        write!(f, "{}:{}{path}", self.host, self.port)
    }
}

fn bare_host(host: &str) -> &str {
    host.trim_start_matches('[').trim_end_matches([']', '.'])
}

/// Whether the middleware takes the two for one host: it ignores case, brackets and a final dot.
pub fn same_host(a: &str, b: &str) -> bool {
    bare_host(a).eq_ignore_ascii_case(bare_host(b))
}

/// The name of a tool or method.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

impl std::str::FromStr for Name {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let name = name.trim();
        mcp::is_name(name)
            .then(|| Self(name.into()))
            .ok_or("a name must have 1 to 256 bytes and no control character".into())
    }
}

impl std::borrow::Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// An issuer's public key.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Root(pub PublicKey);

impl TryFrom<String> for Root {
    type Error = keys::InvalidKey;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        keys::parse_public(&text).map(Self)
    }
}

impl Serialize for Root {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&keys::to_hex(&self.0))
    }
}

fn first_version() -> NonZeroU64 {
    NonZeroU64::MIN
}

fn yes() -> bool {
    true
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn not_empty<'de, D: Deserializer<'de>, T: Deserialize<'de>>(list: D) -> Result<Vec<T>, D::Error> {
    let items = Vec::deserialize(list)?;
    if items.is_empty() {
        return Err(de::Error::custom("a sandbox needs at least one trusted root and one destination"));
    }
    Ok(items)
}

fn no_tool_calls<'de, D: Deserializer<'de>>(list: D) -> Result<BTreeSet<Name>, D::Error> {
    let methods = BTreeSet::<Name>::deserialize(list)?;
    if methods.iter().any(|method| mcp::same_ignoring_case(&method.0, mcp::TOOLS_CALL)) {
        return Err(de::Error::custom(
            "tools/call always needs a warrant; remove it from passthrough_methods",
        ));
    }
    Ok(methods)
}

fn each_sandbox_once<'de, D: Deserializer<'de>>(
    map: D,
) -> Result<BTreeMap<SandboxId, SandboxEntry>, D::Error> {
    struct Sandboxes;

    impl<'de> Visitor<'de> for Sandboxes {
        type Value = BTreeMap<SandboxId, SandboxEntry>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an object with an entry for each sandbox id")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut sandboxes = BTreeMap::new();
            while let Some(id) = map.next_key::<SandboxId>()? {
                if sandboxes.contains_key(&id) {
                    return Err(de::Error::custom(format!("sandbox {id} is listed a second time")));
                }
                let entry: SandboxEntry = map.next_value()?;
                if let Some(tool) = entry.idempotent_tools.intersection(&entry.single_use_tools).next() {
                    return Err(de::Error::custom(format!("{tool} is both idempotent and single-use")));
                }
                sandboxes.insert(id, entry);
            }
            Ok(sandboxes)
        }
    }

    map.deserialize_map(Sandboxes)
}
