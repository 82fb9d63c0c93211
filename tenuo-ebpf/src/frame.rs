//! Builds Ethernet frames, for test runs of the link program and for tests.

extern crate alloc;

use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::judge::{ETHER_ARP, ETHER_IPV4, ETHER_IPV6, TCP};

pub const SYN: u8 = 0x02;
pub const ACK: u8 = 0x10;

/// A broadcast frame.
pub fn ethernet(ether_type: u16, payload: &[u8]) -> Vec<u8> {
    [&[0xff; 6][..], &[2, 0, 0, 0, 0, 1], &ether_type.to_be_bytes(), payload].concat()
}

/// The frame with a VLAN tag put in.
pub fn tagged(frame: &[u8]) -> Vec<u8> {
    [&frame[..12], &[0x81, 0, 0, 7], &frame[12..]].concat()
}

/// An IP packet: IPv4 if both addresses are, else IPv6. The checksum is left 0.
pub fn ip(from: IpAddr, to: IpAddr, protocol: u8, payload: &[u8]) -> Vec<u8> {
    let v6 = |ip| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    if let (IpAddr::V4(from), IpAddr::V4(to)) = (from, to) {
        let [high, low] = (20 + payload.len() as u16).to_be_bytes();
        let header = [0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0];
        return ethernet(ETHER_IPV4, &[&header[..], &from.octets(), &to.octets(), payload].concat());
    }
    let [high, low] = (payload.len() as u16).to_be_bytes();
    let header = [0x60, 0, 0, 0, high, low, protocol, 255];
    ethernet(ETHER_IPV6, &[&header[..], &v6(from), &v6(to), payload].concat())
}

/// A packet of any protocol whose payload is laid out as a TCP header.
pub fn ported(from: SocketAddr, to: SocketAddr, protocol: u8, flags: u8) -> Vec<u8> {
    let rest = [0, 0, 0, 1, 0, 0, 0, 0, 0x50, flags, 0xff, 0xff, 0, 0, 0, 0];
    let header = [&from.port().to_be_bytes()[..], &to.port().to_be_bytes(), &rest].concat();
    ip(from.ip(), to.ip(), protocol, &header)
}

pub fn tcp(from: SocketAddr, to: SocketAddr, flags: u8) -> Vec<u8> {
    ported(from, to, TCP, flags)
}

/// An IPv4 frame with its field of fragment flags and offset set.
pub fn fragment(mut frame: Vec<u8>, field: u16) -> Vec<u8> {
    frame[20..22].copy_from_slice(&field.to_be_bytes());
    frame
}

/// A frame from [`ported`] with another destination port.
pub fn to_port(mut frame: Vec<u8>, port: u16) -> Vec<u8> {
    let header = frame.len() - 20;
    frame[header + 2..][..2].copy_from_slice(&port.to_be_bytes());
    frame
}

pub fn arp_request(sender: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    let header = [0, 1, 8, 0, 6, 4, 0, 1, 2, 0, 0, 0, 0, 1];
    ethernet(ETHER_ARP, &[&header[..], &sender.octets(), &[0; 6], &target.octets()].concat())
}
