//! A request's path in one spelling, so that the rules and the upstream read the same thing.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

const MAX_PATH_BYTES: usize = 4096;

/// All but what means the same, escaped or not.
pub const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// What may not stand unescaped in a segment. A server may read `+` in another way than `%2B`.
#[rustfmt::skip]
const NOT_LITERAL: &AsciiSet = &RESERVED.remove(b'!').remove(b'$').remove(b'&').remove(b'\'').remove(b'(')
    .remove(b')').remove(b'*').remove(b'+').remove(b',').remove(b'=').remove(b':').remove(b'@');

/// A path without `.`, `..`, `//` or needless escapes, and the query as it was sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    path: String,
    /// The same path, with each reserved character escaped if the client had it so.
    spelled: String,
    query: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadTarget {
    #[error("the path must start with `/` and have at most {MAX_PATH_BYTES} bytes, escapes included")]
    Shape,
    #[error("the path has a control character, an unescaped byte outside ASCII or a broken `%` escape")]
    Character,
    #[error("the path climbs above its root, or hides `..` behind `%2F`")]
    Traversal,
    #[error(
        "the path has `;` or `%3B`, which some servers read as the end of a name and others as part of it"
    )]
    Semicolon,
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
            let segment = decode(raw)?;
            if segment.contains(&b';') {
                return Err(BadTarget::Semicolon);
            }
            ends_in_slash = matches!(&*segment, b"" | b"." | b"..");
            match &*segment {
                b"" | b"." => {}
                b".." => drop(segments.pop().ok_or(BadTarget::Traversal)?),
                _ if segment.split(|byte| b"/\\".contains(byte)).any(|part| matches!(part, b"." | b"..")) => {
                    return Err(BadTarget::Traversal);
                }
                _ => segments.push((encode(&segment, NOT_LITERAL), respell(raw)?)),
            }
        }
        segments.extend(ends_in_slash.then(Default::default));
        let (path, spelled): (Vec<String>, Vec<String>) = segments.into_iter().unzip();
        let [path, spelled] = [path, spelled].map(|segments| format!("/{}", segments.join("/")));
        if spelled.len() > MAX_PATH_BYTES {
            return Err(BadTarget::Shape);
        }
        Ok(Self { path, spelled, query: query.map(String::from) })
    }

    /// As the rules see it, so that no spelling gets past a deny rule.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The path and the query to send on.
    pub fn for_upstream(&self) -> String {
        self.query().map_or_else(|| self.spelled.clone(), |query| format!("{}?{query}", self.spelled))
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

/// Drops only the escapes that no server can tell from their characters.
fn respell(segment: &str) -> Result<String, BadTarget> {
    let mut pieces = segment.split('%');
    let start = encode(pieces.next().unwrap_or_default().as_bytes(), NOT_LITERAL);
    pieces.try_fold(start, |text, piece| {
        let (hex, rest) = piece.split_at_checked(2).ok_or(BadTarget::Character)?;
        let byte = u8::from_str_radix(hex, 16).map_err(|_| BadTarget::Character)?;
        Ok([text, encode(&[byte], RESERVED), encode(rest.as_bytes(), NOT_LITERAL)].concat())
    })
}

fn encode(segment: &[u8], escaped: &'static AsciiSet) -> String {
    percent_encode(segment, escaped).to_string()
}
