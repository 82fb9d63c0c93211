use std::io::Read;

use socket2::{Domain, Protocol, Socket, Type};
use tenuo_ebpf::judge::{ETHER_ARP, ETHER_IPV4, ETHER_IPV6};

/// A listener for every frame that gets past tc into the caller's network namespace.
///
/// A packet socket for all protocols would see frames before tc does, so there is one for each protocol.
pub struct Wire(Vec<Socket>);

impl Wire {
    /// An EtherType for experiments.
    pub const OTHER: u16 = 0x88b5;

    pub fn listen() -> Self {
        let open = |ether_type: u16| {
            let protocol = Protocol::from(i32::from(ether_type.to_be()));
            let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(protocol)).unwrap();
            socket.set_recv_buffer_size(1 << 20).unwrap();
            socket
        };
        Self([ETHER_IPV4, ETHER_IPV6, ETHER_ARP, Self::OTHER].map(open).into())
    }

    /// The frames since the last call. A veth delivers a frame before the sender's call returns.
    pub fn frames(&self) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        for mut socket in &self.0 {
            let mut buffer = [0; 2048];
            while let Ok(size) = socket.read(&mut buffer) {
                frames.push(buffer[..size].to_vec());
            }
        }
        frames
    }

    /// How many frames since the last call carry the payload that probes send.
    pub fn probes(&self) -> usize {
        self.frames().iter().filter(|frame| frame.windows(11).any(|bytes| bytes == b"tenuo-probe")).count()
    }
}
