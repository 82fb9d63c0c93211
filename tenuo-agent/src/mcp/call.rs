//! A `tools/call` request, and the Tenuo envelope in its `params._meta.tenuo`.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use serde::Deserialize;
use tenuo::ConstraintValue;
use tenuo::meta_envelope::{self, MetaError, TenuoMeta};

use super::json::Object;
use super::{Id, Malformed, number};

/// Arguments in the form that Tenuo signs and checks.
pub type Arguments = HashMap<String, ConstraintValue>;

#[derive(Debug)]
pub struct ToolCall<'a> {
    pub id: Option<Id<'a>>,
    pub name: Cow<'a, str>,
    text: &'a str,
    params: Object<'a>,
    meta: Option<Object<'a>>,
}

/// The three fields of `_meta.tenuo`, still encoded.
#[derive(Debug, Deserialize)]
pub struct Envelope<'a> {
    #[serde(borrow)]
    pub warrant: Cow<'a, str>,
    #[serde(borrow)]
    pub signature: Cow<'a, str>,
    pub approvals: Option<Vec<String>>,
}

impl<'a> ToolCall<'a> {
    pub(super) fn new(text: &'a str, id: Option<Id<'a>>, params: Object<'a>) -> Result<Self, Malformed> {
        params.refuse_lookalikes(&["name", "arguments"])?;
        let name = super::name("params.name", params.get("name"))?;
        if params.present("arguments").is_some_and(|raw| !raw.starts_with('{')) {
            return Err(Malformed::Member("params.arguments", "an object"));
        }
        let object = |raw| Object::parse(raw).ok_or(Malformed::Member("params._meta", "an object"));
        let meta = params.present("_meta").map(object).transpose()?;
        Ok(Self { id, name, text, params, meta })
    }

    /// The arguments as they were written. Absent or null ones are `{}`.
    pub fn arguments_json(&self) -> &'a str {
        self.params.present("arguments").unwrap_or("{}")
    }

    /// The arguments, if a proof over them would cover their exact values.
    pub fn arguments(&self) -> Result<Arguments, Malformed> {
        let json = self.arguments_json();
        if !number::literals(json).all(number::is_pinned) {
            return Err(Malformed::ImpreciseNumber);
        }
        meta_envelope::args_from_json(json).map_err(|error| match error {
            MetaError::PayloadTooLarge => Malformed::ArgumentsTooLarge,
            _ => Malformed::NotJson,
        })
    }

    /// Whether this repeats a call whose server asked for more input, as MCP 2026-07-28 does it.
    pub fn is_continuation(&self) -> bool {
        self.params.present("inputResponses").or(self.params.present("requestState")).is_some()
    }

    /// The envelope, or `None` for an unsigned call.
    pub fn envelope(&self) -> Result<Option<Envelope<'a>>, Malformed> {
        let Some(raw) = self.meta.as_ref().and_then(|meta| meta.present("tenuo")) else { return Ok(None) };
        let envelope = serde_json::from_str(raw).ok().filter(|_| raw.starts_with('{'));
        let shape = "an object with the strings `warrant` and `signature`, and perhaps a list of `approvals`";
        envelope.map(Some).ok_or(Malformed::Member("params._meta.tenuo", shape))
    }

    /// The body with `envelope` in place of the one that it has, if any.
    pub fn with_envelope(&self, envelope: &TenuoMeta) -> Vec<u8> {
        let envelope = envelope.to_json().to_string();
        match &self.meta {
            Some(meta) => self.set(meta, "tenuo", &envelope),
            None => self.set(&self.params, "_meta", &format!(r#"{{"tenuo":{envelope}}}"#)),
        }
    }

    /// The body without its envelope, and without `_meta` if that held nothing else.
    pub fn without_envelope(&self) -> Vec<u8> {
        let cut = self.meta.as_ref().and_then(|meta| {
            let envelope = meta.member_range(self.text, "tenuo")?;
            if meta.len() == 1 { self.params.member_range(self.text, "_meta") } else { Some(envelope) }
        });
        self.splice(cut.unwrap_or(0..0), "")
    }

    fn set(&self, object: &Object<'a>, key: &str, value: &str) -> Vec<u8> {
        if let Some(old) = object.value_range(self.text, key) {
            return self.splice(old, value);
        }
        let end = object.end_of_members(self.text);
        let comma = if object.len() == 0 { "" } else { "," };
        self.splice(end..end, &format!(r#"{comma}"{key}":{value}"#))
    }

    fn splice(&self, range: Range<usize>, new: &str) -> Vec<u8> {
        [&self.text[..range.start], new, &self.text[range.end..]].concat().into_bytes()
    }
}
