//! Test-runs the attached link program on every protocol and port.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use quick_cache::unsync::Cache;
use rayon::prelude::*;
use tenuo_ebpf::frame::{self, ACK, SYN};
use tenuo_ebpf::judge::TCP;
use tenuo_ebpf::{MAX_SANDBOXES, Rule};

use super::{Path, Row};
use crate::fence::{self, Attached, Fence, FencedLink, Fences, Record, Topology};

/// Addresses for documentation, which no rule names.
const STRANGERS: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1))];
const CLIENT_PORT: u16 = 40_000;

/// The pairs of program and rule that passed a sweep.
pub struct Sweeps(Cache<(u32, Rule), ()>);

impl Default for Sweeps {
    fn default() -> Self {
        Self(Cache::new(2 * MAX_SANDBOXES as usize))
    }
}

impl Sweeps {
    /// `rule_holds` says that the maps were just seen to hold the record's rule, so earlier sweeps apply.
    pub fn row(&mut self, fences: &Fences, fence: &Fence, attached: &[Attached], rule_holds: bool) -> Row {
        let record = &fence.record;
        let mut wrong = Vec::new();
        for link in &record.links {
            let on_link = |it: &&Attached| it.link.as_ref().is_some_and(|(name, _)| *name == link.host_name);
            let Some(program) = attached.iter().find(on_link) else { continue };
            // The program judges a packet by the rest of the rule alone.
            let key = (program.id, Rule { sandbox: 0, link: 0, ..record.rule().on_link(link.index) });
            if rule_holds && self.0.get(&key).is_some() {
                continue;
            }
            match sweep(fences, fence, link) {
                Ok(found) if found.is_empty() && rule_holds => self.0.insert(key, ()),
                Ok(found) => wrong.extend(found),
                Err(error) => return Row::unread(Path::Packets, &error),
            }
        }
        let evidence = match record.topology {
            _ if record.links.is_empty() => "there is no link to send on",
            Topology::Loopback => "in test runs the attached program dropped every frame",
            _ => {
                "in test runs the attached program passed the flow, and dropped every other IP protocol and \
                  TCP port, other addresses, forged sources, fragments, VLAN tags and non-IP frames"
            }
        };
        Row::unless(
            Path::Packets,
            &wrong,
            "run `tenuo-agent fence add` again, or restart the agent",
            evidence,
        )
    }
}

/// Names the kinds of frames that the program judged wrongly.
fn sweep(fences: &Fences, fence: &Fence, link: &FencedLink) -> Result<Vec<String>, fence::Error> {
    let flows = flows(&fence.record);
    let (own, peer) = flows[0];
    let is_open = link.index == fence.record.allowed.link;
    let program = fences.attached_program(fence, link)?;
    let mut wrong = Vec::new();
    for (kind, frames, should_pass) in cases(&flows, &fence.record, is_open) {
        if program.passes(frames.into_iter())?.contains(&!should_pass) {
            wrong.push(format!(
                "on {} it {} {kind}",
                link.host_name,
                if should_pass { "drops" } else { "passes" }
            ));
        }
    }
    let ports: Vec<_> = (0..=u16::MAX).filter(|&port| !is_open || port != peer.port()).collect();
    let good = frame::tcp(own, peer, SYN);
    let any_passes = |ports: &[u16]| {
        let frames = ports.iter().map(|&port| frame::to_port(good.clone(), port));
        Ok(program.passes(frames)?.contains(&true))
    };
    if ports.par_chunks(4096).map(any_passes).collect::<Result<Vec<_>, fence::Error>>()?.contains(&true) {
        wrong.push(format!("on {} it passes TCP to other ports", link.host_name));
    }
    Ok(wrong)
}

/// Each pair of the sandbox's and a peer's address. With no flow, a made-up one serves for the drops.
fn flows(record: &Record) -> Vec<(SocketAddr, SocketAddr)> {
    let flow = |peer: IpAddr| {
        let own = record.allowed.sources.iter().find(|own| own.is_ipv4() == peer.is_ipv4())?;
        Some((SocketAddr::new(*own, CLIENT_PORT), SocketAddr::new(peer, record.rule().port)))
    };
    let flows: Vec<_> = record.topology.peers().into_iter().filter_map(flow).collect();
    let made_up = (SocketAddr::new(STRANGERS[0], CLIENT_PORT), Topology::DEFAULT_PROXY.into());
    if flows.is_empty() { vec![made_up] } else { flows }
}

fn cases(
    flows: &[(SocketAddr, SocketAddr)],
    record: &Record,
    is_open: bool,
) -> Vec<(&'static str, Vec<Vec<u8>>, bool)> {
    let mut cases = Vec::new();
    for &(own, peer) in flows {
        let good = frame::tcp(own, peer, SYN);
        let stranger = STRANGERS[usize::from(peer.is_ipv6())];
        let protocols = (0..=u8::MAX).filter(|&it| it != TCP).map(|it| frame::ported(own, peer, it, SYN));
        let from_flow_port = |flags| {
            frame::tcp(
                SocketAddr::new(own.ip(), peer.port()),
                SocketAddr::new(peer.ip(), peer.port() ^ 1),
                flags,
            )
        };
        let peer_may_dial = is_open && record.rule().has(Rule::PEER_MAY_DIAL);
        if peer.is_ipv4() {
            let fragments = [0x2000, 0x0001, 0x3fff].map(|field| frame::fragment(good.clone(), field));
            cases.push(("fragments", fragments.into(), false));
        }
        cases.extend([
            ("other IP protocols", protocols.collect(), false),
            (
                "TCP to other addresses",
                vec![frame::tcp(own, SocketAddr::new(stranger, peer.port()), SYN)],
                false,
            ),
            ("forged sources", vec![frame::tcp(SocketAddr::new(stranger, CLIENT_PORT), peer, SYN)], false),
            ("connections from the flow's port", vec![from_flow_port(SYN)], false),
            ("answers from the flow's port", vec![from_flow_port(ACK)], peer_may_dial),
            ("VLAN-tagged frames", vec![frame::tagged(&good)], false),
            ("the flow", vec![good], is_open),
        ]);
    }
    let v6 = SocketAddr::new(STRANGERS[1], flows[0].1.port());
    let other_types = [0x0000, 0x0842, 0x8035, 0x8847, 0x8864, 0x88b5, 0x88cc, 0x88e5];
    cases.push(("IPv6", (0..=u8::MAX).map(|protocol| frame::ported(v6, v6, protocol, SYN)).collect(), false));
    cases.push(("non-IP frames", other_types.map(|kind| frame::ethernet(kind, &[0; 64])).into(), false));
    cases
}
