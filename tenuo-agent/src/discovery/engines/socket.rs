//! An engine's address in the configuration.

use serde::Deserialize;

/// The absolute path of a Unix socket. An engine on another machine has nothing here to fence.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String")]
pub struct Socket(String);

impl Socket {
    pub fn docker() -> Self {
        Self("/run/docker.sock".into())
    }

    pub fn podman() -> Self {
        Self("/run/podman/podman.sock".into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a local socket; give an absolute path, such as \"/run/docker.sock\"")]
pub struct NotLocal(String);

impl TryFrom<String> for Socket {
    type Error = NotLocal;

    fn try_from(text: String) -> Result<Self, NotLocal> {
        let path = text.trim().trim_start_matches("unix://");
        if path.starts_with('/') { Ok(Self(path.into())) } else { Err(NotLocal(text)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_a_path_also_as_docker_host_spells_it() {
        let parse = |text: &str| Socket::try_from(text.to_owned()).ok();
        assert_eq!(parse(" unix:///run/docker.sock "), Some(Socket::docker()));
        assert_eq!(parse("/run/podman/podman.sock"), Some(Socket::podman()));
        for bad in ["", "docker.sock", "~/docker.sock", "tcp://127.0.0.1:2375", "ssh://host"] {
            assert_eq!(parse(bad), None, "{bad:?}");
        }
    }
}
