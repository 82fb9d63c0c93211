//! What OpenShell needs inside a workload's container, tried unprivileged in a throwaway namespace.

use std::ffi::OsString;
use std::fs;
use std::io::{self, IoSliceMut, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::socket::{
    self, AddressFamily, SockFlag, SockType, SockaddrIn, getsockopt, setsockopt, sockopt,
};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::sys::wait::waitpid;
use nix::unistd::{getegid, geteuid};
use seccompiler::SeccompCmpOp;

use super::check::{Check, Step, Trial, require};
use super::seccomp::{brokered, calls, next_call};
use crate::confine::{User, syscalls};
use crate::sys::netns::NetNs;
use crate::sys::privileges;
use crate::sys::process::Fork;

pub(super) const NAMES: [&str; 5] = [
    "unprivileged_identity",
    "task_memory_copy",
    "dns_relay_bind",
    "socket_virtualization",
    "socket_loopback_confinement",
];

const PATIENCE: Duration = Duration::from_secs(5);
const DNS_RELAY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 53), 53);

/// Changes the calling process for good, which must have one thread.
pub(super) fn probe() -> Vec<Check> {
    let [identity, memory, dns, sockets, loopback] = NAMES;
    let privileged = super::host::is_privileged();
    if let Err(problem) = enter_container(privileged) {
        let remedy = "boot a kernel with CONFIG_NET_NS=y, and set user.max_net_namespaces above 0";
        let blocked =
            |name| if privileged { Check::fail(name, &problem, remedy) } else { Check::needs_root(name) };
        return NAMES.map(blocked).into();
    }
    let lsm = "look in the kernel's log for a denial by AppArmor or SELinux";
    vec![
        Check::of(identity, has_no_privileges(), lsm),
        Check::of(memory, read_child_memory(), "set kernel.yama.ptrace_scope to 0 or 1"),
        Check::of(dns, bind_dns_relay().map(|_| "127.0.0.53:53 was bound without capabilities"), lsm),
        Check::of(
            sockets,
            virtual_sockets(),
            "fix the seccomp checks first; if they pass, look for an LSM's denial",
        ),
        Check::of(loopback, confine_to_loopback(), "boot Linux 5.7 or later"),
    ]
}

/// Sets the process up as a container runtime does for OpenShell.
fn enter_container(privileged: bool) -> Trial {
    if !privileged {
        let (uid, gid) = (geteuid(), getegid());
        unshare(CloneFlags::CLONE_NEWUSER).step("make a user namespace")?;
        let maps = [
            ("setgroups", "deny".into()),
            ("uid_map", format!("1000 {uid} 1")),
            ("gid_map", format!("1000 {gid} 1")),
        ];
        for (file, line) in maps {
            fs::write(format!("/proc/self/{file}"), line).step("map a user")?;
        }
    }
    unshare(CloneFlags::CLONE_NEWNET).step("make a network namespace")?;
    NetNs::current().and_then(|namespace| namespace.bring_up_loopback()).step("bring up loopback")?;
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").step("open the low ports")?;
    if privileged {
        return User::NOBODY.assume().step("become an unprivileged user");
    }
    privileges::clear_bounding_set()
        .and_then(|()| privileges::clear_capabilities())
        .step("drop capabilities")?;
    prctl::set_dumpable(false).and_then(|()| prctl::set_no_new_privs()).step("give up new privileges")
}

fn has_no_privileges() -> Trial<&'static str> {
    let me = procfs::process::Process::myself().and_then(|me| me.status()).step("read /proc/self/status")?;
    require(me.euid != 0 && me.egid != 0, "the user or group is still root")?;
    let held = me.capinh | me.capprm | me.capeff | me.capbnd.unwrap_or(0) | me.capamb.unwrap_or(0);
    require(held == 0, "a capability is left")?;
    require(me.nonewprivs == Some(1), "no_new_privs is off")?;
    Ok("not root, no capabilities, no_new_privs")
}

fn read_child_memory() -> Trial<&'static str> {
    static MARK: [u8; 8] = *b"tenuo ok";
    let (mut ours, theirs) = UnixStream::pair().step("make a socket pair")?;
    let child = Fork::PLAIN.run(|| {
        let ready =
            prctl::set_dumpable(true).map_err(io::Error::from).and_then(|()| (&theirs).write_all(b"!"));
        ready.and_then(|()| (&theirs).read(&mut [0])).is_err().into()
    });
    let child = child.step("fork")?;
    drop(theirs);
    let mut copy = [0; MARK.len()];
    let place = RemoteIoVec { base: MARK.as_ptr().addr(), len: MARK.len() };
    let read = ours.read_exact(&mut [0]).and_then(|()| {
        process_vm_readv(child, &mut [IoSliceMut::new(&mut copy)], &[place])
            .or_else(|_| fs::File::open(format!("/proc/{child}/mem"))?.read_at(&mut copy, place.base as u64))
    });
    ours.shutdown(std::net::Shutdown::Both).step("end the child")?;
    waitpid(child, None).step("wait for the child")?;
    read.step("read a child's memory")?;
    require(copy == MARK, "a child's memory was read wrongly")?;
    Ok("a non-dumpable parent read its child's memory")
}

