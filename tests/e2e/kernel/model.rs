//! The loaded link program against a model that shares no code with it, on generated and mutated frames.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use tenuo_ebpf::{TC_DROP, TC_NEXT, frame as build, test_run};
use tenuo_tests::{Lab, Workload};

const CASES: u32 = 6000;

/// What a sandbox may send, written from the description of its topology.
#[derive(Default)]
struct Model {
    own: Vec<IpAddr>,
    peers: Vec<IpAddr>,
    routers: Vec<IpAddr>,
    port: u16,
    may_answer: bool,
}

impl Model {
    fn passes(&self, frame: &[u8]) -> bool {
        let (packet, is_near) = (&frame[14..], |ip| self.peers.contains(&ip) || self.routers.contains(&ip));
        let v4 = |at: usize| IpAddr::from(<[u8; 4]>::try_from(&packet[at..at + 4]).unwrap());
        let v6 = |at: usize| IpAddr::from(<[u8; 16]>::try_from(&packet[at..at + 16]).unwrap());
        match (&frame[12..14], packet) {
            ([8, 0], [0x45, _, _, _, _, _, 0 | 0x40 | 0x80 | 0xc0, 0, _, 6, ..]) => {
                self.is_the_flow(v4(12), v4(16), &packet[20..])
            }
            ([8, 6], [0, 1, 8, 0, 6, 4, 0, 1 | 2, ..]) if (28..=46).contains(&packet.len()) => {
                self.own.contains(&v4(14)) && is_near(v4(24))
            }
            ([0x86, 0xdd], [0x60..=0x6f, _, _, _, _, _, 6, ..]) => {
                self.is_the_flow(v6(8), v6(24), &packet[40..])
            }
            ([0x86, 0xdd], [0x60..=0x6f, _, _, _, _, _, 58, ..]) if (64..=72).contains(&packet.len()) => {
                let is_on_link = matches!(packet[24..26], [0xff, 2] | [0xfe, 0x80..=0xbf]);
                let is_needed = match packet[40] {
                    135 => is_near(v6(48)),
                    136 => self.own.contains(&v6(48)),
                    _ => false,
                };
                is_needed && (is_on_link || is_near(v6(24))) && v6(8).to_canonical().is_ipv6()
            }
            _ => false,
        }
    }

    fn is_the_flow(&self, from: IpAddr, to: IpAddr, tcp: &[u8]) -> bool {
        let port = self.port.to_be_bytes();
        let is_answer = || self.may_answer && tcp[..2] == port && tcp[13] & 0x12 != 0x02;
        tcp.len() >= 14
            && self.own.contains(&from)
            && self.peers.contains(&to)
            && (tcp[2..4] == port || is_answer())
    }
}

#[test]
fn veth() {
    let (own, peers) = (addresses("10.200.0.2"), addresses("10.200.0.1"));
    let passed = compare("", &Model { own, peers, port: 3128, ..Model::default() });
    assert!(passed > CASES / 100, "only {passed} frames passed");
}

#[test]
fn loopback() {
    assert_eq!(compare("--topology loopback", &Model::default()), 0);
}

#[test]
fn pod() {
    let model = Model {
        own: addresses("10.200.0.2 fd00::2"),
        peers: addresses("10.1.1.9 fd01::9"),
        routers: addresses("10.200.0.1 fd00::1"),
        port: 5500,
        may_answer: true,
    };
    let passed = compare("--topology pod --supervisor 10.1.1.9,fd01::9", &model);
    assert!(passed > CASES / 100, "only {passed} frames passed");
}

/// Fences a sandbox, test-runs frames as if they came from its link, and gives how many passed.
fn compare(flags: &str, model: &Model) -> u32 {
    let lab = Lab::new();
    let sandbox = Workload::with_veth();
    sandbox.ip("route add default via fd00::1");
    sandbox.fence(&lab, "box", flags);
    let pin = crate::fence::pins(&lab, "programs").into_iter().find(|pin| pin.ends_with("tenuo_link"));
    let program = SchedClassifier::from_pin(pin.unwrap()).unwrap();
    // A `struct __sk_buff`, as far as `ingress_ifindex` and `ifindex`.
    let link = nix::net::if_::if_nametoindex("host0").unwrap();
    let context = [&[0; 36][..], &test_run::JUDGE.to_ne_bytes(), &link.to_ne_bytes()].concat();

    let passed = Cell::new(0);
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(4), None);
    let mut runner =
        TestRunner::new(ProptestConfig { cases: CASES, rng_seed, failure_persistence, ..Default::default() });
    let check = |frame: Vec<u8>| {
        let options = TestRunOptions { data_in: Some(&frame), ctx_in: Some(&context), ..Default::default() };
        let result = program.test_run(options).unwrap().return_value.cast_signed();
        prop_assert_eq!(
            result,
            if model.passes(&frame) { TC_NEXT } else { TC_DROP },
            "{}",
            hex::encode(frame)
        );
        passed.set(passed.get() + u32::from(result == TC_NEXT));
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
            // A test run refuses a frame that ends inside its IP header.
            let shortest = if frame[12..14] == [0x86, 0xdd] { 54 } else { 34 };
            frame.resize(frame.len().saturating_add_signed(resize).max(shortest), 0);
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

fn addresses<T: std::str::FromStr<Err: std::fmt::Debug>>(list: &str) -> Vec<T> {
    list.split(' ').map(|address| address.parse().unwrap()).collect()
}
