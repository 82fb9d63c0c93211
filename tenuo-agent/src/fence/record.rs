//! What is known about each fence. It is kept in a map, so it lasts exactly as long as the fence.

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddrV4};
use std::path::PathBuf;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tenuo_ebpf::{Addr, Rule};

use super::error::{Context, Error, Result};
use super::maps::Table;
use crate::sandbox_id::SandboxId;

pub const FORMAT: u64 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub format: u64,
    pub id: SandboxId,
    #[serde(flatten)]
    pub topology: Topology,
    pub mode: Mode,
    pub origin: Origin,
    /// The cookie of the sandbox's network namespace.
    pub netns: u64,
    pub netns_inode: u64,
    /// A process that was in or near the namespace, and the PID namespace in which it had that pid.
    pub pid: u32,
    pub pid_namespace: u64,
    /// The workload's cgroup, as a path below the root of the v2 tree.
    pub cgroup: PathBuf,
    /// The ids of the cgroups on that path, topmost first.
    pub cgroup_ids: Vec<u64>,
    pub allowed: Allowed,
    pub links: Vec<FencedLink>,
    pub fenced_at: DateTime<Utc>,
    pub unfenced: Unfenced,
    /// The fence is gone, and the record waits only for its last attempts to be read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub removed: bool,
}

/// What may leave a sandbox's network namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "topology", rename_all = "snake_case")]
pub enum Topology {
    /// TCP to the proxy.
    Veth { proxy: SocketAddrV4 },
    /// Nothing.
    Loopback,
    /// The control flow with the supervisor, whichever side opens it.
    Pod { supervisor: Vec<IpAddr>, port: u16 },
}

impl Topology {
    pub const DEFAULT_PROXY: SocketAddrV4 = SocketAddrV4::new(std::net::Ipv4Addr::new(10, 200, 0, 1), 3128);
    pub const CONTROL_PORT: u16 = 5500;

    pub fn peers(&self) -> Vec<IpAddr> {
        match self {
            Self::Veth { proxy } => vec![(*proxy.ip()).into()],
            Self::Loopback => Vec::new(),
            Self::Pod { supervisor, .. } => supervisor.clone(),
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Veth { .. } => "veth",
            Self::Loopback => "loopback",
            Self::Pod { .. } => "pod",
        }
    }
}

/// Says what may leave.
impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Veth { proxy } => write!(f, "TCP to {proxy}"),
            Self::Loopback => write!(f, "nothing"),
            Self::Pod { supervisor, port } => {
                let addresses: Vec<_> = supervisor.iter().map(IpAddr::to_string).collect();
                write!(f, "TCP {port} with {}", addresses.join(", "))
            }
        }
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, schemars::JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Deny and record
    #[default]
    Enforce,
    /// Only record what would be denied
    Audit,
}

/// Who asked for a fence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// `fence add` or `exec`.
    Command,
    Docker,
    Podman,
    Kubernetes,
}

/// The sandbox's side of the flow. It is fixed when the fence goes up, whatever the sandbox changes later.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowed {
    /// The index of the link inside the sandbox; 0 if there is no flow.
    pub link: u32,
    pub sources: Vec<IpAddr>,
    pub gateways: Vec<IpAddr>,
}

/// A link of the sandbox whose host end was given the link program.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FencedLink {
    /// Its index in the sandbox when it was fenced, which decides its rule.
    pub index: u32,
    pub host_name: String,
    pub host_index: u32,
    /// The cookie of the host end's namespace.
    pub host_netns: u64,
    pub host_netns_inode: u64,
}

impl FencedLink {
    /// What names a link. The sandbox can change everything about its own end.
    pub fn host_end(&self) -> (u64, u32) {
        (self.host_netns, self.host_index)
    }
}

/// What happened while the sandbox had no whole fence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unfenced {
    /// At most how long: before the fence went up, in audit mode, and in each gap that the agent repaired.
    pub milliseconds: u64,
    /// What its links had sent when the fence went up, less the kernel's own IPv6 housekeeping.
    pub packets: u64,
}

