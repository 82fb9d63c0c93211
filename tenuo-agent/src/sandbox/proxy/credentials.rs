//! Replaces placeholders with credentials, in a request's headers, path and query.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderValue;
use http::request::Parts;
use percent_encoding::utf8_percent_encode;

use super::refusal::Refusal;
use crate::sandbox::rules::{RESERVED, Target};
use crate::sandbox::spec::{Credential, PLACEHOLDER};

/// As clients put it in a query.
const ESCAPED_PLACEHOLDERS: [&str; 2] = ["openshell%3Aresolve%3Aenv%3A", "openshell%3aresolve%3aenv%3a"];

/// Sets the request's URI from `target`. A placeholder of any credential but the `bound` ones is refused.
/// The workload chooses whether there is `tls`, and without it the server is not verified.
pub fn attach(
    bound: &[&(Credential, String)],
    tls: bool,
    target: &Target,
    head: &mut Parts,
) -> Result<(), Refusal> {
    let secret = |name: &str| match bound.iter().find(|(credential, _)| credential.variable == name) {
        Some((credential, secret)) if tls || credential.over_http => Ok(secret.clone()),
        Some((credential, _)) => Err(Refusal::Cleartext(credential.provider.clone())),
        None => Err(Refusal::Credential),
    };
    let uri = target.for_upstream();
    let escaped = |name: &str| Ok(utf8_percent_encode(&secret(name)?, RESERVED).to_string());
    let unescaped = ESCAPED_PLACEHOLDERS.iter().fold(uri.clone(), |uri, it| uri.replace(it, PLACEHOLDER));
    let uri = replace(&unescaped, escaped)?.unwrap_or(uri);
    head.uri = uri.parse().map_err(Refusal::malformed)?;

    for value in head.headers.values_mut() {
        let Ok(text) = value.to_str() else { continue };
        let replaced = match basic(text) {
            Some(pair) => {
                replace(&pair, secret)?.map(|pair| format!("Basic {}", BASE64_STANDARD.encode(pair)))
            }
            None => replace(text, secret)?,
        };
        if let Some(text) = replaced {
            *value = HeaderValue::try_from(text).map_err(Refusal::malformed)?;
            value.set_sensitive(true);
        }
    }
    Ok(())
}

/// The `user:password` of a Basic authorization.
fn basic(value: &str) -> Option<String> {
    let (_, encoded) = value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()
}

/// Gives `None` for a text without placeholders.
fn replace(text: &str, secret: impl Fn(&str) -> Result<String, Refusal>) -> Result<Option<String>, Refusal> {
    let Some((start, rest)) = text.split_once(PLACEHOLDER) else { return Ok(None) };
    let mut replaced = String::from(start);
    for piece in rest.split(PLACEHOLDER) {
        let (name, after) = piece
            .split_at(piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(piece.len()));
        replaced.extend([&secret(name)?, after]);
    }
    Ok(Some(replaced))
}
