//! JSON read in place: `serde_json` parses, and each member keeps its position in the text.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::error::Category;
use serde_json::value::RawValue;

use super::Malformed;

/// Checks that `text` is one JSON value in which no object repeats a key.
pub fn check(text: &str) -> Result<(), Malformed> {
    serde_json::from_str::<Unambiguous>(text).map(drop).map_err(|error| match error.classify() {
        Category::Data => Malformed::DuplicateKey,
        _ => Malformed::NotJson,
    })
}

/// The value of a JSON string.
pub fn string(raw: &str) -> Option<Cow<'_, str>> {
    serde_json::from_str::<Text>(raw).ok().map(|text| text.0)
}

/// Whether some parser would take the two keys for one.
pub fn same_ignoring_case(a: &str, b: &str) -> bool {
    folded(a).eq(folded(b))
}

/// What the laxest parser makes of a key.
///
/// Go's folds Unicode case (`ſ` is `s`) and can skip `_` and `-`; those in C stop at a NUL.
pub fn folded(key: &str) -> impl Iterator<Item = char> {
    let letters = key.chars().take_while(|&c| c != '\0').filter(|c| !matches!(c, '_' | '-'));
    letters.flat_map(char::to_uppercase).filter_map(|c| c.to_lowercase().next())
}

/// One level of an object. Its `&str`s are slices of the text that it was parsed from.
#[derive(Debug)]
pub struct Object<'a> {
    raw: &'a str,
    members: Vec<Member<'a>>,
}

#[derive(Debug)]
struct Member<'a> {
    key: Cow<'a, str>,
    raw_key: &'a str,
    value: &'a str,
}

impl<'a> Object<'a> {
    pub fn parse(raw: &'a str) -> Option<Self> {
        let members = serde_json::Deserializer::from_str(raw).deserialize_map(Members).ok()?;
        Some(Self { raw, members })
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn get(&self, key: &str) -> Option<&'a str> {
        self.members.iter().find(|member| member.key == key).map(|member| member.value)
    }

    /// Like `get`, with null counted as absent.
    pub fn present(&self, key: &str) -> Option<&'a str> {
        self.get(key).filter(|value| *value != "null")
    }

    pub fn refuse_lookalikes(&self, names: &[&'static str]) -> Result<(), Malformed> {
        let mut others = self.members.iter().filter(|member| !names.contains(&&*member.key));
        let mistaken =
            others.find_map(|other| names.iter().find(|name| same_ignoring_case(&other.key, name)));
        mistaken.map_or(Ok(()), |name| Err(Malformed::Lookalike(name)))
    }

    pub fn value_range(&self, text: &str, key: &str) -> Option<Range<usize>> {
        self.get(key).map(|value| range(text, value))
    }

    /// What to cut from `text` to remove a member and one comma beside it.
    pub fn member_range(&self, text: &str, key: &str) -> Option<Range<usize>> {
        let at = self.members.iter().position(|member| member.key == key)?;
        let start = |at: usize| range(text, self.members[at].raw_key).start;
        let end = |at: usize| range(text, self.members[at].value).end;
        Some(match at {
            0 if self.len() == 1 => start(0)..end(0),
            0 => start(0)..start(1),
            _ => end(at - 1)..end(at),
        })
    }

    /// Where in `text` one more member would go.
    pub fn end_of_members(&self, text: &str) -> usize {
        self.members.last().map_or(range(text, self.raw).start + 1, |last| range(text, last.value).end)
    }
}

/// The position of `part`, which is a slice of `text`.
fn range(text: &str, part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - text.as_ptr().addr();
    start..start + part.len()
}

#[derive(serde::Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<Member<'de>>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            let raw_key = key.get();
            let key = string(raw_key).ok_or_else(|| de::Error::custom("a key is not a string"))?;
            members.push(Member { key, raw_key, value: value.get() });
        }
        Ok(members)
    }
}

struct Unambiguous;

impl<'de> Deserialize<'de> for Unambiguous {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($method:ident($($scalar:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $scalar)?) -> Result<Self, E> {
            Ok(self)
        })*
    };
}

impl<'de> Visitor<'de> for Unambiguous {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        let mut keys = Vec::new();
        while let Some((key, Self)) = map.next_entry::<Text, Self>()? {
            keys.push(key);
        }
        keys.sort_unstable();
        if keys.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err(de::Error::custom("duplicate key"));
        }
        Ok(self)
    }
}
