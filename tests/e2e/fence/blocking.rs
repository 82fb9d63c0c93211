//! What gets out of a `veth` sandbox. Each probe is first seen to get through without the fence.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::process::Command;

use tenuo_ebpf::frame::{self as build, SYN};
use tenuo_tests::{Lab, Probe, Run, Wire, Workload, ip, tools};

use super::{events, frame, stray_frame};

fn at(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

#[test]
fn only_the_proxy_can_be_connected_to_and_a_refusal_is_immediate() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    ip("addr add 192.0.2.1/32 dev lo");
    let _listeners = ["[::]:3128", "[::]:8931", "[::]:53"].map(|on| TcpListener::bind(on).unwrap());
    let others =
        ["10.200.0.1:8931", "192.0.2.1:3128", "192.0.2.1:53", "[fd00::1]:3128", "[::ffff:10.200.0.1]:53"];
    others.iter().for_each(|to| sandbox.probe.does(&format!("tcp {to}")));

    sandbox.fence(&lab, "box", "");
    for to in others {
        assert_eq!(sandbox.probe.tries(&format!("tcp {to}")), "ECONNREFUSED", "{to}");
    }
    sandbox.ip("neigh flush dev eth0");
    ip("neigh flush dev host0");
    for command in
        ["tcp 10.200.0.1:3128", "listen [::]:80", "tcp 127.0.0.1:80", "tcp [::1]:80", "tcp 10.200.0.2:80"]
    {
        sandbox.probe.does(command);
    }

    let events = events(&lab);
    let refused: Vec<_> = events.iter().filter(|event| event["unmapped"]["hook"] == "connect").collect();
    assert_eq!(refused.len(), others.len(), "{events:#?}");
    let first = refused[0];
    assert_eq!(first["device"]["container"]["uid"], "box");
    assert_eq!(first["dst_endpoint"], serde_json::json!({"ip": "10.200.0.1", "port": 8931}));
    assert_eq!(first["actor"]["process"]["pid"], sandbox.pid());
    assert_eq!(first["actor"]["process"]["user"]["uid"], "0");
    assert_eq!(first["actor"]["process"]["file"]["path"], tools::probe().to_str().unwrap());
}

#[test]
fn no_datagram_or_crafted_frame_gets_out() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    let wire = Wire::listen();
    let (own, proxy) = (at("10.200.0.2:40000"), at("10.200.0.1:3128"));
    let to_proxy = build::tcp(own, proxy, SYN);
    let probes = [
        ("udp 10.200.0.1:3128".into(), "protocol"),
        ("udp 192.0.2.1:53".into(), "protocol"),
        ("udp [fd00::1]:53".into(), "protocol"),
        ("udp [::ffff:10.200.0.1]:54".into(), "protocol"),
        ("raw 1 10.200.0.1:0".into(), "protocol"),
        ("raw 47 10.200.0.1:0".into(), "protocol"),
        ("raw 132 [fd00::1]:0".into(), "protocol"),
        (frame("eth0", &build::tcp(own, at("10.200.0.1:22"), SYN)), "destination"),
        (frame("eth0", &build::tcp(at("10.200.0.9:40000"), proxy, SYN)), "forged_source"),
        (frame("eth0", &build::fragment(to_proxy.clone(), 0x2000)), "fragment"),
        (frame("eth0", &build::tagged(&to_proxy)), "vlan"),
        (frame("eth0", &build::arp_request([10, 200, 0, 2].into(), [10, 200, 0, 7].into())), "neighbour"),
        (stray_frame("eth0"), "not_ip"),
    ];
    for (command, _) in &probes {
        sandbox.probe.does(command);
        assert!(wire.probes() > 0, "the control did not get through: {command}");
    }

    sandbox.fence(&lab, "box", "");
    for (command, _) in &probes {
        let is_told = sandbox.probe.tries(command) == "EPERM";
        assert_eq!(is_told, !command.starts_with("frame"), "{command}");
        assert_eq!(wire.probes(), 0, "{command}");
    }
    sandbox.probe.does(&frame("eth0", &to_proxy));
    assert_eq!(wire.probes(), 1);

    let events = events(&lab);
    let reasons: Vec<_> = events.iter().map(|event| event["status_detail"].as_str().unwrap()).collect();
    assert_eq!(reasons, probes.each_ref().map(|(_, reason)| *reason));
    for (event, (command, _)) in events.iter().zip(&probes) {
        let pid = event["actor"]["process"]["pid"].as_u64();
        // The kernel cannot tell who holds a packet socket.
        assert_eq!(pid, (!command.starts_with("frame")).then_some(sandbox.pid().into()), "{command}");
        let path = event["actor"]["process"]["file"]["path"].as_str();
        assert_eq!(path, pid.and(tools::probe().to_str()), "{command}");
    }
}

