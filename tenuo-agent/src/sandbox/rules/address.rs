//! Which addresses a host's name may resolve to.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;

use crate::openshell::policy::Endpoint;

/// etcd's, the Kubernetes API's and the kubelet's, which OpenShell refuses too.
const CONTROL_PLANE_PORTS: [u16; 5] = [2379, 2380, 6443, 10250, 10255];

/// Loopback, link-local and unspecified.
const NEVER: [&str; 6] = ["127.0.0.0/8", "169.254.0.0/16", "0.0.0.0/8", "::1/128", "::/128", "fe80::/10"];

/// Not on the public internet.
#[rustfmt::skip]
const PRIVATE: [&str; 15] = [
    "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "192.0.0.0/24", "198.18.0.0/15",
    "192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3",
    "fc00::/7", "fec0::/10", "ff00::/8", "64:ff9b:1::/48", "::/96",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Addresses {
    Public,
    /// The policy names the host exactly, which also declares its private addresses.
    Any,
    /// Only what each of these `allowed_ips` lists holds.
    Listed(Vec<Vec<IpNet>>),
}

impl Addresses {
    pub(super) fn of<'a>(endpoints: impl Iterator<Item = &'a Endpoint> + Clone) -> Self {
        let lists = endpoints.clone().map(|endpoint| &endpoint.allowed_ips).filter(|list| !list.is_empty());
        match lists.cloned().collect::<Vec<_>>() {
            lists if !lists.is_empty() => Self::Listed(lists),
            _ if endpoints.flat_map(|endpoint| &endpoint.host).any(|host| !host.is_wildcard()) => Self::Any,
            _ => Self::Public,
        }
    }

    /// The error is the reason.
    pub fn check(&self, address: SocketAddr) -> Result<(), String> {
        let ip = plain(address.ip());
        let within = |ranges| networks(ranges).any(|network| network.contains(&ip));
        match self {
            _ if within(&NEVER) => Err(format!("{ip} is a loopback, link-local or unspecified address")),
            Self::Public if within(&PRIVATE) => {
                Err(format!("{ip} is an internal address; list it in allowed_ips"))
            }
            Self::Public => Ok(()),
            _ if CONTROL_PLANE_PORTS.contains(&address.port()) => {
                Err(format!("port {} is a control-plane port", address.port()))
            }
            Self::Listed(lists)
                if !lists.iter().all(|list| list.iter().any(|network| network.contains(&ip))) =>
            {
                Err(format!("{ip} is not in allowed_ips"))
            }
            Self::Any | Self::Listed(_) => Ok(()),
        }
    }
}

/// Whether a range holds an address that is always refused.
pub(super) fn overlaps_refused(range: &IpNet) -> bool {
    networks(&NEVER).any(|never| never.contains(range) || range.contains(&never))
}

fn networks(ranges: &'static [&'static str]) -> impl Iterator<Item = IpNet> {
    ranges.iter().map(|range| range.parse().expect("the tables above hold valid ranges"))
}

/// The IPv4 address that a mapped or NAT64 address stands for.
fn plain(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        ip => ip.to_canonical(),
    }
}
