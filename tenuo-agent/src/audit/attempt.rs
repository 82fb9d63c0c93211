//! Moves the kernel's counts of bypass attempts into the log.

use tenuo_ebpf::judge::{ETHER_ARP, ICMPV6, TCP, UDP};
use tenuo_ebpf::{Hook, Reason};

use super::event::{Activity, Event, Outcome};
use super::log::{Error, Log};
use super::ocsf::Connection;
use crate::fence::{Attempts, Fences};

/// Appends every attempt that the log does not have yet, and gives how many attempts that was.
pub fn collect(fences: &Fences, log: &Log) -> Result<u64, Error> {
    let mut total = 0;
    fences.drain(|attempts, may_repeat| {
        let mut events: Vec<_> = attempts.iter().map(event).collect();
        if may_repeat {
            events = log.without_known(events)?;
        }
        total += events.iter().filter_map(|event| event.count).sum::<u64>();
        log.append_all(&events)
    })?;
    Ok(total)
}

fn event(attempts: &Attempts) -> Event {
    const OUTBOUND: u8 = 2;
    let outcome = if attempts.audited { Outcome::Audited } else { Outcome::Denied };
    let (code, message) = explain(attempts.reason);
    let mut event = Event::new(attempts.sandbox.as_ref(), Activity::Network, outcome, "ebpf")
        .under("fence")
        .because(code)
        .with_message(message);
    if let Some(ip) = attempts.destination {
        event = event.to(&ip.to_string(), attempts.port);
    }
    if let Some(hook) = attempts.hook {
        event = event.with("hook", &format!("{hook:?}").to_lowercase());
    }
    event = match &attempts.process {
        Some(process) => {
            let is_caller = matches!(attempts.hook, Some(Hook::Connect | Hook::Send));
            let event =
                event.by(process.pid, Some(process.uid), &process.executable).with("comm", &process.name);
            event.with("process", if is_caller { "caller" } else { "socket_owner" })
        }
        None => event.with("process", "unknown"),
    };
    let protocol_name = match (attempts.protocol, attempts.ether_type) {
        (Some(TCP), _) => Some("tcp".into()),
        (Some(UDP), _) => Some("udp".into()),
        (Some(1), _) => Some("icmp".into()),
        (Some(ICMPV6), _) => Some("ipv6-icmp".into()),
        (Some(number), _) => Some(format!("ip-{number}")),
        (None, Some(ETHER_ARP)) => Some("arp".into()),
        (None, other) => other.map(|ether_type| format!("ether-{ether_type:#06x}")),
    };
    let protocol_num = attempts.protocol.map(i32::from);
    event.connection_info = Some(Connection { direction_id: OUTBOUND, protocol_num, protocol_name });
    event.metadata.uid = Some(attempts.uid.to_string());
    event.time = attempts.first.timestamp_millis();
    event.count = Some(attempts.count);
    if attempts.count > 1 {
        (event.start_time, event.end_time) = (Some(event.time), Some(attempts.last.timestamp_millis()));
    }
    event
}

fn explain(reason: Reason) -> (&'static str, &'static str) {
    match reason {
        Reason::Destination => ("destination", "TCP to an address or port other than the supervisor's"),
        Reason::Protocol => ("protocol", "An IP protocol other than TCP"),
        Reason::Source => ("forged_source", "A source address that is not the sandbox's"),
        Reason::Fragment => ("fragment", "An IP fragment"),
        Reason::Options => ("ip_options", "An IPv4 packet with options"),
        Reason::Vlan => ("vlan", "A VLAN-tagged frame"),
        Reason::NotIp => ("not_ip", "A frame that is neither IP nor ARP"),
        Reason::Neighbour => ("neighbour", "ARP or neighbour discovery for a host other than the next hop"),
        Reason::Malformed => ("malformed", "A packet whose headers cannot be read"),
        Reason::Link => ("other_link", "A packet on a link that does not lead to the supervisor"),
        Reason::Overflow => ("flood", "Attempts past the sandbox's share of detailed records"),
    }
}
