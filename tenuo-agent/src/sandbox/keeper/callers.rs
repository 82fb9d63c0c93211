//! Finds the process behind a connection to the proxy, and pins each binary that the policy lists.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};
use procfs::process::{FDTarget, Process};

use crate::openshell::glob::BinaryGlob;
use crate::openshell::policy::Policy;
use crate::sandbox::rules::Caller;
use crate::sandbox::{PROXY, WORKLOAD, inside};
use crate::sys::locate;
use crate::sys::netns::NetNs;

/// Under a pattern, a workload can make new binaries without end. Forgetting one would unpin it.
const MAX_PINS: usize = 16_384;

/// Where an OpenShell image has this program. A policy that lists it there means ours.
const AGENT_IN_IMAGES: &str = "/usr/local/bin/tenuo-agent";

const MAX_ANCESTORS: usize = 64;

pub(super) struct Callers {
    /// A sock_diag socket in the workload's namespace.
    diag: OwnedFd,
    members: PathBuf,
    init: u32,
    pins: HashMap<String, Pin>,
}

struct Pin {
    sha256: [u8; 32],
    /// While this is the same, so is the file.
    stamp: (u64, u64, u64, i64, i64),
}

/// The binaries that a policy lists, each with the file that its path leads to.
pub(super) struct Listed(Vec<(BinaryGlob, Option<PathBuf>)>);

impl Listed {
    pub fn of(policy: &Policy, agent: &Path) -> Self {
        let resolve = |path: &str| match fs::canonicalize(path) {
            Ok(file) if file != agent && path != AGENT_IN_IMAGES => Some(file),
            Err(_) if path != AGENT_IN_IMAGES => None,
            _ => Some(inside::AGENT.into()),
        };
        let binaries = policy.network_policies.values().flat_map(|rule| &rule.binaries);
        Self(binaries.map(|binary| (binary.path.clone(), resolve(binary.path.as_str()))).collect())
    }

    fn names_of(&self, executable: &str) -> Vec<String> {
        let name = |(listed, file): &(BinaryGlob, Option<PathBuf>)| match file {
            _ if listed.matches(executable) => Some(executable.into()),
            Some(file) if file == Path::new(executable) => Some(listed.as_str().into()),
            _ => None,
        };
        self.0.iter().filter_map(name).collect()
    }
}

impl Callers {
    pub fn new(workload: &NetNs, cgroup: &Path, init: u32) -> io::Result<Self> {
        let open = || {
            socket(
                AddressFamily::Netlink,
                SockType::Raw,
                SockFlag::SOCK_CLOEXEC,
                SockProtocol::NetlinkSockDiag,
            )
        };
        Ok(Self {
            diag: workload.run(open)??,
            members: cgroup.join("cgroup.procs"),
            init,
            pins: HashMap::new(),
        })
    }

