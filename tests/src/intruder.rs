//! What another program on the lab's "host" might do to the links and pins that a test made.

#![expect(unsafe_code, reason = "aya loads programs only from ELF files")]

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::path::PathBuf;

use aya::maps::{HashMap, Map, MapData};
use aya::programs::tc::{NlOptions, TcAttach};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType, Xdp, XdpMode};
use nix::net::if_::if_nametoindex;
use tenuo_agent::sys::bpf;
use tenuo_ebpf::Rule;

use crate::{Lab, Run};

/// Puts a tc program that accepts every packet first on a link, until the result is dropped.
pub fn accept_all_on(lab: &Lab, link: &str) -> SchedClassifier {
    let mut program = empty_tc_program(lab, 0);
    let (link, side) = (if_nametoindex(link).unwrap(), TcAttachType::Ingress);
    if program.attach(link, TcAttach::Tcx { attach_type: side, order: LinkOrder::first() }).is_err() {
        let _ = aya::programs::tc::qdisc_add_clsact(link);
        let options = NlOptions { priority: 1, ..NlOptions::default() };
        program.attach(link, TcAttach::Netlink { parent: side.into(), options }).unwrap();
    }
    program
}

/// A tc program that only returns `verdict`.
pub fn empty_tc_program(lab: &Lab, verdict: i32) -> SchedClassifier {
    const SCHED_CLS: u64 = 3;
    SchedClassifier::from_pin(returning(lab, SCHED_CLS, verdict.cast_unsigned().into())).unwrap()
}

/// Puts an XDP program on a link, until the result is dropped.
pub fn xdp_on(lab: &Lab, link: &str) -> Xdp {
    const XDP: u64 = 6;
    const PASS: u64 = 2;
    let mut program =
        Xdp::from_pin(returning(lab, XDP, PASS), aya_obj::programs::XdpAttachType::Interface).unwrap();
    program.attach(if_nametoindex(link).unwrap(), XdpMode::Skb).unwrap();
    program
}

/// Takes the link program off `link`, the lab's only fenced one, however it is attached.
pub fn detach_from(lab: &Lab, link: &str) {
    match pins(lab, "links").first() {
        Some(pin) => bpf::PinnedLink::open(pin).unwrap().detach().unwrap(),
        None => drop(lab.command("tc").args(["filter", "del", "dev", link, "ingress"]).run().ok()),
    }
}

/// Detaches every cgroup hook of the lab's fences.
pub fn detach_hooks(lab: &Lab) {
    pins(lab, "cgroups").iter().for_each(|pin| bpf::PinnedLink::open(pin).unwrap().detach().unwrap());
}

/// Makes every rule in the lab's maps only audit.
pub fn weaken_rules(lab: &Lab) {
    for name in ["LINKS", "RULES"] {
        let map = MapData::from_pin(lab.pin_dir().join("v1/maps").join(name)).unwrap();
        let mut map = HashMap::<_, u64, Rule>::try_from(Map::HashMap(map)).unwrap();
        for (key, rule) in map.iter().flatten().collect::<Vec<_>>() {
            map.insert(&key, &Rule { flags: rule.flags | Rule::AUDIT, ..rule }, 0).unwrap();
        }
    }
}

/// The pins of the lab's fences, of the kind `links` or `cgroups`.
pub fn pins(lab: &Lab, kind: &str) -> Vec<PathBuf> {
    let list =
        |dir: PathBuf| std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    list(lab.pin_dir().join("v1").join(kind)).flat_map(list).collect()
}

/// Loads and pins `r0 = value; exit`.
fn returning(lab: &Lab, program_type: u64, value: u64) -> PathBuf {
    const PROG_LOAD: u32 = 5;
    let instructions = [0xb7 | value << 32, 0x95];
    let attr = [program_type | 2 << 32, instructions.as_ptr() as u64, c"GPL".as_ptr() as u64];
    // SAFETY: `attr` points to two instructions and a C string, which outlive the call.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, PROG_LOAD, attr.as_ptr(), size_of_val(&attr)) };
    assert!(fd >= 0, "{}", std::io::Error::last_os_error());
    let pin = lab.path(&format!("bpf/intruder-{program_type}"));
    let _ = std::fs::remove_file(&pin);
    // SAFETY: the call has just returned this descriptor.
    bpf::pin(unsafe { OwnedFd::from_raw_fd(fd as i32) }.as_fd(), &pin).unwrap();
    pin
}
