//! What a sandbox did before its fence went up.

use std::fs;
use std::time::Duration;

use nix::time::ClockId;

use super::handle::Fence;
use super::links::{self, Link, Traffic};
use super::record::{FencedLink, Unfenced};

const ETHERNET_HEADER: u64 = 14;
/// One ARP message, unpadded.
const ANNOUNCEMENT: Traffic = Traffic { packets: 1, bytes: ETHERNET_HEADER + 28 };

/// Measured after the fence is up, so it can only overstate.
pub fn measure(fence: &Fence, links: &[Link]) -> Unfenced {
    let sent = |link: &FencedLink| sent(fence, link, &links.iter().find(|it| it.index == link.index)?.name);
    let oldest =
        fence.processes().unwrap_or_default().into_iter().filter_map(crate::sys::locate::started).min();
    let now = ClockId::CLOCK_BOOTTIME.now().map_or(0, |now| Duration::from(now).as_millis() as u64);
    Unfenced {
        milliseconds: oldest.map_or(0, |ticks| now.saturating_sub(ticks * 1000 / procfs::ticks_per_second())),
        packets: fence.record.links.iter().filter_map(sent).sum(),
    }
}

/// The packets that came out of the link `name`, less those that the kernel sends by itself.
fn sent(fence: &Fence, link: &FencedLink, name: &str) -> Option<u64> {
    // The files are missing where IPv6 is off.
    let read = |path: String| fence.netns.visit(|| fs::read_to_string(path).unwrap_or_default()).ok();
    let chatter = || Some(ipv6_chatter(&read(format!("/proc/thread-self/net/dev_snmp6/{name}"))?));
    let received = || Some(links::one(fence.host_end(link)?.netns, link.host_index).ok()?.received);
    // The kernel goes on chattering, and the two counts must be of one moment.
    let (mut own, mut all) = (chatter()?, received()?);
    for _ in 0..3 {
        let later = chatter()?;
        if later == own {
            break;
        }
        (own, all) = (later, received()?);
    }
    let rest = Traffic {
        packets: all.packets.saturating_sub(own.packets),
        bytes: all.bytes.saturating_sub(own.bytes),
    };
    // With `arp_notify`, which CNI plugins set, the kernel announces the link's address as it comes up.
    let announces =
        || read(format!("/proc/sys/net/ipv4/conf/{name}/arp_notify")).is_some_and(|on| on == "1\n");
    Some(if rest == ANNOUNCEMENT && announces() { 0 } else { rest.packets })
}

/// What the kernel has sent to set up IPv6, from a link's statistics. Other IPv6 adds only to the bytes.
fn ipv6_chatter(statistics: &str) -> Traffic {
    let sum = |names: &[&str]| -> u64 {
        let counters = statistics.lines().filter_map(|line| line.split_once(char::is_whitespace));
        counters
            .filter(|(name, _)| names.contains(name))
            .filter_map(|(_, n)| n.trim().parse::<u64>().ok())
            .sum()
    };
    let packets = sum(&["Icmp6OutRouterSolicits", "Icmp6OutNeighborSolicits", "Icmp6OutMLDv2Reports"]);
    Traffic { packets, bytes: sum(&["Ip6OutOctets"]) + packets * ETHERNET_HEADER }
}
