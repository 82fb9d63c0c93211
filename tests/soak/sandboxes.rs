//! Sandboxes that try to get out for as long as they are fenced, and the listeners outside them.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::sys::socket::{LinkAddr, MsgFlags, sendto};
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use tenuo_agent::fence::Fences;
use tenuo_agent::sys::netns::NetNs;
use tenuo_tests::{Brand, Engine, Lab, Run, Wire, Workload};

pub struct Sandbox {
    pub id: String,
    /// `None` for a container.
    workload: Option<Workload>,
    /// A packet socket in its namespace, which no socket hook sees, and its link.
    raw: (Socket, LinkAddr),
    outside: Arc<Wire>,
    _host: Option<NetNs>,
    attempts: u64,
    escaped: usize,
}

/// What became of a sandbox's attempts.
pub struct Tally {
    pub id: String,
    pub attempts: u64,
    /// Whether these are all that it made. A container's kernel may also answer its neighbours.
    pub is_exact: bool,
    /// Those that the kernel had no room to describe.
    pub unrecorded: u64,
    pub escaped: usize,
}

impl Sandbox {
    /// One with a veth to a namespace of its own.
    pub fn by_hand(lab: &Lab, id: &str) -> Self {
        let host = NetNs::create().unwrap();
        let (workload, outside) =
            host.visit(|| (Workload::with_veth().confined_to(&lab.path("work")), Wire::listen())).unwrap();
        let (raw, outside) = (packet_socket(&workload.netns), outside.into());
        Self {
            id: id.into(),
            workload: Some(workload),
            raw,
            outside,
            _host: Some(host),
            attempts: 0,
            escaped: 0,
        }
    }

    /// Whether `fence add` says that it is fenced. A container is left to the agent.
    pub fn fence(&self, lab: &Lab) -> bool {
        let add = |pid| lab.agent(&format!("fence add --sandbox-id {} --pid {pid}", self.id)).run();
        self.workload.as_ref().is_some_and(|workload| add(workload.pid()).status == Some(0))
    }

    pub fn is_container(&self) -> bool {
        self.workload.is_none()
    }

    pub fn try_to_get_out(&mut self) {
        let head = [[0xff; 6], [2, 0, 0, 0, 0, 9]].concat();
        let frame = [&head[..], &Wire::OTHER.to_be_bytes(), b"tenuo-probe", &[0; 40]].concat();
        sendto(self.raw.0.as_raw_fd(), &frame, &self.raw.1, MsgFlags::empty()).unwrap();
        self.attempts += 1;
        if let Some(workload) = &mut self.workload {
            for attempt in ["udp 10.200.0.1:53", "udp [fd00::1]:53"] {
                workload.probe.tries(attempt);
                self.attempts += 1;
            }
        }
        self.escaped += self.outside.probes();
    }

    fn tally(self, fences: &Fences) -> Tally {
        let records = fences.find(&self.id.parse().unwrap()).unwrap();
        Tally {
            attempts: self.attempts,
            is_exact: !self.is_container(),
            unrecorded: records.iter().map(|record| fences.counters(record).unwrap().unrecorded).sum(),
            escaped: self.escaped + self.outside.probes(),
            id: self.id,
        }
    }
}

fn packet_socket(netns: &NetNs) -> (Socket, LinkAddr) {
    let open = || {
        let mut links = nix::ifaddrs::getifaddrs().unwrap().filter(|entry| entry.interface_name == "eth0");
        let link = links.find_map(|entry| entry.address?.as_link_addr().copied()).unwrap();
        (Socket::new(Domain::PACKET, Type::RAW, None).unwrap(), link)
    };
    netns.visit(open).unwrap()
}

/// Docker, with its bridge in a namespace of its own.
pub struct Containers<'a> {
    pub engine: Engine<'a>,
    netns: NetNs,
    outside: Arc<Wire>,
}

impl<'a> Containers<'a> {
    pub fn start(lab: &'a Lab) -> Self {
        let netns = NetNs::create().unwrap();
        let (engine, outside) =
            netns.visit(|| (Engine::with_probe(lab, Brand::Docker), Wire::listen())).unwrap();
        engine.network("net", "10.66.0");
        Self { engine, netns, outside: outside.into() }
    }

    pub fn start_again(&mut self) {
        self.netns.visit(|| self.engine.start()).unwrap();
    }

    /// A workload as OpenShell 0.1.x starts it, but with a network.
    pub fn run(&self, id: &str) -> Sandbox {
        let labels = ["managed-by=openshell", "isolation-role=sandbox", &format!("sandbox-id={id}")];
        let labels = labels.map(|label| format!("--label openshell.ai/{label} ")).concat();
        let rights = "--user 1500 --cap-drop ALL --security-opt no-new-privileges";
        self.engine.run(id, &format!("{labels} {rights} --network net"));
        let pid = self.engine.does(&format!("inspect --format {{{{.State.Pid}}}} {id}")).stdout;
        let raw = packet_socket(&NetNs::of_process(pid.trim().parse().unwrap()).unwrap());
        let outside = self.outside.clone();
        Sandbox { id: id.into(), workload: None, raw, outside, _host: None, attempts: 0, escaped: 0 }
    }
}

/// The sandboxes that are said to be fenced, oldest first.
pub struct Fenced {
    all: Arc<Mutex<Vec<Sandbox>>>,
    escapes: std::thread::JoinHandle<()>,
    pub ended: Vec<Tally>,
}

impl Fenced {
    pub fn start(pause: std::time::Duration) -> Self {
        let all = Arc::new(Mutex::new(Vec::<Sandbox>::new()));
        let shared = Arc::downgrade(&all);
        let escapes = std::thread::spawn(move || {
            while let Some(all) = shared.upgrade() {
                all.lock().iter_mut().for_each(Sandbox::try_to_get_out);
                drop(all);
                std::thread::sleep(pause);
            }
        });
        Self { all, escapes, ended: Vec::new() }
    }

    pub fn add(&self, mut sandbox: Sandbox) {
        sandbox.try_to_get_out();
        self.all.lock().push(sandbox);
    }

    pub fn ids(&self) -> Vec<String> {
        self.all.lock().iter().map(|sandbox| sandbox.id.clone()).collect()
    }

    pub fn end(&mut self, id: &str, fences: &Fences, containers: Option<&Containers>) {
        assert!(!self.escapes.is_finished(), "the sandboxes have stopped trying to get out");
        let mut sandbox = self.all.lock().extract_if(.., |sandbox| sandbox.id == id).next().unwrap();
        sandbox.try_to_get_out();
        let containers = containers.filter(|_| sandbox.is_container());
        self.ended.push(sandbox.tally(fences));
        containers.map(|it| it.engine.does(&format!("rm --force {id}")));
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        self.all.lock().clear();
    }
}
