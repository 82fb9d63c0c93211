//! Ties a fault in the configuration to its line.

use std::path::Path;

use regex::{Captures, Regex};
use toml::de::DeTable;

use crate::userfile::folder_of;

/// The line, under the top-level `key`, that names the file of which `complaint` speaks; or else `key`'s own.
pub fn find(path: &Path, text: &str, key: &str, complaint: &str) -> Option<usize> {
    let document = DeTable::parse(text).ok()?.into_inner();
    let (name, value) = document.get_key_value(key)?;
    let values = value.get_ref().as_table().into_iter().flat_map(|table| table.values());
    let named = values.filter_map(|value| {
        let file = folder_of(path).join(value.get_ref().as_str().filter(|it| !it.is_empty())?);
        complaint.contains(file.to_str()?).then(|| (file.as_os_str().len(), value.span().start))
    });
    let start = named.max().map_or(name.span().start, |(_, start)| start);
    Some(text.get(..start)?.matches('\n').count() + 1)
}

/// A parser's message quotes the line, and ends up in logs.
pub fn without_passwords(message: &str) -> String {
    let Ok(userinfo) = Regex::new(r"://([^\s]*)@") else { return String::new() };
    userinfo.replace_all(message, |found: &Captures| format!("://{}@", "*".repeat(found[1].len()))).into()
}
