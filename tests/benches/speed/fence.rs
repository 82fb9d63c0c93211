//! What the fence costs a sandbox's traffic, and what it costs to put up.

use std::net::SocketAddrV4;

use aya::programs::{SchedClassifier, TestRun, TestRunOptions, loaded_programs};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::time::ClockId;
use nix::unistd::Pid;
use tenuo_agent::fence::{Fence, Fences, Plan, Topology};
use tenuo_agent::sys::netns::NetNs;
use tenuo_ebpf::frame;
use tenuo_tests::{Lab, Run, Workload, intruder};

use crate::samples::{Samples, interleave, seconds};
use crate::shell::Shell;
use crate::table::{Row, Target, Unit};
use crate::{Options, agent, calls, http};

const PROXY_PORT: u16 = 3128;

/// A sandbox with a veth, on a network of its own.
pub struct Sandbox {
    workload: Workload,
    number: usize,
    proxy: SocketAddrV4,
}

impl Sandbox {
    pub fn new(number: usize) -> Self {
        let (workload, network) = (agent::workload(), format!("10.{}.{}", 200 + number / 256, number % 256));
        workload.link(&format!("host{number}"), "eth0", &network);
        Self { workload, number, proxy: format!("{network}.1:{PROXY_PORT}").parse().unwrap() }
    }

    /// As the agent does it.
    pub fn fence(&self, fences: &Fences) -> Fence {
        let (id, host) = (calls::sandbox_id(self.number).parse().unwrap(), NetNs::current().unwrap());
        let topology = Topology::Veth { proxy: self.proxy };
        fences.apply(Plan::for_process(id, self.workload.pid(), topology).unwrap(), Some(&host)).unwrap()
    }

    /// Rules with the effect of OpenShell 0.0.x's, put in as it does, with one run of `nft` for each.
    fn install_nftables(&self, lab: &Lab) {
        let log = "limit rate 5/second burst 10 packets log flags skuid";
        let reject = |protocol| {
            [("ipv4", "icmp"), ("ipv6", "icmpv6")].map(|(family, icmp)| {
                format!(
                    "meta nfproto {family} meta l4proto {protocol} reject with {icmp} type port-unreachable"
                )
            })
        };
        let accept = format!("ip daddr {} tcp dport {PROXY_PORT} accept", self.proxy.ip());
        let mut rules =
            vec![accept, "oifname lo accept".into(), "ct state established,related accept".into()];
        rules.extend([format!("tcp flags syn {log}")].into_iter().chain(reject("tcp")));
        rules.extend([format!("meta l4proto udp {log}")].into_iter().chain(reject("udp")));
        let chain = "add chain inet bypass output { type filter hook output priority 0; }";
        let commands = ["add table inet bypass", "flush table inet bypass", chain].map(String::from);
        for command in
            commands.into_iter().chain(rules.iter().map(|it| format!("add rule inet bypass output {it}")))
        {
            let ran = self.workload.netns.visit(|| lab.command("nft").arg(&command).run()).unwrap();
            // Like OpenShell, it goes on without logging where the kernel has none.
            assert!(ran.status == Some(0) || command.ends_with(log), "{ran}");
        }
    }

    fn client(&self, lab: &Lab) -> Shell {
        let start = || http::client(lab, &mut lab.command("env"), &std::env::current_exe().unwrap());
        let client = self.workload.netns.visit(start).unwrap();
        self.workload.cgroup.add(client.process.pid()).unwrap();
        client
    }
}

pub fn latency(lab: &Lab, options: &Options) {
    stay_on_this_core();
    http::serve(&format!("0.0.0.0:{PROXY_PORT}"));
    let fences = Fences::open(&lab.pin_dir()).unwrap();
    let sandboxes = [0, 1, 2].map(Sandbox::new);
    sandboxes[0].fence(&fences);
    sandboxes[1].install_nftables(lab);
    let strays = sandboxes
        .each_ref()
        .map(|it| it.workload.another_probe().tries(&format!("udp {}", it.proxy)) == "ok");
    assert_eq!(strays, [false, false, true], "only the third sandbox is open");
    let mut clients = sandboxes.each_ref().map(|sandbox| sandbox.client(lab));
    for (what, name, count) in [("requests", "request", 200), ("connections", "connection", 40)] {
        let [ours, nftables, open] = interleave(options.scaled(300), |side| {
            http::order(&mut clients[side], what, &sandboxes[side].proxy.to_string(), count)
        });
        let path = format!("Fence, added to a {name} of {:.0} µs", open.median() * 1e6);
        let [ours, nftables] = [ours, nftables].map(|it| it.added_to(&open));
        Row::new(&path, Unit::Seconds, &ours).against("nftables", &nftables).print(Target::Times(2.0));
    }
}

