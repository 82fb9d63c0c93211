//! Which names and addresses stand for the same server.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The addresses of each name that resolved.
pub type Addresses = BTreeMap<String, BTreeSet<IpAddr>>;

/// OpenShell's drivers point these at the machine that runs the sandbox, whatever they mean elsewhere.
const HOST_ALIASES: [&str; 3] =
    ["host.openshell.internal", "host.docker.internal", "host.containers.internal"];
const DEADLINE: Duration = Duration::from_secs(10);
const THREADS: usize = 16;

/// Asks this machine's resolver, for at most 10 seconds in all.
pub fn resolve(mut names: BTreeSet<String>) -> Addresses {
    names.retain(|name| !is_host_alias(name));
    let (sender, answers) = mpsc::channel();
    let threads = names.len().min(THREADS);
    let queue = Arc::new(Mutex::new(names));
    for _ in 0..threads {
        let (queue, sender) = (queue.clone(), sender.clone());
        // A look-up cannot be cancelled, so a late thread is left to end by itself.
        std::thread::spawn(move || {
            for name in std::iter::from_fn(|| queue.lock().pop_first()) {
                let found = (name.as_str(), 0).to_socket_addrs().into_iter().flatten();
                let _ = sender.send((name, found.map(|address| address.ip()).collect()));
            }
        });
    }
    drop(sender);
    let end = Instant::now() + DEADLINE;
    let addresses =
        std::iter::from_fn(|| answers.recv_timeout(end.saturating_duration_since(Instant::now())).ok())
            .collect();
    queue.lock().clear();
    addresses
}

/// [`resolve`] on the machine that runs the sandbox, where OpenShell's names for the host are its own addresses.
pub fn resolve_on_sandbox_host(names: BTreeSet<String>) -> Addresses {
    let own = || {
        let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|it| it.address);
        // Link-local addresses are refused by OpenShell, and would change with each sandbox's link.
        interfaces.filter_map(|it| match (it.as_sockaddr_in(), it.as_sockaddr_in6()) {
            (Some(v4), _) => Some(IpAddr::from(v4.ip())),
            (_, v6) => v6.map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::from),
        })
    };
    let aliases: Vec<_> =
        names.iter().filter(|name| is_host_alias(name)).map(|name| (name.clone(), own().collect())).collect();
    resolve(names).into_iter().chain(aliases).collect()
}

pub(super) struct Names(Addresses);

impl Names {
    pub fn look_up(hosts: BTreeSet<&str>, resolve: impl FnOnce(BTreeSet<String>) -> Addresses) -> Self {
        let wanted: BTreeSet<String> =
            hosts.into_iter().filter(|host| literal(host).is_none()).map(Into::into).collect();
        let mut found = resolve(wanted.clone());
        found.retain(|name, addresses| wanted.contains(name) && !addresses.is_empty());
        Self(found)
    }

    /// Empty if they are not known.
    pub fn addresses(&self, host: &str) -> BTreeSet<IpAddr> {
        let resolved = self.0.get(host).into_iter().flatten().map(IpAddr::to_canonical);
        resolved.chain(literal(host)).collect()
    }

    /// `None` if one of them did not resolve.
    pub fn same_server(&self, a: &str, b: &str) -> Option<bool> {
        if a.trim_end_matches('.') == b.trim_end_matches('.') || (is_host_alias(a) && is_host_alias(b)) {
            return Some(true);
        }
        let (a, b) = (self.addresses(a), self.addresses(b));
        (!a.is_empty() && !b.is_empty()).then(|| !a.is_disjoint(&b))
    }

    /// The spellings of a server that are known without a look at the policy, its own name first.
    pub fn spellings(&self, host: &str) -> Vec<String> {
        let aliases = HOST_ALIASES.iter().filter(|_| is_host_alias(host)).map(ToString::to_string);
        let others = self.addresses(host).into_iter().map(|ip| ip.to_string()).chain(aliases);
        std::iter::once(host.to_owned()).chain(others.filter(|other| other != host)).collect()
    }

    pub fn into_addresses(self) -> Addresses {
        self.0
    }
}

/// The address that a host spells, in any form that a resolver takes, such as `0x0a000001`.
pub(super) fn literal(host: &str) -> Option<IpAddr> {
    let ip = match url::Host::parse(host) {
        Ok(url::Host::Ipv4(ip)) => ip.into(),
        Ok(url::Host::Ipv6(ip)) => ip.into(),
        _ => host.parse::<IpAddr>().ok()?,
    };
    Some(ip.to_canonical())
}

fn is_host_alias(host: &str) -> bool {
    HOST_ALIASES.contains(&host.trim_end_matches('.'))
}
