//! The fence on the real kernel. `cargo xtask test --kernel` runs these in guests too.

mod blocking;
mod counting;
mod lifecycle;
mod nftables;
mod topologies;

use serde_json::Value;
pub use tenuo_tests::intruder::pins;
use tenuo_tests::{Lab, Run};

pub fn events(lab: &Lab) -> Vec<Value> {
    lab.agent("events --format json").run().ok().json_lines()
}

/// The sum of `count` over one sandbox's attempts.
pub fn counted(lab: &Lab, id: &str) -> u64 {
    let events = lab.agent(&format!("events --format json --sandbox {id}")).run().ok().json_lines();
    events.iter().filter_map(|event| event["count"].as_u64()).sum()
}

pub fn listed(lab: &Lab) -> Vec<Value> {
    lab.agent("fence list --format json").run().ok().json().as_array().unwrap().clone()
}

/// A probe command that sends a frame, with the probes' payload at its end, from a packet socket.
pub fn frame(link: &str, bytes: &[u8]) -> String {
    format!("frame {link} {}", const_hex::encode([bytes, b"tenuo-probe"].concat()))
}

/// A probe command for a frame that no fence lets through, and that only the link program can stop.
pub fn stray_frame(link: &str) -> String {
    frame(link, &tenuo_ebpf::frame::ethernet(tenuo_tests::Wire::OTHER, &[0; 46]))
}

/// How many entries all of the pinned hash maps that hold sandboxes' state have together.
pub fn map_entries(lab: &Lab) -> usize {
    use aya::maps::{HashMap, Map, MapData};
    fn count<K: aya::Pod, V: aya::Pod>(lab: &Lab, name: &str) -> usize {
        let map = MapData::from_pin(lab.pin_dir().join("v1/maps").join(name)).unwrap();
        HashMap::<_, K, V>::try_from(Map::HashMap(map)).unwrap().keys().count()
    }
    use tenuo_ebpf::{Attempt, AttemptKey, Counters, Rule};
    count::<u64, Rule>(lab, "RULES")
        + count::<u64, Rule>(lab, "LINKS")
        + count::<u64, Counters>(lab, "COUNTERS")
        + count::<AttemptKey, Attempt>(lab, "ATTEMPTS")
        + count::<[u8; 72], [u8; 3584]>(lab, "RECORDS")
}
