//! A frame from a sandbox. The loaded link program, its source and a model must agree on it.
//!
//! The source runs here too, so that the fuzzer sees which branches the kernel takes.

use std::net::{IpAddr, Ipv6Addr};

use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use tenuo_agent::fence::Fences;
use tenuo_agent::sys::netns::NetNs;
use tenuo_ebpf::judge::{self, Verdict};
use tenuo_ebpf::{Flow, Rule, TC_DROP, TC_NEXT, frame as build, test_run};

use super::{Check, Target};
use crate::{Lab, Workload};

pub const TARGET: Target = Target { name: "packets", words: "", seeds, start };

fn seeds() -> Vec<Vec<u8>> {
    let tcp = |from: &str, to: &str, flags| build::tcp(from.parse().unwrap(), to.parse().unwrap(), flags);
    let [own, router] = addresses::<Ipv6Addr>("fd00::2 fd00::1")[..] else { unreachable!() };
    let discovery = |kind, target: Ipv6Addr| {
        build::ip(
            own.into(),
            router.into(),
            58,
            &[&[kind, 0, 0, 0, 0, 0, 0, 0][..], &target.octets()].concat(),
        )
    };
    vec![
        tcp("10.200.0.2:4000", "10.200.0.1:3128", build::SYN),
        tcp("10.200.0.2:5500", "10.1.1.9:4000", build::ACK),
        tcp("[fd00::2]:4000", "[fd01::9]:5500", build::SYN),
        tcp("[fd00::2]:4000", "10.1.1.9:5500", build::SYN),
        build::tagged(&tcp("10.200.0.2:4000", "10.200.0.1:3128", build::SYN)),
        build::arp_request([10, 200, 0, 2].into(), [10, 200, 0, 1].into()),
        discovery(135, router),
        discovery(136, own),
    ]
}

fn start() -> Check {
    let judges = [Judge::veth(), Judge::loopback(), Judge::pod()];
    Box::new(move |frame| {
        judges.iter().filter(|judge| judge.passes(&frame[..frame.len().min(1514)])).count() > 0
    })
}

/// A fenced sandbox on a host of its own, and the model of its topology.
pub struct Judge {
    model: Model,
    rule: Rule,
    program: SchedClassifier,
    /// A `struct __sk_buff`, as far as `ingress_ifindex` and `ifindex`.
    context: Vec<u8>,
    host: NetNs,
    _sandbox: Workload,
}

impl Judge {
    pub fn veth() -> Self {
        let (own, peers) = (addresses("10.200.0.2"), addresses("10.200.0.1"));
        Self::new("", Model { own, peers, port: 3128, ..Model::default() })
    }

    pub fn loopback() -> Self {
        Self::new("--topology loopback", Model::default())
    }

    pub fn pod() -> Self {
        let model = Model {
            own: addresses("10.200.0.2 fd00::2"),
            peers: addresses("10.1.1.9 fd01::9"),
            routers: addresses("10.200.0.1 fd00::1"),
            port: 5500,
            may_answer: true,
        };
        Self::new("--topology pod --supervisor 10.1.1.9,fd01::9", model)
    }

    /// The program holds its maps, so the pins may go.
    fn new(flags: &str, model: Model) -> Self {
        let lab = Lab::new();
        let sandbox = Workload::with_veth();
        sandbox.ip("route add default via fd00::1");
        sandbox.fence(&lab, "box", flags);
        let builds = lab.pin_dir().join(tenuo_ebpf::LAYOUT).join("programs");
        let build = std::fs::read_dir(builds).unwrap().next().unwrap().unwrap().path();
        let link = nix::net::if_::if_nametoindex("host0").unwrap();
        Self {
            model,
            rule: Fences::open(&lab.pin_dir()).unwrap().list().unwrap()[0].rule(),
            program: SchedClassifier::from_pin(build.join("tenuo_link")).unwrap(),
            context: [&[0; 36][..], &test_run::JUDGE.to_ne_bytes(), &link.to_ne_bytes()].concat(),
            host: NetNs::current().unwrap(),
            _sandbox: sandbox,
        }
    }

    /// Test-runs a frame as if it came from the sandbox's link, and panics unless all three agree.
    pub fn passes(&self, frame: &[u8]) -> bool {
        let passes = judge::frame(&self.rule, frame, false, &mut Flow::default()) == Verdict::Pass;
        // A test run refuses a frame that ends inside its IP header.
        if frame.len() < if frame.get(12..14) == Some(&[0x86, 0xdd]) { 54 } else { 34 } {
            assert!(!passes, "{}", const_hex::encode(frame));
            return false;
        }
        let options =
            TestRunOptions { data_in: Some(frame), ctx_in: Some(&self.context), ..Default::default() };
        let result = self.host.visit(|| self.program.test_run(options)).unwrap().unwrap().return_value;
        let expected = if self.model.passes(frame) { (true, TC_NEXT) } else { (false, TC_DROP) };
        assert_eq!((passes, result.cast_signed()), expected, "{}", const_hex::encode(frame));
        passes
    }
}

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

pub fn addresses<T: std::str::FromStr<Err: std::fmt::Debug>>(list: &str) -> Vec<T> {
    list.split(' ').map(|address| address.parse().unwrap()).collect()
}
