//! The lab's pinned maps, seen as bytes: filling them, and counting their entries.

use aya::maps::{HashMap, Map, MapData};
use tenuo_agent::fence::{Fences, Record};
use tenuo_ebpf::{Attempt, AttemptKey, Counters, Rule};
use tenuo_tests::Lab;

const RULE: usize = size_of::<Rule>();
const COUNTERS: usize = size_of::<Counters>();
const ATTEMPT_KEY: usize = size_of::<AttemptKey>();
const ATTEMPT: usize = size_of::<Attempt>();
const RECORD_KEY: usize = 72;
const RECORD: usize = 3584;
/// Above every real namespace's cookie, and every epoch.
const FILLER: u64 = 1 << 62;

pub const KINDS: usize = 5;

/// Fills one of the maps with entries that belong to no sandbox.
pub fn while_full(lab: &Lab, fences: &Fences, kind: usize, work: impl FnOnce()) {
    match kind {
        0 => filled::<8, RULE>(lab, "RULES", |_| [0; _], work),
        1 => filled::<8, RULE>(lab, "LINKS", |_| [0; _], work),
        2 => filled::<8, COUNTERS>(lab, "COUNTERS", |_| [0; _], work),
        3 => filled::<ATTEMPT_KEY, ATTEMPT>(lab, "ATTEMPTS", |_| [0; _], work),
        _ => {
            // The record of a removed fence stays for as long as its namespace has a rule.
            let model = Record { removed: true, ..fences.list().unwrap().remove(0) };
            let record = |netns| {
                let mut value = [b' '; RECORD];
                serde_json::to_writer(&mut value[..], &Record { netns, ..model.clone() }).unwrap();
                value
            };
            let records = || filled::<RECORD_KEY, RECORD>(lab, "RECORDS", record, work);
            filled::<8, RULE>(lab, "RULES", |_| [0; _], records)
        }
    }
}

/// Of the maps that hold something for as long as a sandbox lives.
pub fn entries(lab: &Lab) -> usize {
    open::<8, RULE>(lab, "RULES").keys().count()
        + open::<8, RULE>(lab, "LINKS").keys().count()
        + open::<8, COUNTERS>(lab, "COUNTERS").keys().count()
        + open::<RECORD_KEY, RECORD>(lab, "RECORDS").keys().count()
}

fn filled<const K: usize, const V: usize>(
    lab: &Lab,
    name: &str,
    value: impl Fn(u64) -> [u8; V],
    work: impl FnOnce(),
) {
    let mut map = open::<K, V>(lab, name);
    let key = |number: u64| std::array::from_fn::<_, K, _>(|at| number.to_le_bytes()[at % 8]);
    let added = (FILLER..).take_while(|&number| map.insert(&key(number), &value(number), 0).is_ok()).count();
    work();
    (FILLER..).take(added).for_each(|number| map.remove(&key(number)).unwrap());
}

fn open<const K: usize, const V: usize>(lab: &Lab, name: &str) -> HashMap<MapData, [u8; K], [u8; V]> {
    let map = MapData::from_pin(lab.pin_dir().join(tenuo_ebpf::LAYOUT).join("maps").join(name)).unwrap();
    HashMap::try_from(Map::HashMap(map)).unwrap()
}
