//! The `[discovery.kubernetes]` table.

use std::env;
use std::path::PathBuf;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Kubernetes")]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where OpenShell's labels are believed. An empty list turns Kubernetes off.
    pub namespaces: Vec<Namespace>,
    /// How to reach the API server. In a pod, its service account is the default.
    pub kubeconfig: Option<PathBuf>,
    /// This node's name. The default is `NODE_NAME`, or else the host name.
    pub node: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self { namespaces: vec![Namespace("openshell".into())], kubeconfig: None, node: None }
    }
}

impl Config {
    /// What `status` calls the API server; `None` if there is none to watch.
    pub(super) fn address(&self) -> Option<String> {
        let kubeconfig = self.kubeconfig.as_ref().map(|path| path.display().to_string());
        kubeconfig
            .or_else(|| env::var("KUBERNETES_SERVICE_HOST").ok())
            .filter(|_| !self.namespaces.is_empty())
    }

    pub(super) fn node(&self) -> String {
        let host = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into();
        let name = self.node.clone().or_else(|| env::var("NODE_NAME").ok()).unwrap_or_else(host);
        name.trim().to_lowercase()
    }
}

/// A namespace's name, or the start of several names and then `*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String")]
pub struct Namespace(String);

impl Namespace {
    /// The one name that this matches, if there is only one.
    pub(super) fn exact(&self) -> Option<&str> {
        Some(self.0.as_str()).filter(|name| !name.ends_with('*'))
    }

    pub(super) fn matches(&self, name: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == name, |start| name.starts_with(start))
    }
}

impl TryFrom<String> for Namespace {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase();
        let start = name.trim_suffix('*');
        if (1..=63).contains(&name.len()) && start.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-') {
            return Ok(Self(name));
        }
        Err(format!(
            "{text:?} is not a namespace: use 1 to 63 letters, digits or '-', and '*' only at the end"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_is_a_name_or_a_prefix() {
        let parse = |text: &str| Namespace::try_from(text.to_owned());
        let (name, prefix) = (parse(" OpenShell ").unwrap(), parse("openshell-gw-*").unwrap());
        assert!(name.matches("openshell") && !name.matches("openshell-evil"));
        assert!(prefix.matches("openshell-gw-team") && !prefix.matches("openshell"));
        assert_eq!((name.exact(), prefix.exact()), (Some("openshell"), None));
        for bad in ["", "a,b", "*-prod", "../secrets", "a b"] {
            assert!(parse(bad).is_err(), "{bad:?}");
        }
    }
}
