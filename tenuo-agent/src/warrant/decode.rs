//! Reads a chain's text, in the forms that Tenuo's SDKs write.
//!
//! Tenuo copies a value once for each level that it is nested, before it looks at any signature. So the
//! nesting is checked here, on the very bytes that it is then given.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, BASE64_URL_SAFE_NO_PAD, Engine};
use ciborium::Value;
use ciborium::de::{Error, from_reader_with_recursion_limit as read_up_to};
use serde::de::IgnoredAny;
use tenuo::meta_envelope::WARRANT_STRING_MAX;
use tenuo::{APPROVAL_GATE_EXTENSION_KEY, Warrant, wire};

use super::ChainError;

/// The most that a warrant's bytes times its levels may be.
const MAX_COPIED: usize = 1 << 20;
/// The decoder itself stops at 256 levels.
const ALWAYS_SHALLOW: usize = MAX_COPIED / 256;

/// At least one warrant, each signed by its issuer, from base64 of either alphabet or from PEM.
pub fn decode_links(text: &str) -> Result<Vec<Warrant>, ChainError> {
    if text.len() > WARRANT_STRING_MAX {
        return Err(ChainError::TooLarge);
    }
    let Some((_, blocks)) = text.split_once("-----BEGIN TENUO") else { return decode_block(text) };
    let mut links = Vec::new();
    for block in blocks.split("-----BEGIN TENUO") {
        let body = block.split_once("-----").and_then(|(_, rest)| rest.split_once("-----END TENUO"));
        links.extend(decode_block(body.ok_or(ChainError::Malformed)?.0)?);
    }
    Ok(links)
}

fn decode_block(text: &str) -> Result<Vec<Warrant>, ChainError> {
    let compact: String = text.split_whitespace().collect();
    let engines = [&BASE64_STANDARD, &BASE64_URL_SAFE_NO_PAD, &BASE64_URL_SAFE];
    let bytes = engines.iter().find_map(|it| it.decode(&compact).ok()).ok_or(ChainError::Malformed)?;
    if bytes.len() > ALWAYS_SHALLOW {
        payloads(&bytes).ok_or(ChainError::Malformed)?.iter().try_for_each(|it| check_nesting(it))?;
    }
    let links = wire::decode_stack(&bytes).map(|stack| stack.0);
    let links =
        links.or_else(|_| wire::decode(&bytes).map(|it| vec![it])).map_err(|_| ChainError::Malformed)?;
    let mut gates = links.iter().filter_map(|link| link.extension(APPROVAL_GATE_EXTENSION_KEY));
    gates.try_for_each(|it| check_nesting(it))?;
    Ok(links)
}

/// A warrant is `[version, payload, signature]`, and a chain is a list of those.
fn payloads(bytes: &[u8]) -> Option<Vec<Vec<u8>>> {
    let outer: Value = read_up_to(bytes, 8).ok()?;
    let items = outer.as_array()?;
    let links = if items.first()?.is_integer() { std::slice::from_ref(&outer) } else { items };
    let payload = |link: &Value| {
        let payload = link.as_array()?.get(1)?;
        payload.as_bytes().cloned().or_else(|| payload.deserialized().ok())
    };
    links.iter().map(payload).collect()
}

fn check_nesting(cbor: &[u8]) -> Result<(), ChainError> {
    if cbor.len() <= ALWAYS_SHALLOW {
        return Ok(());
    }
    match read_up_to(cbor, MAX_COPIED / cbor.len()) {
        Ok(IgnoredAny) => Ok(()),
        Err(Error::RecursionLimitExceeded) => Err(ChainError::TooDeep),
        Err(_) => Err(ChainError::Malformed),
    }
}
