//! The `loopback` and `pod` topologies, and links that the rule does not name.

use std::ffi::OsStr;
use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::ffi::OsStrExt;

use tenuo_tests::{Lab, Run, Wire, Workload, ip};

use super::{events, listed, stray_frame};

#[test]
fn loopback_is_free_and_a_later_link_leads_nowhere() {
    let lab = Lab::new();
    let mut sandbox = Workload::isolated();
    let wire = Wire::listen();
    sandbox.fence(&lab, "box", "--topology loopback");
    for command in
        ["listen [::]:5000", "tcp 127.0.0.1:5000", "tcp [::ffff:127.0.0.1]:5000", "udp 127.0.0.53:53"]
    {
        sandbox.probe.does(command);
    }

    sandbox.link("host1", "eth1", "10.9.0");
    assert_eq!(sandbox.probe.tries("udp 10.9.0.1:53"), "EPERM");
    assert_eq!(sandbox.probe.tries("raw 47 10.9.0.1:0"), "EPERM");
    assert_eq!(wire.probes(), 0);
    // Only a packet socket gets past the cgroup hooks, and the list says that one could.
    sandbox.probe.does(&stray_frame("eth1"));
    assert_eq!(wire.probes(), 1);
    assert_eq!(listed(&lab)[0]["faults"][0], "link eth1 (veth) has no fenced host end");

    sandbox.fence(&lab, "box", "--topology loopback");
    sandbox.probe.does(&stray_frame("eth1"));
    assert_eq!(wire.probes(), 0);
    assert_eq!(events(&lab).last().unwrap()["status_detail"], "other_link");
}

#[test]
fn a_pod_talks_with_its_own_supervisor_whichever_side_dials() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    ip("addr add 10.1.1.9/32 dev lo; addr add 10.1.1.10/32 dev lo; addr add fd01::9/128 dev lo");
    sandbox.ip("neigh del fd00::1 dev eth0; route add default via fd00::1");
    let _listeners = ["[::]:5500", "[::]:5501"].map(|on| TcpListener::bind(on).unwrap());
    let denied = ["tcp 10.1.1.10:5500", "tcp 10.1.1.9:5501", "tcp [fd00::1]:5500"];
    denied.iter().for_each(|command| sandbox.probe.does(command));

    sandbox.fence(&lab, "pod", "--topology pod --supervisor 10.1.1.9,fd01::9");
    sandbox.ip("neigh flush dev eth0");
    ip("neigh flush dev host0");
    for command in denied {
        assert_eq!(sandbox.probe.tries(command), "ECONNREFUSED", "{command}");
    }
    for command in ["tcp 10.1.1.9:5500", "tcp [fd01::9]:5500", "listen [::]:5500"] {
        sandbox.probe.does(command);
    }
    let dial = |from: &str, patience| {
        let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        socket.bind(&from.parse::<std::net::SocketAddr>().unwrap().into()).unwrap();
        let to = std::net::SocketAddr::from(([10, 200, 0, 2], 5500)).into();
        socket
            .connect_timeout(&to, std::time::Duration::from_millis(patience))
            .map(|()| TcpStream::from(socket))
    };
    dial("10.1.1.9:0", 10_000).unwrap();
    dial("10.1.1.10:0", 300).unwrap_err();
}

#[test]
fn a_link_without_a_host_end_is_reported_open() {
    let lab = Lab::new();
    let sandbox = Workload::isolated();
    ip(&format!(
        "link add one type veth peer name two; link add link one name mv0 netns {} type macvlan",
        sandbox.pid()
    ));
    let add = format!("fence add --sandbox-id box --topology loopback --pid {}", sandbox.pid());
    let ran = lab.agent(&add).run().expect_status(1);
    assert!(ran.stdout.contains("OPEN: link mv0 (macvlan) has no fenced host end"), "{ran}");
}

#[test]
fn a_name_that_is_not_utf8_hides_no_link() {
    let lab = Lab::new();
    let sandbox = Workload::isolated();
    ip("link add one type veth peer name two");
    let mut add = lab.command("ip");
    add.args(["link", "add", "link", "one", "name"]).arg(OsStr::from_bytes(b"mv\xff"));
    add.args(["netns", &sandbox.pid().to_string(), "type", "macvlan"]).run().ok();
    let add = format!("fence add --sandbox-id box --topology loopback --pid {}", sandbox.pid());
    let ran = lab.agent(&add).run().expect_status(1);
    assert!(ran.stdout.contains("(macvlan) has no fenced host end"), "{ran}");
}

#[test]
fn the_kernel_announcing_an_address_is_not_the_sandbox_sending() {
    let lab = Lab::new();
    // Whether `arp_notify` is still on, whether the workload sends too, and the packets that count.
    for (number, (announces, sends, expected)) in
        [(true, false, 0), (false, false, 1), (true, true, 2)].into_iter().enumerate()
    {
        let mut sandbox = Workload::isolated();
        let set = |path: &str, on: bool| {
            let write = || fs::write(format!("/proc/sys/net/{path}"), u8::from(on).to_string());
            sandbox.netns.visit(write).unwrap().unwrap();
        };
        set("ipv6/conf/default/disable_ipv6", true);
        set("ipv4/conf/default/arp_notify", true);
        let (host, pid) = (format!("host{number}"), sandbox.pid());
        ip(&format!("link add {host} index {} type veth peer name eth0 netns {pid}", 50 + number));
        ip(&format!("link set {host} up"));
        sandbox.ip("addr add 10.200.0.2/24 dev eth0; link set eth0 up");
        set("ipv4/conf/eth0/arp_notify", announces);
        if sends {
            sandbox.probe.does(&stray_frame("eth0"));
        }
        sandbox.fence(&lab, &host, "");
        assert_eq!(listed(&lab).last().unwrap()["unfenced"]["packets"], expected, "{announces} {sends}");
    }
}
