//! Refuses a request whose length two servers could read differently.
//!
//! hyper refuses most of those itself. Given both `Content-Length` and `Transfer-Encoding` it drops the
//! first without a trace, so the bytes are watched for that on their way in.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http::{HeaderMap, header};
use tokio::io::AsyncRead;
use tokio_util::io::InspectReader;

use super::refusal::Refusal;

const LENGTH: &[u8] = b"content-length:";
const ENCODING: &[u8] = b"transfer-encoding:";

/// Set once a block of header lines on a connection has held both.
#[derive(Clone, Default)]
pub struct Suspicion(Arc<AtomicBool>);

pub fn check(headers: &HeaderMap, suspicion: &Suspicion) -> Result<(), Refusal> {
    match headers.get_all(header::TRANSFER_ENCODING).iter().collect::<Vec<_>>()[..] {
        [] => Ok(()),
        _ if suspicion.0.load(Ordering::Relaxed) => {
            Err(Refusal::malformed("send Content-Length or Transfer-Encoding, not both"))
        }
        [only] if only.as_bytes().eq_ignore_ascii_case(b"chunked") => Ok(()),
        _ => Err(Refusal::malformed("Transfer-Encoding must be just `chunked`")),
    }
}

pub fn watch<S: AsyncRead>(stream: S) -> (InspectReader<S, impl FnMut(&[u8])>, Suspicion) {
    let mut scanner = Scanner::default();
    let suspicion = scanner.suspicion.clone();
    (InspectReader::new(stream, move |bytes| scanner.scan(bytes)), suspicion)
}

#[derive(Default)]
struct Scanner {
    /// The start of the line that is being read.
    line: Vec<u8>,
    has_length: bool,
    has_encoding: bool,
    suspicion: Suspicion,
}

impl Scanner {
    fn scan(&mut self, mut bytes: &[u8]) {
        loop {
            let end = memchr::memchr(b'\n', bytes);
            let part = &bytes[..end.unwrap_or(bytes.len())];
            self.line.extend(part.iter().take(ENCODING.len() - self.line.len()).map(u8::to_ascii_lowercase));
            let Some(end) = end else { return };
            let in_block = !matches!(&*self.line, b"" | b"\r");
            self.has_length = in_block && (self.has_length || self.line.starts_with(LENGTH));
            self.has_encoding = in_block && (self.has_encoding || self.line.starts_with(ENCODING));
            if self.has_length && self.has_encoding {
                self.suspicion.0.store(true, Ordering::Relaxed);
            }
            self.line.clear();
            bytes = &bytes[end + 1..];
        }
    }
}
