use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::vec::Vec;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::frame::{self as build, ACK, SYN};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn at(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn veth() -> Rule {
    let mut rule = Rule { link: 2, port: 3128, flags: Rule::REDIRECTS, ..Rule::default() };
    rule.sources[0] = ip("10.200.0.2").into();
    rule.peers[0] = ip("10.200.0.1").into();
    rule
}

fn pod() -> Rule {
    Rule {
        link: 2,
        port: 5500,
        flags: Rule::PEER_MAY_DIAL,
        sources: ["10.1.0.5", "fd01::5"].map(|a| ip(a).into()),
        peers: ["10.1.1.9", "fd01:1::9", "10.96.0.7", "fd96::7"].map(|a| ip(a).into()),
        gateways: ["10.1.0.1", "fe80::1"].map(|a| ip(a).into()),
        ..Rule::default()
    }
}

fn judged(rule: &Rule, bytes: &[u8]) -> Verdict {
    frame(rule, bytes, false, &mut Flow::default())
}

fn to_proxy() -> Vec<u8> {
    build::tcp(at("10.200.0.2:40000"), at("10.200.0.1:3128"), SYN)
}

fn called(rule: &Rule, protocol: u8, to: &str) -> (Verdict, bool) {
    let flow = Flow { destination: at(to).ip().into(), port: at(to).port(), protocol, ..Flow::default() };
    (call(rule, &flow), may_be_redirected(rule, &flow))
}

#[test]
fn each_way_to_bend_the_proxy_path_has_its_reason() {
    let (own, proxy) = (at("10.200.0.2:40000"), at("10.200.0.1:3128"));
    let mut with_options = to_proxy();
    with_options[14] = 0x46;
    assert_eq!(judged(&veth(), &to_proxy()), Pass);
    assert_eq!(judged(&veth(), &build::fragment(to_proxy(), 0x4000)), Pass, "don't-fragment");
    assert_eq!(frame(&veth(), &to_proxy()[..], true, &mut Flow::default()), Deny(Reason::Vlan));
    for (bytes, reason) in [
        (build::tcp(own, at("10.200.0.1:3129"), SYN), Reason::Destination),
        (build::tcp(own, at("10.200.0.3:3128"), SYN), Reason::Destination),
        (build::tcp(at("10.200.0.2:3128"), at("10.200.0.1:22"), ACK), Reason::Destination),
        (build::tcp(at("10.200.0.9:40000"), proxy, SYN), Reason::Source),
        (build::ported(own, proxy, UDP, 0), Reason::Protocol),
        (build::tcp(at("[::ffff:10.200.0.2]:40000"), proxy, SYN), Reason::Malformed),
        (build::tcp(at("[::]:40000"), at("[::]:3128"), SYN), Reason::Destination),
        (build::fragment(to_proxy(), 0x2000), Reason::Fragment),
        (build::fragment(to_proxy(), 1), Reason::Fragment),
        (with_options, Reason::Options),
        (build::tagged(&to_proxy()), Reason::Vlan),
        (build::ethernet(0x88b5, &[0; 46]), Reason::NotIp),
    ] {
        assert_eq!(judged(&veth(), &bytes), Deny(reason), "{bytes:x?}");
    }
}

#[test]
fn a_frame_with_a_changed_port_is_the_one_built_for_that_port() {
    for (from, to, other) in
        [("10.0.0.2:9", "10.0.0.1:1", "10.0.0.1:513"), ("[::2]:9", "[::1]:1", "[::1]:513")]
    {
        let changed = build::to_port(build::tcp(at(from), at(to), SYN), 513);
        assert_eq!(changed, build::tcp(at(from), at(other), SYN));
    }
}

#[test]
fn arp_passes_for_the_next_hop_only_and_carries_nothing() {
    let own = Ipv4Addr::new(10, 200, 0, 2);
    let request = build::arp_request(own, Ipv4Addr::new(10, 200, 0, 1));
    assert_eq!(judged(&veth(), &request), Pass);
    assert_eq!(judged(&veth(), &[&request[..], &[0; 64]].concat()), Deny(Reason::Malformed));
    assert_eq!(judged(&veth(), &build::arp_request(own, own)), Housekeeping);
    let stranger = build::arp_request(own, Ipv4Addr::new(10, 200, 0, 9));
    assert_eq!(judged(&veth(), &stranger), Deny(Reason::Neighbour));
}

#[test]
fn a_pod_answers_its_supervisor_but_dials_only_the_control_port() {
    for (own, peer) in [("10.1.0.5", "10.1.1.9"), ("fd01::5", "fd01:1::9")] {
        let send = |from, to, flags| {
            judged(&pod(), &build::tcp(SocketAddr::new(ip(own), from), SocketAddr::new(ip(peer), to), flags))
        };
        assert_eq!(send(40000, 5500, SYN), Pass);
        assert_eq!(send(5500, 40000, SYN | ACK), Pass);
        assert_eq!(send(5500, 5501, SYN), Deny(Reason::Destination));
    }
}

#[test]
fn neighbour_discovery_passes_only_where_the_flow_needs_it() {
    let solicit = |target: &str| {
        let target: Ipv6Addr = target.parse().unwrap();
        let message = [&[135, 0, 0, 0, 0, 0, 0, 0][..], &target.octets(), &[1, 1, 2, 0, 0, 0, 0, 1]].concat();
        build::ip(ip("fd01::5"), ip("ff02::1:ff00:1"), ICMPV6, &message)
    };
    assert_eq!(judged(&pod(), &solicit("fe80::1")), Pass);
    assert_eq!(judged(&pod(), &solicit("fd01::6")), Housekeeping);
    assert_eq!(judged(&veth(), &solicit("fe80::1")), Housekeeping);
    assert_eq!(judged(&veth(), &solicit("::ffff:10.200.0.1")), Housekeeping);
    let echo = build::ip(ip("fe80::5"), ip("ff02::1"), ICMPV6, &[128, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(judged(&pod(), &echo), Deny(Reason::Protocol));
}

#[test]
fn calls_reach_loopback_and_the_proxy() {
    for to in ["127.0.0.53:53", "[::1]:80", "[::ffff:127.0.0.1]:80", "0.0.0.0:80", "10.200.0.2:80"] {
        assert_eq!(called(&veth(), UDP, to).0, Pass, "{to}");
    }
    assert_eq!(called(&veth(), TCP, "10.200.0.1:3128"), (Pass, false));
    assert_eq!(called(&veth(), UDP, "10.200.0.1:3128"), (Deny(Reason::Protocol), false));
    assert_eq!(called(&veth(), TCP, "[::ffff:10.200.0.1]:80"), (Deny(Reason::Destination), false));
    assert_eq!(called(&veth(), TCP, "198.19.0.1:443"), (Deny(Reason::Destination), true));
    assert_eq!(called(&veth(), TCP, "198.20.0.1:443"), (Deny(Reason::Destination), false));
    assert_eq!(called(&veth(), UDP, "192.0.2.1:53"), (Deny(Reason::Protocol), true));
    assert_eq!(called(&pod(), UDP, "192.0.2.1:53"), (Deny(Reason::Protocol), false));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4096, ..Default::default() })]

    #[test]
    fn a_changed_frame_passes_exactly_when_the_fields_that_matter_are_unchanged(
        changes in prop::collection::vec((0..54usize, any::<u8>()), 0..3),
        length in 40..=54usize,
    ) {
        let original = to_proxy();
        let mut bytes = original.clone();
        for (index, value) in changes {
            bytes[index] = value;
        }
        let same = [12..15, 23..24, 26..34, 36..38].into_iter().all(|part| bytes[part.clone()] == original[part]);
        let expected = same && bytes[20] & 0x3f == 0 && bytes[21] == 0 && length >= 48;
        prop_assert_eq!(judged(&veth(), &bytes[..length]) == Pass, expected);
        prop_assert_ne!(judged(&veth().on_link(3), &bytes[..length]), Pass);
    }
}
