//! Makes events.

use std::net::IpAddr;
use std::path::Path;
use std::sync::LazyLock;

pub use super::ocsf::Event;
use super::ocsf::{
    self, Actor, Container, Device, Endpoint, File, FirewallRule, Metadata, Process, Product, User,
};
use crate::sandbox_id::SandboxId;

pub const OPENSHELL: &str = "openshell";
pub static HOSTNAME: LazyLock<String> =
    LazyLock::new(|| nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into());
const PRODUCT: &str = "tenuo-agent";
pub const FORMAT: &str = "1";
/// The most characters that are kept of any text that a sandbox chose.
const MAX_TEXT: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    Allowed,
    Denied,
    /// It broke a rule, and was let through because that rule only audits.
    Audited,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Informational = 1,
    Medium = 3,
    High = 4,
}

/// What a sandbox tried.
#[derive(Clone, Copy, Debug)]
pub enum Activity<'a> {
    /// A connection or a packet.
    Network,
    /// A request. Its path carries no query, which may hold secrets.
    Http { method: &'a str, scheme: &'a str, path: &'a str },
}

/// Something that an operator should look into.
#[derive(Clone, Debug)]
pub struct Finding {
    /// The same for every finding of its kind.
    pub code: &'static str,
    pub severity: Severity,
    pub title: String,
    pub remedy: String,
}

