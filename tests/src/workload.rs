use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use tenuo_agent::sys::cgroup::OwnedCgroup;
use tenuo_agent::sys::netns::NetNs;

use crate::{Lab, Run, tools};

/// Runs `ip` in the calling thread's namespace. Commands are separated by `;`.
#[track_caller]
pub fn ip(commands: &str) {
    for command in commands.split(';') {
        Command::new("ip").args(command.split_whitespace()).run().ok();
    }
}

/// A running `probe` that takes commands.
pub struct Probe {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Probe {
    /// `command` is `probe` itself, or something that passes stdin and stdout on to one.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Gives `ok`, or the name of the error.
    pub fn tries(&mut self, command: &str) -> String {
        writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
        let mut answer = String::new();
        self.answers.read_line(&mut answer).unwrap();
        answer.trim_end().into()
    }

    #[track_caller]
    pub fn does(&mut self, command: &str) {
        assert_eq!(self.tries(command), "ok", "{command}");
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A sandbox made by hand: a network namespace, a cgroup and a `probe` that is root in them.
pub struct Workload {
    pub probe: Probe,
    pub netns: NetNs,
    pub cgroup: OwnedCgroup,
}

impl Workload {
    /// With no link but loopback.
    pub fn isolated() -> Self {
        let (netns, cgroup) = (NetNs::create().unwrap(), OwnedCgroup::create("tenuo-test").unwrap());
        netns.bring_up_loopback().unwrap();
        Self { probe: Self::probe_in(&netns, &cgroup), netns, cgroup }
    }

    /// As OpenShell 0.0.x lays it out: `eth0` at 10.200.0.2, and `host0` at 10.200.0.1 in the caller's
    /// namespace. They also have fd00::2 and fd00::1.
    pub fn with_veth() -> Self {
        let workload = Self::isolated();
        workload.link("host0", "eth0", "10.200.0");
        ip("addr add fd00::1/64 dev host0 nodad");
        workload.ip("addr add fd00::2/64 dev eth0 nodad; route add default via 10.200.0.1");
        // So that IPv6 probes leave without waiting for neighbour discovery.
        workload.ip("neigh add fd00::1 lladdr 02:00:00:00:00:02 dev eth0");
        workload
    }

    /// Adds a veth with `NETWORK.1` in the caller's namespace and `NETWORK.2` inside.
    pub fn link(&self, outer: &str, inner: &str, network: &str) {
        let pid = self.pid();
        ip(&format!("link add {outer} address 02:00:00:00:00:02 type veth peer name {inner} netns {pid}"));
        ip(&format!("addr add {network}.1/24 dev {outer}; link set {outer} up"));
        self.ip(&format!("addr add {network}.2/24 dev {inner}; link set {inner} up"));
    }

    pub fn pid(&self) -> u32 {
        self.probe.pid()
    }

    #[track_caller]
    pub fn ip(&self, commands: &str) {
        self.netns.visit(|| ip(commands)).unwrap();
    }

    /// Starts one more `probe` in the sandbox.
    pub fn another_probe(&self) -> Probe {
        Self::probe_in(&self.netns, &self.cgroup)
    }

    /// Replaces the probe with one that is confined as a container's workload is.
    pub fn confined(self) -> Self {
        self.confined_to("/".as_ref())
    }

    /// The same, and it sees only the files below `root`.
    pub fn confined_to(mut self, root: &std::path::Path) -> Self {
        let start = || {
            nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWPID).unwrap();
            Probe::start(&mut Command::new(tools::probe()))
        };
        self.probe = self.netns.run(start).unwrap();
        self.cgroup.add(self.pid()).unwrap();
        self.probe.does(&format!("chroot {}", root.display()));
        self.probe.does("confine");
        self
    }

    /// `fence add`, with more flags.
    #[track_caller]
    pub fn fence(&self, lab: &Lab, id: &str, flags: &str) {
        lab.agent(&format!("fence add --sandbox-id {id} --pid {} {flags}", self.pid())).run().ok();
    }

    fn probe_in(netns: &NetNs, cgroup: &OwnedCgroup) -> Probe {
        let probe = netns.visit(|| Probe::start(&mut Command::new(tools::probe()))).unwrap();
        cgroup.add(probe.pid()).unwrap();
        probe
    }
}
