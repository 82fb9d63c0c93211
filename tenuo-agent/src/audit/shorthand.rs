//! The text form of an event, which follows OpenShell's shorthand.

use std::fmt::{self, Write};
use std::net::IpAddr;

use chrono::{DateTime, SecondsFormat};

use super::event::{Event, OPENSHELL, Outcome, severity_name};
use super::ocsf;
use crate::text::Printable;

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = DateTime::from_timestamp_millis(self.time).unwrap_or_default();
        let class = match self.class_uid {
            ocsf::NETWORK_ACTIVITY => "NET",
            ocsf::HTTP_ACTIVITY => "HTTP",
            ocsf::DETECTION_FINDING => "FINDING",
            4007 => "SSH",
            1007 => "PROC",
            3002 => "AUTH",
            5019 => "CONFIG",
            6002 => "LIFECYCLE",
            6003 => "API",
            _ => "EVENT",
        };
        let request = self.http_request.as_ref();
        let activity =
            request.and_then(|request| request.http_method.as_ref()).unwrap_or(&self.activity_name);
        let activity = activity.to_uppercase();
        // The source comes before any text that an event chose, so that none can pass for another's.
        let mut line = time.to_rfc3339_opts(SecondsFormat::Millis, true);
        if self.is_imported() {
            write!(line, " [source:{OPENSHELL}]")?;
        }
        write!(line, " OCSF {class}:{activity} [{}]", severity_name(self.severity_id))?;
        line += match self.outcome() {
            Some(Outcome::Allowed) => " ALLOWED",
            Some(Outcome::Denied) => " DENIED",
            Some(Outcome::Audited) => " AUDITED",
            None => "",
        };
        let pid = self.actor.as_ref().and_then(|actor| actor.process.pid);
        let (program, pid) =
            (self.program().unwrap_or("unknown"), pid.map_or("?".into(), |pid| pid.to_string()));
        if let Some(finding) = &self.finding_info {
            write!(line, " {:?}", finding.title)?;
        } else if let Some(url) = request.and_then(|request| request.url.as_ref()) {
            if self.actor.is_some() {
                write!(line, " {program}({pid}) ->")?;
            }
            let (scheme, host) = (url.scheme.as_deref().unwrap_or("http"), self.destination());
            write!(line, " {activity} {scheme}://{}{}", host.unwrap_or_default(), url.path)?;
        } else if self.class_uid == ocsf::NETWORK_ACTIVITY {
            write!(line, " {program}({pid}) -> {}", self.destination().as_deref().unwrap_or("unknown"))?;
        } else if let Some(message) = &self.message {
            write!(line, " {message}")?;
        }
        if let Some(rule) = &self.firewall_rule {
            write!(line, " [policy:{} engine:{}]", rule.name, rule.r#type)?;
        }
        let count = self.count.filter(|&count| count > 1).map(|count| count.to_string());
        let user = self.actor.as_ref().and_then(|actor| actor.process.user.as_ref());
        for (label, value) in [
            ("reason", self.reason()),
            ("tool", self.fact("tool")),
            ("proto", self.connection_info.as_ref().and_then(|info| info.protocol_name.as_deref())),
            ("uid", user.map(|user| user.uid.as_str())),
            ("count", count.as_deref()),
            ("sandbox", self.sandbox()),
        ] {
            if let Some(value) = value {
                write!(line, " [{label}:{value}]")?;
            }
        }
        Printable(line).fmt(f)
    }
}

impl Event {
    /// The path of the executable that made the attempt.
    pub fn program(&self) -> Option<&str> {
        let process = &self.actor.as_ref()?.process;
        process.file.as_ref().map(|file| file.path.as_str()).or(process.name.as_deref())
    }

    /// `host:port`, as far as they are known.
    pub fn destination(&self) -> Option<String> {
        let Some(endpoint) = &self.dst_endpoint else {
            return self.http_request.as_ref()?.url.as_ref()?.hostname.clone();
        };
        let host = match (&endpoint.domain, endpoint.ip) {
            (Some(domain), _) => domain.clone(),
            (None, Some(IpAddr::V6(ip))) => format!("[{ip}]"),
            (None, ip) => ip?.to_string(),
        };
        Some(endpoint.port.map_or(host.clone(), |port| format!("{host}:{port}")))
    }
}