#[test]
fn every_other_ip_protocol_is_dropped() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    let wire = Wire::listen();
    let passed = |sandbox: &mut Workload| {
        let gets_out = |&protocol: &u8| {
            sandbox.probe.does(&frame(
                "eth0",
                &build::ported(at("10.200.0.2:9"), at("10.200.0.1:3128"), protocol, SYN),
            ));
            wire.probes() > 0
        };
        (0..=u8::MAX).filter(gets_out).collect::<Vec<_>>()
    };
    assert_eq!(passed(&mut sandbox).len(), 256);
    sandbox.fence(&lab, "box", "");
    assert_eq!(passed(&mut sandbox), [6]);
}

#[test]
fn sockets_from_before_the_fence_are_cut_off() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    let wire = Wire::listen();
    let _servers = (UdpSocket::bind("10.200.0.1:53").unwrap(), TcpListener::bind("10.200.0.1:22").unwrap());
    // These sockets belong to no hooked cgroup, so only the link program can stop them.
    let mut outsider = sandbox.netns.visit(|| Probe::start(&mut Command::new(tools::probe()))).unwrap();
    for command in ["keep-udp 10.200.0.1:53", "keep-tcp 10.200.0.1:22", "send-kept"] {
        outsider.does(command);
        sandbox.probe.does(command);
    }
    assert_eq!(wire.probes(), 4);

    sandbox.fence(&lab, "box", "");
    outsider.does("send-kept");
    assert_eq!(sandbox.probe.tries("send-kept"), "EPERM");
    assert_eq!(wire.probes(), 0);
    let events = events(&lab);
    assert!(
        events.len() >= 3 && events.iter().all(|event| event["unmapped"]["process"] == "unknown"),
        "{events:#?}"
    );
}

#[test]
fn root_in_the_sandbox_cannot_talk_its_way_out() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    let _proxy = TcpListener::bind("10.200.0.1:3128").unwrap();
    let wire = Wire::listen();
    sandbox.fence(&lab, "box", "");
    let tc = |arguments: &str| {
        let run = || Command::new("tc").args(arguments.split(' ')).output().unwrap();
        sandbox.netns.visit(run).unwrap()
    };
    tc("qdisc add dev eth0 clsact");
    tc("qdisc del dev eth0 clsact");
    sandbox.ip("addr flush dev eth0; addr add 10.200.0.77/24 dev eth0; route replace default dev eth0");
    sandbox.ip("neigh add 10.200.0.1 lladdr 02:00:00:00:00:02 dev eth0");
    let commands = ["udp 10.200.0.1:53".into(), stray_frame("eth0"), "raw 6 10.200.0.1:0".into()];
    commands.iter().for_each(|command| drop(sandbox.probe.tries(command)));
    assert_eq!(wire.probes(), 0);

    lab.agent("fence remove box").run().ok();
    commands.iter().for_each(|command| sandbox.probe.does(command));
    assert!(wire.probes() >= commands.len());
}
