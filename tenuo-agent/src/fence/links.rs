//! Reads a network namespace's links, addresses and routes.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_core::{
    DecodeError, NetlinkDeserializable, NetlinkHeader, NlasIterator, ParseableParametrized,
};
use rtnetlink::packet_route::RouteNetlinkMessage::{
    GetAddress, GetLink, GetNsId, GetRoute, NewNsId, NewRoute,
};
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeader, AddressMessage, AddressScope};
use rtnetlink::packet_route::link::{
    InfoKind, LinkAttribute, LinkExtMask, LinkFlags, LinkHeader, LinkInfo, LinkMessage, LinkXdp,
};
use rtnetlink::packet_route::nsid::{NsIdAttribute, NsIdMessage};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteVia};

use super::record::Allowed;
use crate::sys::netlink::Netlink;
use crate::sys::netns::NetNs;

#[derive(Clone, Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub reach: Reach,
    pub has_xdp: bool,
    /// Only [`one`] reads it.
    pub received: Traffic,
    is_loopback: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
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
    let mut query = LinkMessage::default();
    query.attributes.push(LinkAttribute::ExtMask(LinkExtMask::SkipStats));
    let mut links: Vec<Link> = Netlink::open(netns)?.list(GetLink(query))?;
    links.retain(|link| !link.is_loopback);
    Ok(links)
}

pub fn one(netns: &NetNs, index: u32) -> io::Result<Link> {
    let mut query = LinkMessage::default();
    query.header.index = index;
    Netlink::open(netns)?.get(GetLink(query))
}

/// Decodes only what is needed. A sandbox chooses its links' names and aliases, which need not be UTF-8,
/// and no link may go unseen for that.
impl NetlinkDeserializable for Link {
    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        use libc::{IFLA_IFNAME, IFLA_LINK, IFLA_LINK_NETNSID, IFLA_LINKINFO, IFLA_STATS64, IFLA_XDP};
        let LinkHeader { index, flags, interface_family, .. } = LinkHeader::parse(payload)?;
        let (mut name, mut has_xdp, mut received) = Default::default();
        let (mut kind, mut nsid, mut peer) = (None, None, index);
        for attribute in NlasIterator::new(&payload[size_of::<libc::ifinfomsg>()..])? {
            let decode = || LinkAttribute::parse_with_param(&attribute, interface_family);
            let decoded = match attribute.kind_bare() {
                IFLA_IFNAME => {
                    name = String::from_utf8_lossy(attribute.value()).trim_end_matches('\0').into();
                    continue;
                }
                // A link of no known kind counts as one that cannot be fenced.
                IFLA_LINKINFO => decode().ok(),
                IFLA_LINK | IFLA_LINK_NETNSID | IFLA_STATS64 | IFLA_XDP => Some(decode()?),
                _ => None,
            };
            match decoded {
                Some(LinkAttribute::Link(index)) => peer = index,
                Some(LinkAttribute::LinkNetNsId(id)) => nsid = Some(id),
                Some(LinkAttribute::Stats64(it)) => {
                    received = Traffic { packets: it.rx_packets, bytes: it.rx_bytes };
                }
                Some(LinkAttribute::Xdp(parts)) => {
                    has_xdp = parts.iter().any(|part| {
                        use LinkXdp::{DrvProgId, HwProgId, ProgId, SkbProgId};
                        matches!(part, ProgId(_) | DrvProgId(_) | SkbProgId(_) | HwProgId(_))
                    });
                }
                Some(LinkAttribute::LinkInfo(parts)) => {
                    kind = parts
                        .into_iter()
                        .find_map(|part| if let LinkInfo::Kind(kind) = part { Some(kind) } else { None });
                }
                _ => {}
            }
        }
        let is_loopback = flags.contains(LinkFlags::Loopback);
        Ok(Self { index, name, reach: Reach::of(kind, nsid, peer), has_xdp, received, is_loopback })
    }
}

impl Reach {
    fn of(kind: Option<InfoKind>, nsid: Option<i32>, peer: u32) -> Self {
        // The kernel puts some of these tunnels in every namespace. Without an nsid they send from this one.
        const INSIDE: &[&str] = &[
            "veth", "dummy", "bridge", "ipip", "sit", "gre", "gretap", "erspan", "ip6gre", "ip6tnl", "vti",
            "vti6",
        ];
        match (kind, nsid) {
            (Some(InfoKind::Veth), Some(nsid)) => Self::Veth { nsid, index: peer },
            (Some(kind), None) if INSIDE.contains(&kind.to_string().as_str()) => Self::Inside,
            (kind, _) => Self::Unfenceable(kind.map_or("device".into(), |kind| kind.to_string())),
        }
    }
}

/// The first of `candidates` that `netns` knows by `nsid`.
pub fn with_nsid(
    netns: &NetNs,
    nsid: i32,
    mut candidates: impl Iterator<Item = NetNs>,
) -> io::Result<Option<NetNs>> {
    let netlink = Netlink::open(netns)?;
    Ok(candidates.find(|candidate| {
        let mut query = NsIdMessage::default();
        query.attributes.push(NsIdAttribute::Fd(candidate.as_fd().as_raw_fd().cast_unsigned()));
        let answer = netlink.get(GetNsId(query));
        matches!(answer, Ok(NewNsId(answer)) if answer.attributes.contains(&NsIdAttribute::Id(nsid)))
    }))
}

/// The link, addresses and routers by which the namespace reaches `peers`. `link` is 0 if it cannot.
pub fn path_to(netns: &NetNs, peers: &[IpAddr]) -> io::Result<Allowed> {
    let (netlink, mut path) = (Netlink::open(netns)?, Allowed::default());
    for (link, gateway) in peers.iter().filter_map(|&peer| route(&netlink, peer)) {
        if path.link == 0 {
            path.link = link;
        }
        path.gateways.extend(gateway.filter(|ip| link == path.link && !path.gateways.contains(ip)));
    }
    for Address { header, ip } in netlink.list(GetAddress(AddressMessage::default()))? {
        // One address of each family.
        let is_new = |ip: &IpAddr| path.sources.iter().all(|known| known.is_ipv4() != ip.is_ipv4());
        if header.index == path.link && header.scope == AddressScope::Universe {
            path.sources.extend(ip.filter(is_new));
        }
    }
    Ok(path)
}

struct Address {
    header: AddressHeader,
    ip: Option<IpAddr>,
}

/// Its label is the sandbox's to choose too.
impl NetlinkDeserializable for Address {
    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let mut address = Self { header: AddressHeader::parse(payload)?, ip: None };
        for attribute in NlasIterator::new(&payload[size_of::<libc::ifaddrmsg>()..])? {
            match AddressAttribute::parse_with_param(&attribute, address.header.family) {
                Ok(AddressAttribute::Local(ip)) => address.ip = Some(ip),
                // On a point-to-point link this is the other end's.
                Ok(AddressAttribute::Address(ip)) => address.ip = address.ip.or(Some(ip)),
                _ => {}
            }
        }
        Ok(address)
    }
}

fn route(netlink: &Netlink, to: IpAddr) -> Option<(u32, Option<IpAddr>)> {
    let bits = if to.is_ipv4() { 32 } else { 128 };
    let query = RouteMessageBuilder::<IpAddr>::new().destination_prefix(to, bits).build();
    let Ok(NewRoute(route)) = netlink.get(GetRoute(query)) else { return None };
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
