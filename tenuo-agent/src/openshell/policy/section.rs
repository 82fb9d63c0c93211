//! A YAML mapping that remembers where its keys stand, and keeps those that the schema lacks.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeSeed, IgnoredAny, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

/// A `T` read from a mapping. Two sections are equal if their values are, wherever they stand.
#[derive(Clone, Debug, Default)]
pub struct Section<T> {
    value: T,
    line: u32,
    keys: Vec<Key>,
}

/// A key as written in the file.
#[derive(Clone, Debug)]
pub struct Key {
    pub name: String,
    pub line: u32,
    pub known: bool,
}

impl<T> Section<T> {
    /// The line on which the mapping starts, or of the alias that stands for it.
    pub fn line(&self) -> u32 {
        self.line
    }

    /// The line of one key, or of the mapping if the key is absent.
    pub fn line_of(&self, key: &str) -> u32 {
        self.keys.iter().find(|written| written.name == key).map_or(self.line, |written| written.line)
    }

    /// The keys that are written, known or not.
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }
}

impl<T> Deref for Section<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: PartialEq> PartialEq for Section<T> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Section<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value: Keyed(value, keys), referenced, .. } = Spanned::deserialize(deserializer)?;
        Ok(Self { value, line: referenced.line() as u32, keys })
    }
}

struct Keyed<T>(T, Vec<Key>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Keyed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(KeyedVisitor(PhantomData))
    }
}

struct KeyedVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for KeyedVisitor<T> {
    type Value = Keyed<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Keyed<T>, A::Error> {
        let mut keys = Vec::new();
        let value = T::deserialize(Recorder { map, keys: &mut keys, fields: &[] })?;
        Ok(Keyed(value, keys))
    }
}

/// Learns a derived struct's field names from it, and hands it only those.
struct Recorder<'a, A> {
    map: A,
    keys: &'a mut Vec<Key>,
    fields: &'static [&'static str],
}

impl<'de, A: MapAccess<'de>> Deserializer<'de> for Recorder<'_, A> {
    type Error = A::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, A::Error> {
        visitor.visit_map(Self { fields, ..self })
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, A::Error> {
        MapAccessDeserializer::new(self.map).deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Recorder<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        while let Some(Spanned::<String> { value: name, defined, .. }) = self.map.next_key()? {
            let known = self.fields.contains(&name.as_str());
            self.keys.push(Key { name: name.clone(), line: defined.line() as u32, known });
            if known {
                return seed.deserialize(name.into_deserializer()).map(Some);
            }
            self.map.next_value::<IgnoredAny>()?;
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.map.next_value_seed(seed)
    }
}
