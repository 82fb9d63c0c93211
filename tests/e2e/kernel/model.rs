//! The loaded link program against a model that shares no code with it, on generated and mutated frames.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use tenuo_ebpf::frame as build;
use tenuo_tests::fuzz::packets::{Judge, addresses};

const CASES: u32 = 6000;

#[test]
fn veth() {
    let passed = compare(Judge::veth);
    assert!(passed > CASES / 100, "only {passed} frames passed");
}

#[test]
fn loopback() {
    assert_eq!(compare(Judge::loopback), 0);
}

#[test]
fn pod() {
    let passed = compare(Judge::pod);
    assert!(passed > CASES / 100, "only {passed} frames passed");
}

/// Gives how many frames passed.
fn compare(judge: fn() -> Judge) -> u32 {
    let (judge, passed) = (judge(), Cell::new(0));
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(4), None);
    let mut runner =
        TestRunner::new(ProptestConfig { cases: CASES, rng_seed, failure_persistence, ..Default::default() });
    let check = |frame: Vec<u8>| {
        passed.set(passed.get() + u32::from(judge.passes(&frame)));
        Ok(())
    };
    runner.run(&mutated(), check).unwrap();
    passed.get()
}

fn mutated() -> impl Strategy<Value = Vec<u8>> {
    let flips = prop::collection::vec(
        (any::<Index>(), prop_oneof![(0..8).prop_map(|bit| 1u8 << bit), any::<u8>()]),
        0..3,
    );
    let resize = prop_oneof![3 => Just(0), 1 => -12..24isize];
    (generated(), flips, resize, prop::bool::weighted(0.03)).prop_map(
        |(mut frame, flips, resize, is_tagged)| {
            for (place, bits) in flips {
                *place.get_mut(&mut frame) ^= bits;
            }
            frame.resize(frame.len().saturating_add_signed(resize), 0);
            if is_tagged { build::tagged(&frame) } else { frame }
        },
    )
}

/// Frames whose fields are mostly those of some rule.
fn generated() -> impl Strategy<Value = Vec<u8>> {
    let from4 = select(addresses::<Ipv4Addr>("10.200.0.2 10.200.0.2 10.200.0.2 10.200.0.1 0.0.0.0"));
    let to4 = select(addresses::<Ipv4Addr>("10.200.0.1 10.200.0.1 10.1.1.9 10.1.1.9 10.200.0.2 0.0.0.0"));
    let from6 = select(addresses::<Ipv6Addr>("fd00::2 fd00::2 fd00::2 fe80::2 :: ::ffff:10.200.0.2"));
    let to6 = "fd01::9 fd01::9 fd00::1 fd00::2 ff02::1 fe80::1 :: ::ffff:10.200.0.1 ::ffff:10.1.1.9";
    let to6 = select(addresses::<Ipv6Addr>(to6));
    let pair = prop_oneof![
        (from4.clone(), to4.clone()).prop_map(|(from, to)| (IpAddr::V4(from), IpAddr::V4(to))),
        (from6.clone(), to6.clone()).prop_map(|(from, to)| (IpAddr::V6(from), IpAddr::V6(to))),
    ];
    let (port, protocol) = (select(&[3128, 5500, 0, 53][..]), select(&[6, 6, 6, 6, 6, 17, 0, 1, 44, 58][..]));
    let flags = select(&[0x02, 0x12, 0x10, 0x04, 0x03, 0][..]);
    let ported =
        (pair, port.clone(), port, protocol, flags).prop_map(|((from, to), own, port, protocol, flags)| {
            build::ported(SocketAddr::new(from, own), SocketAddr::new(to, port), protocol, flags)
        });
    let discovery = (from6, to6.clone(), to6, 133..=137u8).prop_map(|(from, to, target, kind)| {
        let message =
            [&[kind, 0, 0, 0, 0, 0, 0, 0][..], &target.octets(), &[1, 1, 2, 0, 0, 0, 0, 1]].concat();
        build::ip(from.into(), to.into(), 58, &message)
    });
    prop_oneof![
        10 => ported,
        4 => discovery,
        2 => (from4, to4).prop_map(|(sender, target)| build::arp_request(sender, target)),
        1 => prop::collection::vec(any::<u8>(), 54..90),
    ]
}
