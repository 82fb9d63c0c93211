//! The name under which a sandbox is fenced, audited and given policy.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A sandbox's id, safe to use in a file name, a log line or a header.
///
/// OpenShell's are UUIDs. A UUID is the same id in either letter case, and is kept in lower case.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SandboxId(Arc<str>);

impl SandboxId {
    pub const MAX_LEN: usize = 64;

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a sandbox id: use 1 to {max} letters, digits, '-', '_' or '.', starting with a letter or digit",
    max = SandboxId::MAX_LEN
)]
pub struct InvalidSandboxId(String);

impl FromStr for SandboxId {
    type Err = InvalidSandboxId;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = text.trim();
        let valid = id.len() <= Self::MAX_LEN
            && id.starts_with(|c: char| c.is_ascii_alphanumeric())
            && id.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
        if !valid {
            return Err(InvalidSandboxId(text.chars().take(2 * Self::MAX_LEN).collect()));
        }
        if id.bytes().any(|b| b.is_ascii_uppercase()) && uuid::Uuid::try_parse(id).is_ok() {
            return Ok(Self(id.to_ascii_lowercase().into()));
        }
        Ok(Self(id.into()))
    }
}

impl TryFrom<String> for SandboxId {
    type Error = InvalidSandboxId;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl Borrow<str> for SandboxId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uuid_is_one_id_in_either_case() {
        let lower: SandboxId = "9716b4ed-4f9c-415f-bd76-9e64d7995b4e".parse().unwrap();
        assert_eq!(lower, " 9716B4ED-4F9C-415F-BD76-9E64D7995B4E ".parse().unwrap());
        assert_eq!("Demo.1".parse::<SandboxId>().unwrap().as_str(), "Demo.1");
    }

    #[test]
    fn refuses_what_could_be_a_path_a_flag_or_markup() {
        for bad in ["", "..", "a/b", "-rf", "a b", "<b>", "a\u{1b}[2J", &"a".repeat(65)] {
            assert!(bad.parse::<SandboxId>().is_err(), "{bad:?}");
        }
    }
}