impl Record {
    /// The rule that the kernel's maps should hold.
    pub fn rule(&self) -> Rule {
        fn slots<const N: usize>(addresses: &[IpAddr]) -> [Addr; N] {
            std::array::from_fn(|index| addresses.get(index).map_or(Addr::NONE, |&ip| ip.into()))
        }
        let (port, flags) = match self.topology {
            Topology::Veth { proxy } => (proxy.port(), Rule::REDIRECTS),
            Topology::Loopback => (0, 0),
            Topology::Pod { port, .. } => (port, Rule::PEER_MAY_DIAL),
        };
        Rule {
            sandbox: self.netns,
            link: self.allowed.link,
            port,
            flags: if self.mode == Mode::Audit { flags | Rule::AUDIT } else { flags },
            sources: slots(&self.allowed.sources),
            peers: slots(&self.topology.peers()),
            gateways: slots(&self.allowed.gateways),
        }
    }

    /// The time since the fence went up in its present mode.
    pub fn age(&self) -> std::time::Duration {
        (Utc::now() - self.fenced_at).to_std().unwrap_or_default()
    }

    pub(super) fn unfenced_so_far(&self) -> Unfenced {
        let audited = if self.mode == Mode::Audit { self.age().as_millis() as u64 } else { 0 };
        Unfenced { milliseconds: self.unfenced.milliseconds + audited, ..self.unfenced }
    }

    fn key(&self) -> Key {
        let mut key = [0; KEY_SIZE];
        key[..8].copy_from_slice(&self.netns.to_le_bytes());
        key[8..][..self.id.as_str().len()].copy_from_slice(self.id.as_str().as_bytes());
        Key(key)
    }
}

const KEY_SIZE: usize = 8 + SandboxId::MAX_LEN;
/// With its key and header, an entry must fit the kernel allocator's largest size, 4 KiB.
const VALUE_SIZE: usize = 3584;

/// The namespace's cookie and then the id, so that either can be found without reading values.
pub struct Key([u8; KEY_SIZE]);

impl Key {
    pub fn is(&self, id: &SandboxId) -> bool {
        self.0[8..].split(|&byte| byte == 0).next() == Some(id.as_str().as_bytes())
    }

    pub fn netns(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.0[index]))
    }
}

/// Each value is a [`Record`] in JSON, padded with spaces.
pub struct Records(pub Table<[u8; KEY_SIZE], [u8; VALUE_SIZE]>);

impl Records {
    pub fn matching(&self, wanted: impl Fn(&Key) -> bool) -> Result<Vec<Record>> {
        let mut keys = Vec::from_iter(self.0.keys()?.into_iter().filter(|&key| wanted(&Key(key))));
        keys.sort_unstable();
        keys.into_iter().filter_map(|key| self.read(&Key(key)).transpose()).collect()
    }

    /// The stored form of `record`, which another process may have changed or deleted.
    pub fn current(&self, record: &Record) -> Result<Option<Record>> {
        self.read(&record.key())
    }

    pub fn write(&self, record: &Record) -> Result<()> {
        let mut value = [b' '; VALUE_SIZE];
        serde_json::to_writer(&mut value[..], record)
            .map_err(|_| io::Error::other("it is too large; is the cgroup's path unusually long?"))
            .context(|| format!("store the record of {}", record.id))?;
        self.0.set(&record.key().0, &value)
    }

    pub fn delete(&self, record: &Record) -> Result<()> {
        self.0.remove(&record.key().0)
    }

    fn read(&self, key: &Key) -> Result<Option<Record>> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u64,
        }
        let Some(value) = self.0.get(&key.0)? else { return Ok(None) };
        let json = value.trim_ascii_end();
        match serde_json::from_slice::<Record>(json) {
            Ok(record) if record.format == FORMAT => Ok(Some(record)),
            result => match serde_json::from_slice(json) {
                Ok(Versioned { format }) if format != FORMAT => Err(Error::NewerRecord(format)),
                _ => result.map(Some).context(|| "read a fence's record"),
            },
        }
    }
}
