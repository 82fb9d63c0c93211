//! Reads a network namespace's links, addresses and routes.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

use futures_util::{StreamExt, TryStreamExt};
use rtnetlink::packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage, AddressScope};
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage, LinkXdp};
use rtnetlink::packet_route::nsid::{NsidAttribute, NsidMessage};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteVia};
use rtnetlink::{Handle, RouteMessageBuilder};

use super::record::Allowed;
use crate::sys::netns::NetNs;

#[derive(Clone, Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub reach: Reach,
    pub has_xdp: bool,
    pub received_packets: u64,
}

/// Where a link's packets can go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Nowhere, or only onto another link of the same namespace.
    Inside,
    /// To the veth with this index, in the namespace that this one knows by `nsid`.
    Veth { nsid: i32, index: u32 },
    /// Out, by a way that has no host end for tc. It holds the link's kind.
    Unfenceable(String),
}

/// Every link but loopback.
pub fn all(netns: &NetNs) -> io::Result<Vec<Link>> {
    let messages: Vec<_> =
        netns.netlink(async |netlink| netlink.link().get().execute().try_collect().await)?;
    Ok(messages
        .into_iter()
        .filter(|link| !link.header.flags.contains(LinkFlags::Loopback))
        .map(parse)
        .collect())
}

pub fn one(netns: &NetNs, index: u32) -> io::Result<Link> {
    let message =
        netns.netlink(async |netlink| netlink.link().get().match_index(index).execute().try_next().await)?;
    message.map(parse).ok_or_else(|| nix::Error::ENODEV.into())
}

fn parse(message: LinkMessage) -> Link {
    let index = message.header.index;
    let mut link =
        Link { index, name: String::new(), reach: Reach::Inside, has_xdp: false, received_packets: 0 };
    let (mut kind, mut nsid, mut peer) = (None, None, None);
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Link(index) => peer = Some(index),
            LinkAttribute::LinkNetNsId(id) => nsid = Some(id),
            LinkAttribute::Stats64(stats) => link.received_packets = stats.rx_packets,
            LinkAttribute::Xdp(parts) => {
                link.has_xdp = parts.iter().any(|part| {
                    use LinkXdp::{DrvProgId, HwProgId, ProgId, SkbProgId};
                    matches!(part, ProgId(_) | DrvProgId(_) | SkbProgId(_) | HwProgId(_))
                });
            }
            LinkAttribute::LinkInfo(parts) => {
                kind = parts
                    .into_iter()
                    .find_map(|part| if let LinkInfo::Kind(kind) = part { Some(kind) } else { None });
            }
            _ => {}
        }
    }
    // The kernel puts some of these tunnels in every namespace. Without an nsid they send from this one.
    const INSIDE: &[&str] = &[
        "veth", "dummy", "bridge", "ipip", "sit", "gre", "gretap", "erspan", "ip6gre", "ip6tnl", "vti",
        "vti6",
    ];
    link.reach = match (kind, nsid) {
        (Some(InfoKind::Veth), Some(nsid)) => Reach::Veth { nsid, index: peer.unwrap_or(index) },
        (Some(kind), None) if INSIDE.contains(&kind.to_string().as_str()) => Reach::Inside,
        (kind, _) => Reach::Unfenceable(kind.map_or("device".into(), |kind| kind.to_string())),
    };
    link
}

/// The first of `candidates` that `netns` knows by `nsid`.
pub fn with_nsid(
    netns: &NetNs,
    nsid: i32,
    candidates: impl Iterator<Item = NetNs> + Send,
) -> io::Result<Option<NetNs>> {
    netns.netlink(async |netlink| {
        for candidate in candidates {
            let mut query = NsidMessage::default();
            query.attributes.push(NsidAttribute::Fd(candidate.as_fd().as_raw_fd().cast_unsigned()));
            let mut request = NetlinkMessage::from(RouteNetlinkMessage::GetNsId(query));
            request.header.flags = NLM_F_REQUEST;
            let answer = netlink.clone().request(request)?.next().await.map(|message| message.payload);
            if let Some(NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewNsId(answer))) = answer
                && answer.attributes.contains(&NsidAttribute::Id(nsid))
            {
                return Ok(Some(candidate));
            }
        }
        Ok(None)
    })
}

/// The link, addresses and routers by which the namespace reaches `peers`. `link` is 0 if it cannot.
pub fn path_to(netns: &NetNs, peers: &[IpAddr]) -> io::Result<Allowed> {
    netns.netlink(async |netlink| {
        let mut path = Allowed::default();
        for &peer in peers {
            let Some((link, gateway)) = route(netlink, peer).await else { continue };
            if path.link == 0 {
                path.link = link;
            }
            path.gateways.extend(gateway.filter(|ip| link == path.link && !path.gateways.contains(ip)));
        }
        let addresses: Vec<AddressMessage> = netlink.address().get().execute().try_collect().await?;
        let own = addresses.iter().filter(|address| {
            address.header.index == path.link && address.header.scope == AddressScope::Universe
        });
        for address in own {
            let value = |local: bool| {
                address.attributes.iter().find_map(|attribute| match attribute {
                    AddressAttribute::Local(ip) => Some(*ip),
                    AddressAttribute::Address(ip) if !local => Some(*ip),
                    _ => None,
                })
            };
            // One address of each family.
            let is_new = |ip: &IpAddr| path.sources.iter().all(|known| known.is_ipv4() != ip.is_ipv4());
            let ip = value(true).or_else(|| value(false)).filter(is_new);
            path.sources.extend(ip);
        }
        Ok(path)
    })
}

async fn route(netlink: &Handle, to: IpAddr) -> Option<(u32, Option<IpAddr>)> {
    let bits = if to.is_ipv4() { 32 } else { 128 };
    let query = RouteMessageBuilder::<IpAddr>::new().destination_prefix(to, bits).ok()?.build();
    let route = netlink.route().get(query).execute().try_next().await.ok()??;
    let (mut link, mut gateway) = (None, None);
    for attribute in route.attributes {
        match attribute {
            RouteAttribute::Oif(index) => link = Some(index),
            RouteAttribute::Gateway(RouteAddress::Inet(ip)) => gateway = Some(ip.into()),
            RouteAttribute::Gateway(RouteAddress::Inet6(ip)) | RouteAttribute::Via(RouteVia::Inet6(ip)) => {
                gateway = Some(ip.into());
            }
            _ => {}
        }
    }
    Some((link?, gateway))
}

/// How many packets the kernel itself has sent on a link to set up IPv6.
pub fn housekeeping_sent(netns: &NetNs, link: &str) -> io::Result<u64> {
    const COUNTERS: [&str; 3] =
        ["Icmp6OutRouterSolicits", "Icmp6OutNeighborSolicits", "Icmp6OutMLDv2Reports"];
    // The file is missing where IPv6 is off.
    let read =
        || std::fs::read_to_string(format!("/proc/thread-self/net/dev_snmp6/{link}")).unwrap_or_default();
    let text = netns.visit(read)?;
    let counters = text.lines().filter_map(|line| line.split_once(char::is_whitespace));
    Ok(counters
        .filter(|(name, _)| COUNTERS.contains(name))
        .filter_map(|(_, n)| n.trim().parse::<u64>().ok())
        .sum())
}
