//! What every proxy does to the headers that it passes on.

use http::{HeaderMap, HeaderName, header};

/// Drops the headers that concern only one connection.
pub fn end_to_end(mut headers: HeaderMap) -> HeaderMap {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<HeaderName> =
        listed.flat_map(|it| it.split(',')).filter_map(|it| it.trim().parse().ok()).collect();
    let fixed = "connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer \
                 transfer-encoding upgrade";
    for name in listed.iter().map(HeaderName::as_str).chain(fixed.split_whitespace()) {
        headers.remove(name);
    }
    headers
}
