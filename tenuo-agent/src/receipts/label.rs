//! What a receipt says beyond Tenuo's closed set of keys, carried in its `authorizer_id`.

use url::form_urlencoded::{Serializer, parse};

const PREFIX: &str = "tenuo-agent/1?";

/// Named values, written as `tenuo-agent/1?name=value&…` with a URL query's escaping.
///
/// Readers keep names that they do not know, so a new one needs no new version.
#[derive(Clone, Debug)]
pub struct Label(String);

impl Default for Label {
    fn default() -> Self {
        let mut text = String::with_capacity(256);
        text.push_str(PREFIX);
        Self(text)
    }
}

impl Label {
    pub const SANDBOX: &str = "sandbox";
    pub const DESTINATION: &str = "destination";
    /// OpenShell's id of the request.
    pub const REQUEST: &str = "request";
    /// The hash of the claims that were in force, or one of the two words below.
    pub const PROOF: &str = "proof";
    pub const EXEMPT: &str = "exempt";
    pub const AUDIT: &str = "audit";
    pub const REASON: &str = "reason";
    /// The entry's number in its log, from 1.
    pub const SEQUENCE: &str = "seq";
    /// Followed by a reason code: how many such denials have no receipt of their own.
    pub const COUNT: &str = "count.";

    pub fn push(&mut self, name: &str, value: &str) {
        Serializer::for_suffix(&mut self.0, PREFIX.len()).append_pair(name, value);
    }

    /// The label in an `authorizer_id`. Another program's id gives an empty one.
    pub fn read(authorizer_id: &str) -> Self {
        if authorizer_id.starts_with(PREFIX) { Self(authorizer_id.into()) } else { Self::default() }
    }

    /// Whether a later version of this program wrote the id, so that its names may mean something else.
    pub(super) fn is_newer(authorizer_id: &str) -> bool {
        let version = authorizer_id.strip_prefix("tenuo-agent/").and_then(|rest| rest.split_once('?'));
        version.is_some_and(|(version, _)| version.parse().is_ok_and(|version: u32| version > 1))
    }

    pub fn get(&self, name: &str) -> Option<String> {
        self.pairs().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    pub fn pairs(&self) -> impl Iterator<Item = (String, String)> {
        parse(&self.0.as_bytes()[PREFIX.len()..]).into_owned()
    }

    /// The counted denials, by reason code.
    pub fn counts(&self) -> impl Iterator<Item = (String, u64)> {
        self.pairs().filter_map(|(name, n)| Some((name.strip_prefix(Self::COUNT)?.into(), n.parse().ok()?)))
    }
}

impl From<Label> for String {
    fn from(label: Label) -> Self {
        label.0
    }
}