    /// The error is the reason for refusing the connection.
    pub fn identify(&mut self, port: u16, listed: &Listed) -> Result<Caller, String> {
        let unknown = |error| format!("the calling process could not be identified: {error}");
        let (members, holders) = self.holders(port).map_err(unknown)?;
        let mut callers = Vec::new();
        for holder in holders {
            match self.describe(holder, &members, listed) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) if error.kind() == io::ErrorKind::InvalidData => return Err(error.to_string()),
                caller => callers.push(caller.map_err(unknown)?),
            }
        }
        let mut callers = callers.into_iter();
        let mut first = callers.next().ok_or("the calling process has ended")?;
        // Any of the processes that share a socket can use it, so it gets only what all of them may do.
        for other in callers {
            first.names.retain(|name| other.names.contains(name));
        }
        Ok(first)
    }

    /// The sandbox's processes, and those of them that hold the socket. A handle stays with its process,
    /// whoever gets the pid later.
    fn holders(&self, port: u16) -> io::Result<(Vec<u32>, Vec<Process>)> {
        let wanted = u64::from(self.inode(port)?);
        let members = fs::read_to_string(&self.members)?;
        let members: Vec<u32> =
            members.lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid != self.init).collect();
        let holds = |process: &Process| {
            let mut open = process.fd().into_iter().flatten().flatten();
            open.any(|fd| matches!(fd.target, FDTarget::Socket(inode) if inode == wanted))
        };
        let holders = members.iter().flat_map(|pid| Process::new(pid.cast_signed())).filter(holds).collect();
        Ok((members, holders))
    }

    /// Looks one socket up. Reading /proc/net/tcp instead would walk the whole machine's table.
    fn inode(&self, port: u16) -> io::Result<u32> {
        const SOCK_DIAG_BY_FAMILY: u16 = 20;
        const INODE_AT: usize = 16 + 68;
        let address = |ip: std::net::Ipv4Addr| [&ip.octets()[..], &[0; 12]].concat();
        let header =
            [&72u32.to_ne_bytes()[..], &SOCK_DIAG_BY_FAMILY.to_ne_bytes(), &1u16.to_ne_bytes(), &[0; 8]];
        let any_state = [&[libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0][..], &[0xff; 4]];
        let ends =
            [&port.to_be_bytes()[..], &PROXY.port().to_be_bytes(), &address(WORKLOAD), &address(*PROXY.ip())];
        let any_link_or_cookie = [&[0; 4][..], &[0xff; 8]];
        let request =
            [header.concat(), any_state.concat(), ends.concat(), any_link_or_cookie.concat()].concat();
        send(self.diag.as_raw_fd(), &request, MsgFlags::empty())?;
        let mut reply = [0; 1024];
        let length = recv(self.diag.as_raw_fd(), &mut reply, MsgFlags::empty())?;
        match reply[..length].get(INODE_AT..).and_then(<[u8]>::first_chunk) {
            Some(inode) if reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes() => Ok(u32::from_ne_bytes(*inode)),
            _ => Err(io::Error::other("its socket has closed, or the kernel lacks CONFIG_INET_TCP_DIAG")),
        }
    }

    /// A rule for a binary also covers what it starts.
    fn describe(&mut self, holder: Process, members: &[u32], listed: &Listed) -> io::Result<Caller> {
        let parent = |child: &Process| {
            let parent = Process::new(child.stat().ok()?.ppid).ok()?;
            // An orphan gets another parent, so the pid had not been reused when it was opened.
            (child.stat().ok()?.ppid == parent.pid).then_some(parent)
        };
        let pid = holder.pid.cast_unsigned();
        let lineage = std::iter::successors(Some(holder), parent);
        let mut caller = Caller { pid, binary: String::new(), names: Vec::new() };
        for member in lineage.take_while(|it| members.contains(&it.pid.cast_unsigned())).take(MAX_ANCESTORS) {
            // The name is read from the open file, so that an `exec` in between cannot part the two.
            let file = member.open_relative("exe").map_err(|error| match error {
                procfs::ProcError::NotFound(_) => io::ErrorKind::NotFound.into(),
                error => io::Error::other(error),
            })?;
            let path = fs::read_link(locate::fd_path(&file))?.to_string_lossy().into_owned();
            let names = listed.names_of(&path);
            // That one is mounted read-only, and is the program that is running here.
            if !names.is_empty() && path != inside::AGENT {
                self.check_pin(&path, file)?;
            }
            caller.names.extend(names);
            if member.pid.cast_unsigned() == pid {
                caller.binary = path;
            }
        }
        caller.names.sort();
        caller.names.dedup();
        Ok(caller)
    }

    fn check_pin(&mut self, path: &str, file: File) -> io::Result<()> {
        let about = file.metadata()?;
        let stamp = (about.dev(), about.ino(), about.size(), about.ctime(), about.ctime_nsec());
        if self.pins.get(path).is_some_and(|pin| pin.stamp == stamp) {
            return Ok(());
        }
        if self.pins.len() >= MAX_PINS && !self.pins.contains_key(path) {
            let problem =
                format!("{MAX_PINS} binaries have connected, which is the limit; restart the sandbox");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        let sha256 = crate::userfile::sha256(&file)?;
        if self.pins.get(path).is_some_and(|pin| pin.sha256 != sha256) {
            let problem =
                format!("binary '{path}' has changed since its first use; restart the sandbox to trust it");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        self.pins.insert(path.into(), Pin { sha256, stamp });
        Ok(())
    }
}
