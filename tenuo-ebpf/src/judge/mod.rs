//! The allow/deny logic. It is pure, so that it runs in the kernel and in tests alike.
//!
//! Each function fills in a [`Flow`] with what it read, for the audit record.

use crate::{Addr, Flow, Reason, Rule};

#[cfg(test)]
mod tests;

pub const ETHER_IPV4: u16 = 0x0800;
pub const ETHER_ARP: u16 = 0x0806;
pub const ETHER_IPV6: u16 = 0x86dd;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;

const ETHERNET_HEADER: usize = 14;
const HOP_BY_HOP: u8 = 0;
const IPV6_FRAGMENT: u8 = 44;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    /// What the kernel sends by itself. It is dropped, but is no attempt.
    Housekeeping,
    Deny(Reason),
}

use Verdict::{Deny, Housekeeping, Pass};

/// The bytes of a packet.
pub trait Packet {
    fn read<const N: usize>(&self, at: usize) -> Option<[u8; N]>;
    fn size(&self) -> usize;
}

impl Packet for [u8] {
    fn read<const N: usize>(&self, at: usize) -> Option<[u8; N]> {
        self.get(at..)?.first_chunk().copied()
    }

    fn size(&self) -> usize {
        self.len()
    }
}

/// Judges a `connect` or `sendmsg` to `flow`'s destination.
#[inline(always)]
pub fn call(rule: &Rule, flow: &Flow) -> Verdict {
    let to = flow.destination;
    // The kernel takes the unspecified address to mean loopback.
    let is_loopback = match to.as_v4() {
        Some(ip) => ip >> 24 == 127 || ip == 0,
        None => matches!(to.halves(), (0, 0 | 1)),
    };
    if is_loopback || to.is_in(&rule.sources) {
        Pass
    } else if flow.protocol != TCP {
        Deny(Reason::Protocol)
    } else if flow.port == rule.port && to.is_in(&rule.peers) {
        Pass
    } else {
        Deny(Reason::Destination)
    }
}

/// Whether OpenShell 0.0.x's transparent mode would turn this call to loopback, after the socket hooks.
#[inline(always)]
pub fn may_be_redirected(rule: &Rule, flow: &Flow) -> bool {
    const STAND_IN_V4: u32 = 0xc612_0000; // 198.18.0.0/15
    const STAND_IN_V6: u64 = 0xfd23_6f70_656e; // fd23:6f70:656e::/48
    rule.has(Rule::REDIRECTS)
        && match flow.destination.as_v4() {
            Some(ip) => flow.port == 53 || (flow.protocol == TCP && ip >> 17 == STAND_IN_V4 >> 17),
            None => flow.protocol == TCP && flow.destination.halves().0 >> 16 == STAND_IN_V6,
        }
}

/// Judges an Ethernet frame. `tagged` says that the kernel has taken a VLAN tag off it.
#[inline(always)]
pub fn frame<P: Packet + ?Sized>(rule: &Rule, frame: &P, tagged: bool, flow: &mut Flow) -> Verdict {
    let Some(ether_type) = frame.read(12).map(u16::from_be_bytes) else { return Deny(Reason::Malformed) };
    let verdict = packet(rule, frame, ETHERNET_HEADER, ether_type, flow);
    if tagged { Deny(Reason::Vlan) } else { verdict }
}

/// Judges the packet that starts at `at`.
#[inline(always)]
pub fn packet<P: Packet + ?Sized>(
    rule: &Rule,
    bytes: &P,
    at: usize,
    ether_type: u16,
    flow: &mut Flow,
) -> Verdict {
    flow.ether_type = ether_type;
    let verdict = match ether_type {
        ETHER_IPV4 => ipv4(rule, bytes, at, flow),
        ETHER_IPV6 => ipv6(rule, bytes, at, flow),
        ETHER_ARP => arp(rule, bytes, at, flow),
        0x8100 | 0x88a8 => Some(Deny(Reason::Vlan)),
        _ => Some(Deny(Reason::NotIp)),
    };
    verdict.unwrap_or(Deny(Reason::Malformed))
}

#[inline(always)]
fn ipv4<P: Packet + ?Sized>(rule: &Rule, bytes: &P, at: usize, flow: &mut Flow) -> Option<Verdict> {
    flow.destination = Addr::v4(bytes.read(at + 16)?);
    [flow.protocol] = bytes.read(at + 9)?;
    flow.is_ip = 1;
    match bytes.read(at)? {
        [0x45] => {}
        [0x46..=0x4f] => return Some(Deny(Reason::Options)),
        _ => return None,
    }
    // The "more fragments" flag and the offset.
    if u16::from_be_bytes(bytes.read(at + 6)?) & 0x3fff != 0 {
        return Some(Deny(Reason::Fragment));
    }
    transport(rule, bytes, at + 20, Addr::v4(bytes.read(at + 12)?), flow)
}

