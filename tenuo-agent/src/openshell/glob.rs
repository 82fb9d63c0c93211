//! OpenShell's patterns for hosts and binaries.
//!
//! Hosts split at `.` and ignore case; binaries split at `/`. `*` stays within a segment, and a segment
//! that is `**` spans one or more.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

const MAX_PATTERN_BYTES: usize = 4096;

/// A host name, an IP address or a pattern of them.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct HostGlob(Glob);

/// An executable's path or a pattern of them.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct BinaryGlob(Glob);

#[derive(Debug, thiserror::Error)]
#[error("{pattern:?} is not a usable pattern: {reason}")]
pub struct InvalidGlob {
    pattern: String,
    reason: &'static str,
}

impl HostGlob {
    pub fn matches(&self, host: &str) -> bool {
        let host = host.to_ascii_lowercase();
        if !self.is_wildcard() {
            return host == self.0.text;
        }
        let labels: Vec<_> = host.split('.').collect();
        !labels.contains(&"") && self.0.matches(&labels)
    }

    pub fn is_wildcard(&self) -> bool {
        !self.0.segments.is_empty()
    }

    /// Whether this is sure to match every host that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let text = other.as_str();
        if !other.is_wildcard() {
            return self.matches(text);
        }
        if self.as_str().contains('[') || text.contains('[') || text.matches("**").count() > 1 {
            return self == other;
        }
        // Only a `*` of ours can match a `*` of the other, so its text stands for all of its hosts.
        (1..=self.0.segments.len() + 1)
            .all(|labels| self.matches(&text.replace("**", &vec!["*"; labels].join("."))))
    }

    /// Whether some host might match both. It errs towards yes.
    pub fn may_overlap(&self, other: &Self) -> bool {
        fn fixed_end(glob: &HostGlob) -> &str {
            glob.as_str().rsplit(['*', ']']).next().unwrap_or_default()
        }
        match (self.is_wildcard(), other.is_wildcard()) {
            (false, _) => other.matches(self.as_str()),
            (_, false) => self.matches(other.as_str()),
            _ => fixed_end(self).ends_with(fixed_end(other)) || fixed_end(other).ends_with(fixed_end(self)),
        }
    }

    /// The pattern in lower case.
    pub fn as_str(&self) -> &str {
        &self.0.text
    }
}

impl BinaryGlob {
    pub fn matches(&self, path: &str) -> bool {
        if self.is_wildcard() {
            self.0.matches(&path.split('/').collect::<Vec<_>>())
        } else {
            path == self.0.text
        }
    }

    pub fn is_wildcard(&self) -> bool {
        !self.0.segments.is_empty()
    }

    pub fn as_str(&self) -> &str {
        &self.0.text
    }
}

impl FromStr for HostGlob {
    type Err = InvalidGlob;

    fn from_str(text: &str) -> Result<Self, InvalidGlob> {
        if text.contains(char::is_whitespace) {
            return Err(invalid(text, "remove the white space"));
        }
        if text.contains('/') {
            return Err(invalid(text, "give only the host, with no scheme or path"));
        }
        // A selector would read the brackets as a set of characters, and an endpoint as they stand.
        if text.contains('[') && !text.contains(['*', ':']) {
            return Err(invalid(text, "use `*`, or list each name"));
        }
        Glob::new(text.to_ascii_lowercase(), '.').map(Self)
    }
}

impl FromStr for BinaryGlob {
    type Err = InvalidGlob;

    fn from_str(text: &str) -> Result<Self, InvalidGlob> {
        Glob::new(text.into(), '/').map(Self)
    }
}

impl TryFrom<String> for HostGlob {
    type Error = InvalidGlob;

    fn try_from(text: String) -> Result<Self, InvalidGlob> {
        text.parse()
    }
}

impl TryFrom<String> for BinaryGlob {
    type Error = InvalidGlob;

    fn try_from(text: String) -> Result<Self, InvalidGlob> {
        text.parse()
    }
}

