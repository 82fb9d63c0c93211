//! A network namespace's routing netlink. The kernel answers within the call, so nothing here waits.

use std::io;
use std::net::Ipv4Addr;

use rtnetlink::packet_core::{
    Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REQUEST, NetlinkDeserializable,
    NetlinkMessage, NetlinkPayload,
};
use rtnetlink::packet_route::RouteNetlinkMessage as Route;
use rtnetlink::sys::Socket;
use rtnetlink::{AddressMessageBuilder, LinkUnspec};

use super::netns::NetNs;

pub struct Netlink(Socket);

impl Netlink {
    pub fn open(netns: &NetNs) -> io::Result<Self> {
        Ok(Self(netns.visit(|| Socket::new(libc::NETLINK_ROUTE))??))
    }

    /// Asks for one thing.
    pub fn get<T: NetlinkDeserializable>(&self, request: Route) -> io::Result<T> {
        self.ask(request, 0)?.pop().ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    /// Asks for all things of a kind.
    pub fn list<T: NetlinkDeserializable>(&self, request: Route) -> io::Result<Vec<T>> {
        self.ask(request, NLM_F_DUMP)
    }

    /// Makes or changes something.
    pub fn change(&self, request: Route) -> io::Result<()> {
        self.ask::<Route>(request, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }

    pub fn bring_up(&self, link: u32) -> io::Result<()> {
        self.change(Route::SetLink(LinkUnspec::new_with_ifindex(link).up().build()))
    }

    pub fn add_address(&self, link: u32, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
        let address = AddressMessageBuilder::<Ipv4Addr>::new().ifindex(link).address(address, prefix);
        self.change(Route::NewAddress(address.build()))
    }

    fn ask<T: NetlinkDeserializable>(&self, request: Route, flags: u16) -> io::Result<Vec<T>> {
        let mut request = NetlinkMessage::from(request);
        request.header.flags = NLM_F_REQUEST | flags;
        let mut bytes = Vec::new();
        request.emit(&mut bytes).map_err(io::Error::other)?;
        self.0.send(&bytes, 0)?;

        let mut answers = Vec::new();
        loop {
            let (datagram, sender) = self.0.recv_from_full()?;
            // A process in the namespace may write to this socket too.
            let mut rest = if sender.port_number() == 0 { &datagram[..] } else { &[] };
            while !rest.is_empty() {
                let message = NetlinkMessage::<T>::deserialize(rest).map_err(io::Error::other)?;
                rest = rest.get(message.header.length.next_multiple_of(4) as usize..).unwrap_or_default();
                match message.payload {
                    NetlinkPayload::InnerMessage(answer) if flags == NLM_F_DUMP => answers.push(answer),
                    NetlinkPayload::InnerMessage(answer) => return Ok(vec![answer]),
                    NetlinkPayload::Error(error) if !error.is_ack() => return Err(error.to_io()),
                    NetlinkPayload::Done(done) if let Some(code @ ..0) = done.code => {
                        return Err(io::Error::from_raw_os_error(-code));
                    }
                    _ => return Ok(answers),
                }
            }
        }
    }
}