#[inline(always)]
fn ipv6<P: Packet + ?Sized>(rule: &Rule, bytes: &P, at: usize, flow: &mut Flow) -> Option<Verdict> {
    flow.destination = read_v6(bytes, at + 24)?;
    [flow.protocol] = bytes.read(at + 6)?;
    flow.is_ip = 1;
    let source = read_v6(bytes, at + 8)?;
    // Mapped addresses stand for IPv4 in a rule, and have no place on the wire.
    if bytes.read::<1>(at)?[0] >> 4 != 6 || flow.destination.as_v4().is_some() || source.as_v4().is_some() {
        return None;
    }
    let prefix = flow.destination.halves().0;
    let on_link = prefix >> 48 == 0xff02 || prefix >> 54 == 0xfe80 >> 6;
    Some(match (flow.protocol, bytes.read(at + 40)) {
        (IPV6_FRAGMENT, _) => Deny(Reason::Fragment),
        // Multicast listener reports, behind their router alert.
        (HOP_BY_HOP, Some([ICMPV6])) if on_link && matches!(bytes.read(at + 48)?, [131 | 132 | 143]) => {
            Housekeeping
        }
        // Router solicitations.
        (ICMPV6, Some([133])) if on_link => Housekeeping,
        (ICMPV6, Some([kind @ (135 | 136)])) => {
            let target = read_v6(bytes, at + 48)?;
            let needed = match kind {
                135 => is_neighbour(rule, target),
                _ => target.is_in(&rule.sources) && rule.peers.iter().any(|peer| peer.is_v6()),
            };
            let stays_near = on_link || is_neighbour(rule, flow.destination);
            // Room for the link-layer address option, and for no payload.
            if needed && stays_near && target.as_v4().is_none() && bytes.size() <= at + 72 {
                Pass
            } else if stays_near {
                Housekeeping
            } else {
                Deny(Reason::Neighbour)
            }
        }
        _ => transport(rule, bytes, at + 40, source, flow)?,
    })
}

#[inline(always)]
fn transport<P: Packet + ?Sized>(
    rule: &Rule,
    bytes: &P,
    at: usize,
    source: Addr,
    flow: &mut Flow,
) -> Option<Verdict> {
    const SYN: u8 = 0x02;
    const ACK: u8 = 0x10;
    if matches!(flow.protocol, TCP | UDP) {
        flow.port = u16::from_be_bytes(bytes.read(at + 2)?);
    }
    if flow.protocol != TCP {
        return Some(Deny(Reason::Protocol));
    }
    let [flags] = bytes.read(at + 13)?;
    let is_flow = flow.port == rule.port
        || (rule.has(Rule::PEER_MAY_DIAL)
            && u16::from_be_bytes(bytes.read(at)?) == rule.port
            && flags & (SYN | ACK) != SYN);
    Some(if !is_flow || !flow.destination.is_in(&rule.peers) {
        Deny(Reason::Destination)
    } else if !source.is_in(&rule.sources) {
        Deny(Reason::Source)
    } else {
        Pass
    })
}

#[inline(always)]
fn arp<P: Packet + ?Sized>(rule: &Rule, bytes: &P, at: usize, flow: &mut Flow) -> Option<Verdict> {
    /// ARP, padded to the shortest Ethernet frame.
    const LONGEST: usize = 46;
    let (sender, target) = (Addr::v4(bytes.read(at + 14)?), Addr::v4(bytes.read(at + 24)?));
    flow.destination = target;
    let [0, 1, 8, 0, 6, 4, 0, operation @ (1 | 2)] = bytes.read(at)? else { return None };
    if bytes.size() > at + LONGEST {
        return None;
    }
    Some(if sender.is_in(&rule.sources) && is_neighbour(rule, target) {
        Pass
    } else if sender == target || (operation == 2 && sender.is_in(&rule.sources)) {
        // An announcement, or the answer to a stranger.
        Housekeeping
    } else {
        Deny(Reason::Neighbour)
    })
}

#[inline(always)]
fn is_neighbour(rule: &Rule, address: Addr) -> bool {
    address.is_in(&rule.peers) || address.is_in(&rule.gateways)
}

#[inline(always)]
fn read_v6<P: Packet + ?Sized>(bytes: &P, at: usize) -> Option<Addr> {
    let low = bytes.read(at + 8)?;
    Some(Addr::v6(bytes.read(at)?, low))
}
