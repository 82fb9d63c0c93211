//! What `run` needs for many sandboxes, and how long `prove` takes among them.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use aya::maps::MapData;
use tenuo_agent::fence::Fences;
use tenuo_tests::{Lab, Run};

use crate::agent::Setup;
use crate::fence::Sandbox;
use crate::samples::{interleave, seconds};
use crate::table::{Row, Target, Unit};
use crate::usage::Family;
use crate::{Options, calls};

pub fn many_sandboxes(lab: &Lab, options: &Options) {
    let (count, fences) = (options.scaled(200), Fences::open(&lab.pin_dir()).unwrap());
    let sandboxes: Vec<_> = (0..count).map(Sandbox::new).collect();
    sandboxes.iter().for_each(|sandbox| drop(sandbox.fence(&fences)));
    let agent = Setup::write(lab, count).run(lab, "");
    let family = Family::of(agent.pid());

    // One long round, since a median of short ones would miss work that comes seldom.
    let before = family.cpu_seconds();
    let took = seconds(|| std::thread::sleep(Duration::from_secs(options.scaled(30) as u64)));
    let (path, share) =
        (format!("Renewing {count} proofs, share of a core"), (family.cpu_seconds() - before) / took);
    Row::new(&path, Unit::Share, &share.into()).print(Target::Under(0.03));

    let maps = map_bytes(lab);
    let path =
        format!("`run` with {count} sandboxes, with {:.1} MiB of kernel maps", maps / f64::from(1 << 20));
    Row::new(&path, Unit::Bytes, &(family.bytes() + maps).into()).print(Target::Under(f64::from(40 << 20)));

    let mut ids = (0..count).map(calls::sandbox_id).cycle();
    let [prove] = interleave(options.scaled(100), |_| {
        let mut command = lab.agent(&format!("prove {} --config config.toml", ids.next().unwrap()));
        vec![seconds(|| drop(command.run().ok()))]
    });
    Row::new("`prove`", Unit::Seconds, &prove).print(Target::Under(0.1));
}

/// What the kernel charges for the pinned maps.
fn map_bytes(lab: &Lab) -> f64 {
    let charged = |pin: fs::DirEntry| {
        let map = MapData::from_pin(pin.path()).unwrap();
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", map.fd().as_fd().as_raw_fd())).unwrap();
        info.lines().find_map(|line| line.strip_prefix("memlock:")?.trim().parse::<f64>().ok()).unwrap()
    };
    fs::read_dir(lab.pin_dir().join(tenuo_ebpf::LAYOUT).join("maps")).unwrap().flatten().map(charged).sum()
}
