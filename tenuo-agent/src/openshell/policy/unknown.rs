//! Finds the keys and keywords of a policy that our schema lacks.

use std::fmt;

use super::{Endpoint, Policy, Section};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unknown {
    /// The key's path, such as `network_policies.api.endpoints[0].tsl`.
    pub path: String,
    /// The word, if the key is known and its value is not.
    pub value: Option<String>,
    pub line: u32,
}

impl fmt::Display for Unknown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.value {
            Some(value) => write!(f, "unknown value `{value}` of `{}`", self.path),
            None => write!(f, "unknown key `{}`", self.path),
        }
    }
}

pub(super) fn find(policy: &Section<Policy>) -> Vec<Unknown> {
    let mut found = Found::default();
    found.keys("", [policy]);
    let version = Some(policy.version).filter(|&version| version != 1).map(|version| version.to_string());
    found.word("", policy, "version", version.as_deref());
    found.keys("filesystem_policy.", &policy.filesystem_policy);
    found.keys("process.", &policy.process);
    if let Some(landlock) = &policy.landlock {
        found.keys("landlock.", [landlock]);
        found.word("landlock.", landlock, "compatibility", landlock.compatibility.other());
    }
    for (key, rule) in &policy.network_policies {
        let at = format!("network_policies.{key}.");
        found.keys(&at, [rule]);
        found.keys(&format!("{at}binaries."), &rule.binaries);
        for (n, endpoint) in rule.endpoints.iter().enumerate() {
            found.endpoint(&format!("{at}endpoints[{n}]."), endpoint);
        }
    }
    for (key, entry) in &policy.network_middlewares {
        let at = format!("network_middlewares.{key}.");
        found.keys(&at, [entry]);
        found.keys(&format!("{at}endpoints."), [&entry.endpoints]);
        found.word(&at, entry, "on_error", entry.on_error.other());
    }
    found.0.sort_by_key(|unknown| unknown.line);
    found.0
}

#[derive(Default)]
struct Found(Vec<Unknown>);

impl Found {
    fn endpoint(&mut self, at: &str, endpoint: &Section<Endpoint>) {
        self.keys(at, [endpoint]);
        self.word(at, endpoint, "protocol", endpoint.protocol.other());
        self.word(at, endpoint, "tls", endpoint.tls.other());
        self.word(at, endpoint, "enforcement", endpoint.enforcement.other());
        self.word(at, endpoint, "access", endpoint.access.other());
        self.keys(&format!("{at}rules."), &endpoint.rules);
        self.keys(&format!("{at}rules.allow."), endpoint.rules.iter().map(|rule| &rule.allow));
        self.keys(&format!("{at}deny_rules."), &endpoint.deny_rules);
        self.keys(&format!("{at}credential_binding."), &endpoint.credential_binding);
        self.keys(&format!("{at}mcp."), &endpoint.mcp);
        self.keys(&format!("{at}json_rpc."), &endpoint.json_rpc);
    }

    fn keys<'a, T: 'a>(&mut self, at: &str, sections: impl IntoIterator<Item = &'a Section<T>>) {
        let unknown = sections.into_iter().flat_map(Section::keys).filter(|key| !key.known);
        self.0.extend(unknown.map(|key| Unknown {
            path: format!("{at}{}", key.name),
            value: None,
            line: key.line,
        }));
    }

    fn word<T>(&mut self, at: &str, section: &Section<T>, key: &str, word: Option<&str>) {
        self.0.extend(word.map(|word| Unknown {
            path: format!("{at}{key}"),
            value: Some(word.into()),
            line: section.line_of(key),
        }));
    }
}
