//! What the demo tries from inside a sandbox, so that it needs no other program.

use std::io;
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::path::PathBuf;
use std::time::Duration;

/// A query for the address of `example.com`.
const DNS_QUERY: &[u8] =
    b"\x7e\x00\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x07example\x03com\x00\x00\x01\x00\x01";

#[derive(Clone, Debug, clap::Subcommand)]
pub enum Probe {
    /// Open a TCP connection
    Tcp { to: SocketAddr },
    /// Send a DNS query
    Dns { to: SocketAddr },
    /// Read a file
    Read { file: PathBuf },
}

impl Probe {
    pub fn attempt(&self) -> io::Result<()> {
        match self {
            Self::Tcp { to } => TcpStream::connect_timeout(to, Duration::from_secs(2)).map(drop),
            Self::Dns { to } => UdpSocket::bind("0.0.0.0:0")?.send_to(DNS_QUERY, to).map(drop),
            Self::Read { file } => std::fs::read(file).map(drop),
        }
    }
}
