//! A request's path in one spelling, so that the rules and the upstream read the same thing.

use std::fmt::Write;

const MAX_PATH_BYTES: usize = 4096;

/// A path without `.`, `..`, `//`, `;parameters` or needless escapes, and the query as it was sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    path: String,
    query: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadTarget {
    #[error("the path must start with `/` and have at most {MAX_PATH_BYTES} bytes")]
    Shape,
    #[error("the path has a control character, an unescaped byte outside ASCII or a broken `%` escape")]
    Character,
    #[error("the path climbs above its root, or hides `..` behind `%2F`")]
    Traversal,
}

impl Target {
    pub fn parse(path: &str, query: Option<&str>) -> Result<Self, BadTarget> {
        let rest = path.strip_prefix('/').filter(|_| path.len() <= MAX_PATH_BYTES).ok_or(BadTarget::Shape)?;
        if !path.is_ascii() || query.is_some_and(|query| !query.is_ascii()) {
            return Err(BadTarget::Character);
        }
        let mut segments = Vec::new();
        let mut ends_in_slash = false;
        for raw in rest.split('/') {
            let mut segment = decode(raw)?;
            segment.truncate(segment.iter().position(|&byte| byte == b';').unwrap_or(segment.len()));
            ends_in_slash = matches!(&*segment, b"" | b"." | b"..");
            match &*segment {
                b"" | b"." => {}
                b".." => drop(segments.pop().ok_or(BadTarget::Traversal)?),
                _ if segment.split(|byte| b"/\\".contains(byte)).any(|part| matches!(part, b"." | b"..")) => {
                    return Err(BadTarget::Traversal);
                }
                _ => segments.push(encode(&segment)),
            }
        }
        segments.extend(ends_in_slash.then(String::new));
        Ok(Self { path: format!("/{}", segments.join("/")), query: query.map(String::from) })
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn query(&self) -> Option<&str> {
        self.query.as_deref()
    }

    pub(super) fn has_encoded_slash(&self) -> bool {
        self.path.contains("%2F")
    }

    /// The decoded values of one query parameter.
    pub(super) fn values(&self, name: &str) -> Vec<String> {
        let pairs = url::form_urlencoded::parse(self.query().unwrap_or_default().as_bytes());
        pairs.filter(|(key, _)| key == name).map(|(_, value)| value.into()).collect()
    }
}

fn decode(segment: &str) -> Result<Vec<u8>, BadTarget> {
    let escapes_are_whole = (segment.split('%').skip(1))
        .all(|after| after.as_bytes().get(..2).is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit)));
    let bytes: Vec<u8> = percent_encoding::percent_decode_str(segment).collect();
    (escapes_are_whole && !bytes.iter().any(u8::is_ascii_control))
        .then_some(bytes)
        .ok_or(BadTarget::Character)
}

fn encode(segment: &[u8]) -> String {
    segment.iter().fold(String::new(), |mut text, &byte| {
        if byte.is_ascii_alphanumeric() || b"-._~!$&'()*+,=:@".contains(&byte) {
            text.push(byte.into());
        } else {
            write!(text, "%{byte:02X}").expect("a string takes any write");
        }
        text
    })
}
