//! OpenShell's sandbox policy, as the policy audit and the embedded sandbox both read it.
//!
//! The schema gains keys with most releases, so a key or keyword that we do not know is kept with its line
//! ([`Policy::unknown`]) and each reader decides what that means.

mod endpoint;
mod section;
mod unknown;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

pub use self::endpoint::{
    Access, AllowRule, CredentialBinding, Endpoint, Enforcement, JsonRpcOptions, Matcher, McpOptions,
    ParamMatcher, Protocol, RequestMatch, Tls,
};
pub use self::section::{Key, Section};
pub use self::unknown::Unknown;
use super::glob::{BinaryGlob, HostGlob};
use crate::text::Printable;
use crate::userfile::{self, FileError};

/// OpenShell's own limit.
pub const MAX_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Policy {
    pub version: u32,
    pub filesystem_policy: Option<Section<Filesystem>>,
    pub landlock: Option<Section<Landlock>>,
    pub process: Option<Section<Process>>,
    #[serde(default, deserialize_with = "or_empty")]
    pub network_policies: BTreeMap<String, Section<Rule>>,
    #[serde(default, deserialize_with = "or_empty")]
    pub network_middlewares: BTreeMap<String, Section<Middleware>>,
    /// Every key and keyword that the schema lacks, in the order of their lines.
    #[serde(skip)]
    pub unknown: Vec<Unknown>,
}

#[derive(Debug, thiserror::Error)]
pub enum PolicyError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{path} is not a valid OpenShell policy")]
    Invalid { path: PathBuf, source: InvalidPolicy },
}

/// What is wrong with a policy, with its line.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidPolicy(String);

impl Policy {
    pub fn read(path: &Path) -> Result<Self, PolicyError> {
        Self::parse(&userfile::read_text(path, MAX_BYTES)?)
            .map_err(|source| PolicyError::Invalid { path: path.into(), source })
    }

    /// Reads a policy in YAML or JSON, or the JSON of `openshell sandbox get` or `openshell policy get --full`.
    pub fn parse(text: &str) -> Result<Self, InvalidPolicy> {
        #[derive(Deserialize)]
        struct Export {
            policy: Option<Section<Policy>>,
            hash: Option<String>,
            policy_source: Option<String>,
        }

        let root = match from_yaml::<Export>(text)? {
            Export { policy: Some(policy), hash: Some(_), .. }
            | Export { policy: Some(policy), policy_source: Some(_), .. } => policy,
            Export { hash: Some(_), .. } => {
                return Err(InvalidPolicy("this export holds no policy; export it with `--full`".into()));
            }
            Export { policy_source: Some(_), .. } => {
                return Err(InvalidPolicy("this sandbox has no policy yet".into()));
            }
            _ => from_yaml(text)?,
        };
        Ok(Self { unknown: unknown::find(&root), ..Self::clone(&root) })
    }

    /// Each endpoint, with its rule and the rule's key.
    pub fn endpoints(&self) -> impl Iterator<Item = (&str, &Section<Rule>, &Section<Endpoint>)> {
        self.network_policies
            .iter()
            .flat_map(|(key, rule)| rule.endpoints.iter().map(move |endpoint| (key.as_str(), rule, endpoint)))
    }

    /// The middleware entries that see requests to a host, with their keys, in the order that they run.
    pub fn middlewares_for(&self, host: &str) -> Vec<(&str, &Section<Middleware>)> {
        let entries = self.network_middlewares.iter().map(|(key, entry)| (key.as_str(), entry));
        let mut chain: Vec<_> = entries.filter(|(_, entry)| entry.selects(host)).collect();
        chain.sort_by_key(|(_, entry)| entry.order);
        chain
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Filesystem {
    pub include_workdir: bool,
    #[serde(deserialize_with = "or_empty")]
    pub read_only: Vec<PathBuf>,
    #[serde(deserialize_with = "or_empty")]
    pub read_write: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Landlock {
    pub compatibility: Compatibility,
}

/// An empty string means that the key is absent.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Process {
    pub run_as_user: String,
    pub run_as_group: String,
}

/// An entry of `network_policies`: these binaries, and their descendants, may reach these endpoints.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Rule {
    pub name: String,
    #[serde(deserialize_with = "or_empty")]
    pub endpoints: Vec<Section<Endpoint>>,
    #[serde(deserialize_with = "or_empty")]
    pub binaries: Vec<Section<Binary>>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Binary {
    pub path: BinaryGlob,
    /// An old key that OpenShell accepts and ignores.
    #[serde(default)]
    harness: bool,
}

/// An entry of `network_middlewares`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Middleware {
    /// The name under which the gateway registered the service.
    pub middleware: String,
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub order: i32,
    #[serde(default)]
    pub on_error: OnError,
    #[serde(default, deserialize_with = "or_empty")]
    pub config: BTreeMap<String, Value>,
    #[serde(default)]
    pub endpoints: Section<Selector>,
}

impl Middleware {
    pub fn fails_closed(&self) -> bool {
        self.on_error != OnError::FailOpen
    }

    pub fn selects(&self, host: &str) -> bool {
        let any = |patterns: &[HostGlob]| patterns.iter().any(|pattern| pattern.matches(host));
        any(&self.endpoints.include) && !any(&self.endpoints.exclude)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Selector {
    #[serde(deserialize_with = "or_empty")]
    pub include: Vec<HostGlob>,
    #[serde(deserialize_with = "or_empty")]
    pub exclude: Vec<HostGlob>,
}

/// Defines enums of a key's words. The first variant is the default, and `Other` keeps any other word.
macro_rules! keywords {
    ($($(#[$doc:meta])* $name:ident($fold:ident) { $($variant:ident = $($word:literal)|+,)+ })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
        #[serde(from = "String")]
        pub enum $name {
            $($variant,)+
            Other(String),
        }

        impl $name {
            /// The word, if it is not one that we know.
            pub fn other(&self) -> Option<&str> {
                if let Self::Other(word) = self { Some(word) } else { None }
            }
        }

        impl From<String> for $name {
            fn from(word: String) -> Self {
                match word.as_str().$fold().as_str() {
                    $($($word)|+ => Self::$variant,)+
                    _ => Self::Other(word),
                }
            }
        }

        impl Default for $name {
            fn default() -> Self {
                String::new().into()
            }
        }
    )+};
}
use keywords;

keywords! {
    Compatibility(to_owned) { BestEffort = "" | "best_effort", HardRequirement = "hard_requirement", }
    OnError(to_owned) { FailClosed = "" | "fail_closed", FailOpen = "fail_open", }
}

/// A key whose entries are all commented out is null to YAML, and empty to OpenShell.
fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

fn from_yaml<T: DeserializeOwned>(text: &str) -> Result<T, InvalidPolicy> {
    let options = serde_saphyr::options! { with_snippet: false, strict_booleans: true };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let message = error
            .render_with_formatter(&serde_saphyr::UserMessageFormatter)
            .replace("invalid u16", "expected a port, as a number without quotes,")
            .replace("invalid u32", "expected a whole number, without quotes,")
            .replace("invalid i32", "expected a whole number, without quotes,");
        let line = error.location().and_then(|at| text.lines().nth((at.line() as usize).checked_sub(1)?));
        // Escaped, so that a tab or a no-break space can be seen.
        InvalidPolicy(
            line.map_or(message.clone(), |line| {
                format!("{message}: {:.200}", Printable(line.trim_matches(' ')))
            }),
        )
    })
}

#[cfg(test)]
mod tests;