pub fn scale(lab: &Lab, options: &Options) {
    let [many, one] = [lab.pin_dir(), lab.path("bpf/one")].map(|dir| Fences::open(&dir).unwrap());
    let count = options.scaled(1000);
    let sandboxes: Vec<_> = (0..count).map(Sandbox::new).collect();
    let crowd: Vec<_> = sandboxes.iter().map(|sandbox| sandbox.fence(&many)).collect();
    let alone = Sandbox::new(count);
    let programs = [
        (link_program(&many, &crowd[count / 2]), &sandboxes[count / 2]),
        (link_program(&one, &alone.fence(&one)), &alone),
        (intruder::empty_tc_program(lab, tenuo_ebpf::TC_NEXT), &alone),
    ];
    let [crowded, single, empty] = interleave(options.scaled(50), |side| {
        let (program, sandbox) = &programs[side];
        vec![test_run(program, sandbox)]
    });
    Row::new("Fence, per packet in a kernel test run", Unit::Seconds, &single)
        .against("an empty program", &empty)
        .print(Target::Under(30e-9));
    let path = format!("The same with {count} sandboxes");
    Row::new(&path, Unit::Seconds, &crowded).against("1 sandbox", &single).print(Target::Flat);

    let mut more = Vec::new();
    let [in_process, command, nftables]: [Samples; 3] = interleave(options.scaled(30), |side| {
        let sandbox = Sandbox::new(count + 1 + more.len());
        let flags = format!("--proxy {}", sandbox.proxy);
        let took = seconds(|| match side {
            0 => drop(sandbox.fence(&many)),
            1 => sandbox.workload.fence(lab, &calls::sandbox_id(sandbox.number), &flags),
            _ => sandbox.install_nftables(lab),
        });
        more.push(sandbox);
        vec![took]
    });
    for (how, ours) in [("as the agent does", in_process), ("with `fence add`", command)] {
        let path = format!("Fencing one more than {count}, {how}");
        Row::new(&path, Unit::Seconds, &ours).against("nftables", &nftables).print(Target::Under(10e-3));
    }
}

/// Wake-ups across cores cost many times what is measured here.
fn stay_on_this_core() {
    let mut core = CpuSet::new();
    core.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(0), &core).unwrap();
}

fn link_program(fences: &Fences, fence: &Fence) -> SchedClassifier {
    let attached = fences.read(fence).unwrap().attached.into_iter().find(|it| it.link.is_some()).unwrap();
    let info = loaded_programs().flatten().find(|program| program.id() == attached.id).unwrap();
    SchedClassifier::from_program_info(info, attached.program.into()).unwrap()
}

/// The CPU time for one packet to the proxy.
fn test_run(program: &SchedClassifier, sandbox: &Sandbox) -> f64 {
    const REPEAT: u32 = 200_000;
    /// The offset of `ifindex` in `struct __sk_buff`.
    const IFINDEX: usize = 40;
    let [a, b, c, _] = sandbox.proxy.ip().octets();
    let packet = frame::tcp(([a, b, c, 2], 40_000).into(), sandbox.proxy.into(), frame::ACK);
    let index = nix::net::if_::if_nametoindex(&*format!("host{}", sandbox.number)).unwrap();
    let context = [&[0; IFINDEX][..], &index.to_ne_bytes()].concat();
    let options =
        TestRunOptions { data_in: Some(&packet), ctx_in: Some(&context), repeat: REPEAT, ..<_>::default() };
    let used = || std::time::Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap()).as_secs_f64();
    let before = used();
    assert_eq!(program.test_run(options).unwrap().return_value.cast_signed(), tenuo_ebpf::TC_NEXT);
    (used() - before) / f64::from(REPEAT)
}