fn bind_dns_relay() -> Trial<(UdpSocket, TcpListener)> {
    UdpSocket::bind(DNS_RELAY)
        .and_then(|udp| Ok((udp, TcpListener::bind(DNS_RELAY)?)))
        .step("bind 127.0.0.53:53 without capabilities")
}

/// Plays the broker: it makes the workload's sockets and connects or refuses them.
fn virtual_sockets() -> Trial<&'static str> {
    let (udp_relay, tcp_relay) = bind_dns_relay()?;
    let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).step("listen on loopback")?;
    let Ok(SocketAddr::V4(allowed)) = server.local_addr() else {
        return Err("loopback has no address".into());
    };
    let attempts = [
        (SockType::Datagram, Ok(DNS_RELAY)),
        (SockType::Stream, Ok(DNS_RELAY)),
        (SockType::Stream, Ok(allowed)),
        (SockType::Stream, Err(Errno::EACCES)),
    ];
    // A send without an address must not wait for the broker.
    let addressed = syscalls::when([(5, SeccompCmpOp::Ne, 0)]).step("build a filter")?;
    let mut notified = calls(&[libc::SYS_socket, libc::SYS_connect]);
    notified.insert(libc::SYS_sendto, vec![addressed]);
    let broker = |listener: &_| {
        attempts.iter().try_for_each(|&(kind, verdict)| {
            let socket = inet_socket(kind)?;
            let call = next_call(listener)?;
            listener.answer_with(call.id, socket.as_fd()).step("inject a socket")?;
            let call = next_call(listener)?;
            let connected = verdict.and_then(|to| socket::connect(socket.as_raw_fd(), &SockaddrIn::from(to)));
            listener.answer(call.id, connected.map(|()| 0)).step("answer a connect")?;
            if kind == SockType::Datagram {
                answer_udp(&udp_relay).step("answer DNS over UDP")?;
            }
            Ok(())
        })
    };
    let workload = || {
        let connect = |kind| {
            let socket = inet_socket(kind)?;
            // The broker picks the destination. Left to the kernel, this port would be refused.
            let result = socket::connect(socket.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, 1));
            result.map(|()| socket).step("connect through the broker")
        };
        ask_udp(&connect(SockType::Datagram)?.into()).step("exchange DNS over UDP")?;
        echo_tcp(connect(SockType::Stream)?.into(), &tcp_relay).step("exchange DNS over TCP")?;
        echo_tcp(connect(SockType::Stream)?.into(), &server).step("use an allowed connection")?;
        let denied = connect(SockType::Stream).is_err_and(|problem| problem.contains("EACCES"));
        require(denied, "a denied connect was not refused")
    };
    brokered(notified, broker, workload)?;
    Ok("injected sockets carried UDP and TCP DNS, and one TCP connect was allowed and one denied")
}

fn inet_socket(kind: SockType) -> Trial<OwnedFd> {
    socket::socket(AddressFamily::Inet, kind, SockFlag::SOCK_CLOEXEC, None).step("make a socket")
}

fn ask_udp(client: &UdpSocket) -> io::Result<()> {
    client.set_read_timeout(Some(PATIENCE))?;
    client.send(b"?")?;
    client.recv(&mut [0]).map(drop)
}

fn answer_udp(relay: &UdpSocket) -> io::Result<()> {
    relay.set_read_timeout(Some(PATIENCE))?;
    relay.send_to(b"!", relay.recv_from(&mut [0])?.1).map(drop)
}

fn echo_tcp(mut client: TcpStream, server: &TcpListener) -> io::Result<()> {
    client.write_all(b"?")?;
    let (mut accepted, _) = server.accept()?;
    accepted.read_exact(&mut [0])?;
    accepted.write_all(b"!")?;
    client.read_exact(&mut [0])
}

fn confine_to_loopback() -> Trial<&'static str> {
    let lo = OsString::from("lo");
    let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).step("listen on loopback")?;
    setsockopt(&server, sockopt::BindToDevice, &lo).step("bind a socket to lo without capabilities")?;
    let undone = setsockopt(&server, sockopt::BindToDevice, &OsString::new());
    require(undone == Err(Errno::EPERM), "a socket's binding to lo could be undone")?;
    let _client = server.local_addr().and_then(TcpStream::connect).step("connect on loopback")?;
    let (accepted, _) = server.accept().step("accept on loopback")?;
    let device = getsockopt(&accepted, sockopt::BindToDevice).step("read a socket's device")?;
    require(device == lo, "an accepted socket is not bound to lo")?;
    Ok("a socket bound to lo stays bound, and so do those that it accepts")
}
