//! Messages between a sandbox's processes: one line of JSON each, over a socket pair.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::error::{Result, Step};

/// Bounds what a process that has been taken over can make the keeper hold.
const MAX_MESSAGE_BYTES: u64 = 256 << 10;

/// What the proxy asks the keeper. Each gets one answer.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Question {
    /// Who connected from this port? The answer is a `Result<Caller, String>`.
    Caller { port: u16 },
    /// A token for this middleware. The answer is an `Option<String>`.
    Token { middleware: String },
}

pub(super) struct Link {
    socket: Arc<UnixStream>,
    reader: BufReader<Shared>,
}

struct Shared(Arc<UnixStream>);

impl Read for Shared {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(buffer)
    }
}

impl Link {
    pub fn pair() -> Result<(Self, Self)> {
        let (one, other) = UnixStream::pair().step("make a socket pair")?;
        Ok((Self::new(one.into()), Self::new(other.into())))
    }

    fn new(socket: Arc<UnixStream>) -> Self {
        Self { reader: BufReader::new(Shared(socket.clone())), socket }
    }

    pub fn descriptor(&self) -> Arc<UnixStream> {
        self.socket.clone()
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        (&*self.socket).write_all(&encode(message)?)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.receive_up_to(MAX_MESSAGE_BYTES)
    }

    pub fn receive_up_to<T: DeserializeOwned>(&mut self, limit: u64) -> io::Result<T> {
        let mut line = Vec::new();
        if (&mut self.reader).take(limit).read_until(b'\n', &mut line)? == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it has ended"));
        }
        if line.last() != Some(&b'\n') {
            // The rest must not pass for the next message.
            self.reader.skip_until(b'\n')?;
            return Err(io::Error::other(format!(
                "a message was cut short, or is longer than {limit} bytes"
            )));
        }
        Ok(serde_json::from_slice(&line)?)
    }

    /// Waits for a child's report on its start.
    pub fn started<T: DeserializeOwned>(&mut self, child: &str) -> Result<T> {
        self.receive::<Result<T>>().step(format_args!("hear from the sandbox's {child}"))?
    }

    pub fn close(&self) {
        // It fails only if the other side has gone, which is as good.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

pub(super) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_is_too_long_costs_only_itself() {
        let (one, mut other) = Link::pair().unwrap();
        ["short", "far too long", "next"].iter().for_each(|message| one.send(message).unwrap());
        let received = [(); 3].map(|()| other.receive_up_to::<String>(8).ok());
        assert_eq!(received, [Some("short".into()), None, Some("next".into())]);
    }
}
