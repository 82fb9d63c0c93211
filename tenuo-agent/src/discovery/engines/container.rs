//! What an engine says of a container, and whether that makes it a sandbox.

use std::collections::HashMap;
use std::path::PathBuf;

use bollard::Docker;
use bollard::errors::Error;
use bollard::models::{ContainerInspectResponse, HostConfig};

use crate::discovery::Key;
use crate::sandbox_id::SandboxId;

pub const ID_LABEL: &str = "openshell.ai/sandbox-id";
const ROLE_LABEL: &str = "openshell.ai/isolation-role";
/// One of these marks a container as OpenShell's: the Docker driver's, and the Podman driver's.
const MANAGED: [(&str, &str); 2] = [("openshell.ai/managed-by", "openshell"), ("openshell.managed", "true")];

/// One run of a sandbox's container.
#[derive(Clone, Debug)]
pub struct Container {
    /// The engine's id.
    pub id: String,
    pub pid: u32,
    /// Where the engine keeps the network namespace that it made.
    pub netns_path: PathBuf,
    pub sandbox: SandboxId,
    pub name: Option<String>,
    pub workspace: Option<String>,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// OpenShell 0.1.x: the container is the workload.
    Workload,
    /// OpenShell 0.0.x: the container is the supervisor, which nests the workload's namespace.
    Nested,
    Unrecognised(String),
}

impl Container {
    /// `None` unless it is a sandbox, and runs.
    pub async fn inspect(client: &Docker, id: &str) -> Result<Option<Self>, Error> {
        match client.inspect_container(id, None).await {
            Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
            result => result.map(Self::read),
        }
    }

    pub fn key(&self) -> Key {
        Key(format!("{}/{}", self.id, self.pid))
    }

    fn read(answer: ContainerInspectResponse) -> Option<Self> {
        let (id, mut labels) = (answer.id?, answer.config?.labels?);
        let pid = answer.state?.pid?.try_into().ok().filter(|&pid| pid != 0)?;
        let kind = kind(&labels, &answer.host_config.unwrap_or_default())?;
        Some(Self {
            // A label that is no id must not spare a sandbox its fence.
            sandbox: labels.get(ID_LABEL)?.parse().or_else(|_| id.parse()).ok()?,
            name: labels.remove("openshell.ai/sandbox-name"),
            workspace: labels.remove("openshell.ai/sandbox-workspace"),
            netns_path: answer.network_settings.and_then(|it| it.sandbox_key).unwrap_or_default().into(),
            id,
            pid,
            kind,
        })
    }
}

fn kind(labels: &HashMap<String, String>, host: &HostConfig) -> Option<Kind> {
    let label = |name: &str| labels.get(name).map(String::as_str);
    MANAGED.iter().find(|&&(name, value)| label(name) == Some(value))?;
    let network = host.network_mode.as_deref().unwrap_or_default();
    let is_shared = network == "host" || network.starts_with("container:") || network.starts_with("ns:");
    let can_nest = !is_shared && host.cap_add.iter().flatten().any(|name| name.ends_with("NET_ADMIN"));
    Some(match label(ROLE_LABEL) {
        None | Some("sandbox") if is_shared => {
            Kind::Unrecognised(format!("it has no network namespace of its own (network mode {network})"))
        }
        Some("sandbox") => Kind::Workload,
        None => Kind::Nested,
        // 0.0.x sets no role, so this one came with the sandbox's image.
        Some(_) if can_nest => Kind::Nested,
        Some("supervisor" | "staging" | "identity") => return None,
        Some(role) => Kind::Unrecognised(format!("its role, {role:.64}, is not one that this release knows")),
    })
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    fn kind_of(role: Option<&str>, network: &str, capability: &str) -> Option<Kind> {
        let labels = [MANAGED[0]].into_iter().chain(role.map(|role| (ROLE_LABEL, role)));
        let host = HostConfig {
            network_mode: Some(network.into()),
            cap_add: Some(vec![capability.into()]),
            ..Default::default()
        };
        kind(&labels.map(|(name, value)| (name.into(), value.into())).collect(), &host)
    }

    #[test]
    fn tells_workloads_from_supervisors_and_strangers() {
        assert_eq!(kind_of(Some("sandbox"), "none", ""), Some(Kind::Workload));
        assert_eq!(kind_of(None, "openshell-docker", "NET_ADMIN"), Some(Kind::Nested));
        assert_eq!(kind_of(Some("supervisor"), "host", "NET_ADMIN"), None);
        assert_eq!(kind_of(Some("staging"), "none", "CHOWN"), None);
        assert_eq!(kind(&[(ROLE_LABEL.into(), "sandbox".into())].into(), &HostConfig::default()), None);
    }

    #[test]
    fn a_role_from_the_image_does_not_hide_a_nested_workload() {
        assert_eq!(kind_of(Some("supervisor"), "bridge", "CAP_NET_ADMIN"), Some(Kind::Nested));
    }

    #[test]
    fn a_shared_namespace_or_a_new_role_is_not_guessed_at() {
        let cases =
            [("sandbox", "host"), ("sandbox", "container:db"), ("sandbox", "ns:/x"), ("guest", "none")];
        for (role, network) in cases {
            assert_matches!(kind_of(Some(role), network, ""), Some(Kind::Unrecognised(_)), "{network}");
        }
    }
}
