//! The parts of OCSF 1.8.0 that our events use, and that we read from OpenShell's.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

pub const VERSION: &str = "1.8.0";
pub const NETWORK_ACTIVITY: u32 = 4001;
pub const HTTP_ACTIVITY: u32 = 4002;
pub const DETECTION_FINDING: u32 = 2004;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Event {
    /// Milliseconds since 1970.
    pub time: i64,
    pub class_uid: u32,
    pub class_name: String,
    pub category_uid: u32,
    pub category_name: String,
    pub activity_id: u32,
    pub activity_name: String,
    pub type_uid: u32,
    pub severity_id: u8,
    pub severity: String,
    pub action_id: Option<u8>,
    pub action: Option<String>,
    pub disposition_id: Option<u8>,
    pub disposition: Option<String>,
    pub status_id: Option<u8>,
    pub status: Option<String>,
    /// The reason code.
    pub status_detail: Option<String>,
    pub message: Option<String>,
    /// How many like events this one stands for, from `start_time` to `end_time`.
    pub count: Option<u64>,
    pub start_time: Option<i64>,
    pub end_time: Option<i64>,
    pub actor: Option<Actor>,
    pub src_endpoint: Option<Endpoint>,
    pub dst_endpoint: Option<Endpoint>,
    pub connection_info: Option<Connection>,
    pub http_request: Option<HttpRequest>,
    pub firewall_rule: Option<FirewallRule>,
    pub finding_info: Option<FindingInfo>,
    pub remediation: Option<Remediation>,
    pub is_alert: Option<bool>,
    pub device: Option<Device>,
    /// Where OpenShell names the sandbox. The schema has no such member, so ours use `device.container`.
    pub container: Option<Container>,
    pub metadata: Metadata,
    pub unmapped: Option<serde_json::Map<String, serde_json::Value>>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub uid: Option<String>,
    pub version: String,
    /// The version of our own use of the schema.
    pub log_version: Option<String>,
    /// Set as an event is read from OpenShell's logs.
    pub log_provider: Option<String>,
    pub product: Product,
    pub profiles: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Product {
    pub name: String,
    pub vendor_name: String,
    pub version: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Device {
    pub type_id: u8,
    pub hostname: String,
    pub container: Option<Container>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Container {
    /// The sandbox id.
    pub uid: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Actor {
    pub process: Process,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub pid: Option<i64>,
    pub name: Option<String>,
    pub file: Option<File>,
    pub user: Option<User>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct File {
    pub type_id: u8,
    pub name: String,
    pub path: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct User {
    pub uid: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Endpoint {
    pub uid: Option<String>,
    pub domain: Option<String>,
    pub ip: Option<IpAddr>,
    pub port: Option<u16>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Connection {
    pub direction_id: u8,
    pub protocol_num: Option<i32>,
    pub protocol_name: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HttpRequest {
    pub uid: Option<String>,
    pub http_method: Option<String>,
    pub url: Option<Url>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Url {
    pub scheme: Option<String>,
    pub hostname: Option<String>,
    pub port: Option<u16>,
    pub path: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FirewallRule {
    pub name: String,
    /// The engine that decided.
    pub r#type: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FindingInfo {
    pub uid: String,
    pub title: String,
    pub desc: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Remediation {
    pub desc: String,
}