impl Event {
    /// An attempt, and what `engine` (`ebpf`, `proxy` or `warrant`) made of it.
    pub fn new(sandbox: Option<&SandboxId>, activity: Activity, outcome: Outcome, engine: &str) -> Self {
        let mut event = match activity {
            Activity::Network => Self::base(sandbox, ocsf::NETWORK_ACTIVITY, "Network Activity", 1, "Open"),
            Activity::Http { method, scheme, path } => {
                const METHODS: [&str; 9] =
                    ["Connect", "Delete", "Get", "Head", "Options", "Post", "Put", "Trace", "Patch"];
                let known = METHODS.iter().zip(1..).find(|(name, _)| name.to_ascii_uppercase() == method);
                let (name, id) = known.map_or((cut(method), 99), |(name, id)| (name.to_string(), id));
                let url = ocsf::Url { scheme: Some(cut(scheme)), path: cut(path), ..Default::default() };
                let request = ocsf::HttpRequest {
                    uid: None,
                    http_method: known.map(|_| method.into()),
                    url: Some(url),
                };
                let base = Self::base(sandbox, ocsf::HTTP_ACTIVITY, "HTTP Activity", id, &name);
                Self { http_request: Some(request), ..base }
            }
        };
        let (action, disposition, status, severity) = match outcome {
            Outcome::Allowed => ((1, "Allowed"), (1, "Allowed"), (1, "Success"), Severity::Informational),
            Outcome::Denied => ((2, "Denied"), (2, "Blocked"), (2, "Failure"), Severity::Medium),
            Outcome::Audited => ((3, "Observed"), (17, "Logged"), (1, "Success"), Severity::Medium),
        };
        let split = |(id, name): (u8, &str)| (Some(id), Some(name.to_owned()));
        (event.action_id, event.action) = split(action);
        (event.disposition_id, event.disposition) = split(disposition);
        (event.status_id, event.status) = split(status);
        event.firewall_rule = Some(FirewallRule { name: "-".into(), r#type: engine.into() });
        let source = sandbox.map_or("unknown", SandboxId::as_str);
        event.src_endpoint = Some(Endpoint { uid: Some(source.into()), ..Endpoint::default() });
        event.with_severity(severity)
    }

    /// A finding about one sandbox, or about the host.
    pub fn finding(sandbox: Option<&SandboxId>, finding: Finding) -> Self {
        let base = Self::base(sandbox, ocsf::DETECTION_FINDING, "Detection Finding", 1, "Create");
        let uid = base.metadata.uid.clone().unwrap_or_default();
        Self {
            finding_info: Some(ocsf::FindingInfo { uid, title: cut(&finding.title), desc: None }),
            remediation: Some(ocsf::Remediation { desc: finding.remedy }),
            is_alert: Some(finding.severity == Severity::High),
            status_detail: Some(finding.code.into()),
            ..base.with_severity(finding.severity)
        }
    }

    /// Sets the destination, by name or by address.
    pub fn to(mut self, host: &str, port: Option<u16>) -> Self {
        let ip = host.trim_matches(['[', ']']).parse::<IpAddr>().ok();
        self.dst_endpoint = Some(Endpoint { uid: None, domain: ip.is_none().then(|| cut(host)), ip, port });
        self
    }

    /// Sets the process that made the attempt.
    pub fn by(mut self, pid: u32, uid: Option<u32>, executable: &str) -> Self {
        const REGULAR_FILE: u8 = 1;
        let name = cut(&Path::new(executable).file_name().unwrap_or_default().to_string_lossy());
        let process = Process {
            pid: Some(pid.into()),
            name: Some(name.clone()),
            file: Some(File { type_id: REGULAR_FILE, name, path: cut(executable) }),
            user: uid.map(|uid| User { uid: uid.to_string() }),
        };
        self.actor = Some(Actor { process });
        self
    }

    /// Names the policy rule that decided.
    pub fn under(mut self, rule: &str) -> Self {
        self.firewall_rule.get_or_insert_default().name = cut(rule);
        self
    }

    /// Sets the reason code.
    pub fn because(self, code: &str) -> Self {
        Self { status_detail: Some(cut(code)), ..self }
    }

    pub fn with_message(self, message: &str) -> Self {
        Self { message: Some(cut(message)), ..self }
    }

    /// Adds a fact that OCSF has no member for.
    pub fn with(mut self, key: &str, value: &str) -> Self {
        self.unmapped.get_or_insert_default().insert(key.into(), cut(value).into());
        self
    }

    /// The sandbox's id, in our events and in OpenShell's.
    pub fn sandbox(&self) -> Option<&str> {
        let ours = self.device.as_ref().and_then(|device| device.container.as_ref());
        ours.or(self.container.as_ref()).map(|container| container.uid.as_str())
    }

    pub fn outcome(&self) -> Option<Outcome> {
        Some(match self.action_id? {
            1 => Outcome::Allowed,
            2 => Outcome::Denied,
            3 => Outcome::Audited,
            _ => return None,
        })
    }

    /// How many like events this one stands for.
    pub fn occurrences(&self) -> u64 {
        self.count.unwrap_or(1)
    }

    /// Whether it was read from OpenShell's logs.
    pub fn is_imported(&self) -> bool {
        self.metadata.log_provider.as_deref() == Some(OPENSHELL)
    }

    /// Whether it is about a connection, a packet or a request.
    pub fn is_traffic(&self) -> bool {
        matches!(self.class_uid, ocsf::NETWORK_ACTIVITY | ocsf::HTTP_ACTIVITY)
    }

    pub fn engine(&self) -> Option<&str> {
        self.firewall_rule.as_ref().map(|rule| rule.r#type.as_str())
    }

    /// The reason code. OpenShell explains some denials only in their message.
    pub fn reason(&self) -> Option<&str> {
        let message = self.message.as_deref().filter(|_| self.outcome() == Some(Outcome::Denied));
        self.status_detail.as_deref().or(message)
    }

    /// What [`Self::with`] added.
    pub fn fact(&self, key: &str) -> Option<&str> {
        self.unmapped.as_ref()?.get(key)?.as_str()
    }

    fn with_severity(self, severity: Severity) -> Self {
        Self { severity_id: severity as u8, severity: format!("{severity:?}"), ..self }
    }

    fn base(
        sandbox: Option<&SandboxId>,
        class: u32,
        class_name: &str,
        activity: u32,
        activity_name: &str,
    ) -> Self {
        const SERVER: u8 = 1;
        let container = sandbox.map(|id| Container { uid: id.to_string() });
        Self {
            time: chrono::Utc::now().timestamp_millis(),
            class_uid: class,
            class_name: class_name.into(),
            category_uid: class / 1000,
            category_name: if class == ocsf::DETECTION_FINDING { "Findings" } else { "Network Activity" }
                .into(),
            activity_id: activity,
            activity_name: activity_name.into(),
            type_uid: class * 100 + activity,
            device: Some(Device { type_id: SERVER, hostname: HOSTNAME.clone(), container }),
            metadata: Metadata {
                uid: Some(uuid::Uuid::new_v4().to_string()),
                version: ocsf::VERSION.into(),
                log_version: Some(FORMAT.into()),
                log_provider: None,
                product: Product {
                    name: PRODUCT.into(),
                    vendor_name: PRODUCT.into(),
                    version: env!("CARGO_PKG_VERSION").into(),
                },
                profiles: ["security_control", "container", "host"].map(String::from).into(),
            },
            ..Self::default()
        }
    }
}

pub fn severity_name(id: u8) -> &'static str {
    ["INFO", "INFO", "LOW", "MED", "HIGH", "CRIT", "FATAL"].get(usize::from(id)).unwrap_or(&"INFO")
}

pub fn cut(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}
