//! The veth between a workload's network namespace and its supervisor's. Neither has any other link.

use std::fs;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockType, SockaddrIn, bind, setsockopt, socket, sockopt,
};
use rtnetlink::packet_route::RouteNetlinkMessage::{NewLink, NewRoute};
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{LinkUnspec, LinkVeth, RouteMessageBuilder};

use crate::sandbox::{PROXY, WORKLOAD};
use crate::sys::netlink::Netlink;
use crate::sys::netns::{LOOPBACK, NetNs};

// With one index for both ends, the kernel can take a second to notice that the link is up.
const SUPERVISOR_END: u32 = 2;
const WORKLOAD_END: u32 = 3;

/// The proxy's listener. It is bound before its address exists, so that the proxy can start early.
pub(super) fn listen(supervisor: &NetNs) -> io::Result<TcpListener> {
    let socket = supervisor
        .visit(|| socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None))??;
    setsockopt(&socket, sockopt::IpFreebind, &true)?;
    bind(socket.as_raw_fd(), &SockaddrIn::from(PROXY))?;
    nix::sys::socket::listen(&socket, Backlog::MAXCONN)?;
    Ok(socket.into())
}

pub(super) fn connect(supervisor: &NetNs, workload: &NetNs) -> io::Result<()> {
    supervisor.visit(quiet_ipv6)??;
    workload.visit(quiet_ipv6)??;
    let peer =
        LinkUnspec::new_with_name("eth0").ifindex(WORKLOAD_END).setns_by_fd(workload.as_fd().as_raw_fd());
    let veth =
        LinkVeth::new("veth-h", "eth0").set_info_data(InfoData::Veth(vec![InfoVeth::Peer(peer.build())]));
    let (outside, inside) = (Netlink::open(supervisor)?, Netlink::open(workload)?);
    outside.change(NewLink(veth.ifindex(SUPERVISOR_END).up().build()))?;
    outside.add_address(SUPERVISOR_END, *PROXY.ip(), 24)?;
    inside.bring_up(LOOPBACK)?;
    inside.bring_up(WORKLOAD_END)?;
    inside.add_address(WORKLOAD_END, WORKLOAD, 24)?;
    inside.change(NewRoute(RouteMessageBuilder::<Ipv4Addr>::new_static().gateway(*PROXY.ip()).build()))
}

/// Keeps the kernel's own IPv6 chatter off new links, where the fence would record it as attempts.
fn quiet_ipv6() -> io::Result<()> {
    match fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