impl fmt::Display for HostGlob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Glob {
    text: String,
    /// Empty for a literal.
    segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Segment {
    One(glob::Pattern),
    OneOrMore,
}

impl Glob {
    fn new(text: String, separator: char) -> Result<Self, InvalidGlob> {
        if text.is_empty() || text.len() > MAX_PATTERN_BYTES {
            return Err(invalid(&text, "it must have 1 to 4096 bytes"));
        }
        // OpenShell's selectors and its endpoint rules disagree on these, so no reading of them is safe.
        if text.contains('?') || (text.contains('*') && text.contains(['{', '}'])) {
            return Err(invalid(&text, "use `*`, or list each name"));
        }
        let segment = |part: &str| {
            if part == "**" {
                return Ok(Segment::OneOrMore);
            }
            let mut chars: Vec<_> = part.chars().collect();
            chars.dedup_by(|a, b| *a == '*' && *b == '*');
            let pattern = glob::Pattern::new(&String::from_iter(chars));
            pattern.map(Segment::One).map_err(|error| invalid(&text, error.msg))
        };
        let parts = text.split(separator).filter(|_| text.contains('*'));
        Ok(Self { segments: parts.map(segment).collect::<Result<_, _>>()?, text })
    }

    fn matches(&self, parts: &[&str]) -> bool {
        // `reached[n]`: the segments so far can match exactly the first n parts.
        let mut reached = vec![false; parts.len() + 1];
        reached[0] = true;
        for segment in &self.segments {
            let mut next = vec![false; reached.len()];
            for (n, part) in parts.iter().enumerate() {
                next[n + 1] = match segment {
                    Segment::One(pattern) => reached[n] && pattern.matches(part),
                    Segment::OneOrMore => reached[n] || next[n],
                };
            }
            reached = next;
        }
        reached[parts.len()]
    }
}

fn invalid(pattern: &str, reason: &'static str) -> InvalidGlob {
    InvalidGlob { pattern: pattern.chars().take(100).collect(), reason }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn dotted(labels: &'static [&str]) -> impl Strategy<Value = String> {
        prop::collection::vec(prop::sample::select(labels), 1..4).prop_map(|labels| labels.join("."))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), cases: 3000, ..Default::default() })]

        #[test]
        fn covering_and_overlap_agree_with_matching(
            a in dotted(&["a", "ab", "*", "a*", "*b", "**"]),
            b in dotted(&["a", "ab", "*", "a*", "*b", "**"]),
            hosts in prop::collection::vec(dotted(&["a", "b", "ab"]), 20),
        ) {
            let (a, b): (HostGlob, HostGlob) = (a.parse()?, b.parse()?);
            for host in hosts.iter().filter(|host| b.matches(host)) {
                prop_assert!(a.matches(host) || !a.covers(&b));
                prop_assert!(!a.matches(host) || a.may_overlap(&b));
            }
        }
    }

    #[test]
    fn hosts_match_by_label_in_any_case() {
        for (pattern, host, expected) in [
            ("MCP.example.com", "mcp.EXAMPLE.com", true),
            ("mcp.example.com", "mcp.example.com.", false),
            ("*.example.com", "a.example.com", true),
            ("*.example.com", "a.b.example.com", false),
            ("*.example.com", ".example.com", false),
            ("**.example.com", "a.b.example.com", true),
            ("**.example.com", "example.com", false),
            ("api-*.example.com", "api-1.example.com", true),
            ("a.**.com", "a.com", false),
            ("**", "10.0.0.1", true),
            ("*", "a.b", false),
        ] {
            assert_eq!(pattern.parse::<HostGlob>().unwrap().matches(host), expected, "{pattern} {host}");
        }
    }

    #[test]
    fn binaries_match_by_segment() {
        for (pattern, path, expected) in [
            ("/usr/bin/curl", "/usr/bin/Curl", false),
            ("/usr/bin/python3*", "/usr/bin/python3.11", true),
            ("/usr/*", "/usr/bin/curl", false),
            ("/usr/b**", "/usr/bin/curl", false),
            ("/**", "/usr/bin/curl", true),
            ("/app/**/node", "/app/.nvm/v22/node", true),
            ("/app/**/node", "/app/node", false),
            ("/usr/bin/[", "/usr/bin/[", true),
        ] {
            assert_eq!(pattern.parse::<BinaryGlob>().unwrap().matches(path), expected, "{pattern} {path}");
        }
    }
}
