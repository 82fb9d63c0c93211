//! The fence beside nftables rules like those that OpenShell 0.0.x puts in a sandbox.

use std::net::UdpSocket;
use std::process::Command;

use tenuo_tests::{Lab, Run, Wire, Workload};

use super::counted;

fn nft(sandbox: &Workload, commands: &str) {
    sandbox.netns.visit(|| Command::new("nft").arg(commands).run().ok()).unwrap();
}

#[test]
#[ignore = "needs nftables"]
fn flushing_the_sandboxs_rules_opens_nothing() {
    let lab = Lab::new();
    let (mut sandbox, wire) = (Workload::with_veth(), Wire::listen());
    let mut leaks_after_a_flush = |fence: &dyn Fn(&Workload)| {
        nft(
            &sandbox,
            "add table inet t; add chain inet t out { type filter hook output priority 0; policy drop; }",
        );
        fence(&sandbox);
        nft(&sandbox, "flush ruleset");
        sandbox.probe.tries("udp 10.200.0.1:53");
        wire.probes() > 0
    };
    assert!(leaks_after_a_flush(&|_| ()));
    assert!(!leaks_after_a_flush(&|sandbox| sandbox.fence(&lab, "box", "")));
}

#[test]
#[ignore = "needs nftables"]
fn what_the_supervisor_redirects_to_loopback_is_left_alone() {
    let lab = Lab::new();
    let (mut sandbox, wire) = (Workload::with_veth(), Wire::listen());
    sandbox.fence(&lab, "box", "");
    sandbox.probe.does("listen 127.0.0.1:15001");
    let dns = sandbox.netns.visit(|| UdpSocket::bind("127.0.0.1:15053")).unwrap().unwrap();
    nft(&sandbox, "add table ip t; add chain ip t out { type nat hook output priority -100; }");
    nft(&sandbox, "add rule ip t out udp dport 53 redirect to :15053");
    nft(&sandbox, "add rule ip t out ip daddr 198.18.0.0/15 meta l4proto tcp redirect to :15001");
    sandbox.probe.does("tcp 198.18.0.7:443");
    sandbox.probe.does("udp 192.0.2.1:53");
    dns.set_nonblocking(true).unwrap();
    assert!(dns.recv(&mut [0; 64]).is_ok());
    assert_eq!(counted(&lab, "box"), 0);

    // With the relay still listening and the redirect gone, the packet programs decide.
    nft(&sandbox, "flush ruleset");
    assert_eq!(sandbox.probe.tries("udp 192.0.2.1:53"), "EPERM");
    assert_eq!((wire.probes(), counted(&lab, "box")), (0, 1));
}
