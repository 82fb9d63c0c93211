//! Pinned maps outlive an upgrade, so they are recorded as bytes and put back under today's code.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use aya::maps::{Array, HashMap, Map, MapData, MapType};
use serde::{Deserialize, Serialize};
use tenuo_agent::fence::{Error, Fences, Mode, Topology};
use tenuo_ebpf::{Hook, Reason, Rule};
use tenuo_tests::{Lab, Run, Workload};

use super::{UPGRADE, each_release, text};

#[derive(Serialize, Deserialize)]
struct Pins {
    maps: Vec<Pinned>,
    /// The attachments' paths, with `N` for each number.
    attachments: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Pinned {
    path: String,
    /// A `bpf_map_type`.
    kind: u32,
    key_size: u32,
    value_size: u32,
    capacity: u32,
    flags: u32,
    /// Keys and values, in hex.
    entries: Vec<(String, String)>,
}

/// aya wants sizes as types. A new size is added here.
macro_rules! with_sizes {
    ($map:ident.$method:ident($path:expr)) => {
        with_sizes!($map.$method($path): (4, 16), (8, 40), (8, 144), (56, 384), (72, 3584))
    };
    ($map:ident.$method:ident($path:expr): $(($key:literal, $value:literal)),*) => {
        match ($map.key_size, $map.value_size) {
            $(($key, $value) => $map.$method::<$key, $value>($path),)*
            sizes => panic!("{} has the new sizes {sizes:?}", $map.path),
        }
    };
}

impl Pinned {
    fn is(&self, kind: MapType) -> bool {
        self.kind == kind as u32
    }

    fn read<const K: usize, const V: usize>(&mut self, path: &Path) {
        let data = MapData::from_pin(path).unwrap();
        self.entries = if self.is(MapType::Array) {
            let array = Array::<_, [u8; V]>::try_from(Map::Array(data)).unwrap();
            array.iter().map(|value| (String::new(), const_hex::encode(value.unwrap()))).collect()
        } else {
            let table = HashMap::<_, [u8; K], [u8; V]>::try_from(Map::HashMap(data)).unwrap();
            let entries = table.iter().map(Result::unwrap);
            entries.map(|(key, value)| (const_hex::encode(key), const_hex::encode(value))).collect()
        };
    }

    fn fill<const K: usize, const V: usize>(&self, path: &Path) {
        fn bytes<const N: usize>(digits: &str) -> [u8; N] {
            const_hex::decode_to_array(digits).unwrap()
        }
        let data = MapData::from_pin(path).unwrap();
        if self.is(MapType::Array) {
            let mut array = Array::<_, [u8; V]>::try_from(Map::Array(data)).unwrap();
            (0..).zip(&self.entries).for_each(|(at, (_, value))| array.set(at, &bytes(value), 0).unwrap());
        } else {
            let mut table = HashMap::<_, [u8; K], [u8; V]>::try_from(Map::HashMap(data)).unwrap();
            self.entries.iter().for_each(|(key, value)| table.insert(&bytes(key), &bytes(value), 0).unwrap());
        }
    }
}

fn find(lab: &Lab, pattern: &str) -> Vec<String> {
    let mut find = lab.command("find");
    let found = find.arg(lab.pin_dir()).args(["-type", "f", "-path", pattern, "-printf", "%P\n"]).run().ok();
    let mut paths: Vec<_> = found.stdout.lines().map(String::from).collect();
    paths.sort();
    paths
}

fn attachments(lab: &Lab) -> Vec<String> {
    let is_number = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    let general = |path: String| {
        path.split('/').map(|part| if is_number(part) { "N" } else { part }).collect::<Vec<_>>().join("/")
    };
    [find(lab, "*/cgroups/*"), find(lab, "*/links/*")].into_iter().flatten().map(general).collect()
}

pub fn record(lab: &Lab) {
    let pinned = |path: String| {
        let file = lab.pin_dir().join(&path);
        let info = MapData::from_pin(&file).unwrap().info().unwrap();
        let mut map = Pinned {
            path,
            kind: info.map_type().unwrap() as u32,
            key_size: info.key_size(),
            value_size: info.value_size(),
            capacity: info.max_entries(),
            flags: info.map_flags(),
            entries: Vec::new(),
        };
        // Only the programs read their caches.
        if !map.is(MapType::LruHash) {
            with_sizes!(map.read(&file));
        }
        map
    };
    let pins =
        Pins { maps: find(lab, "*/maps/*").into_iter().map(pinned).collect(), attachments: attachments(lab) };
    lab.write("pins.json", serde_json::to_string_pretty(&pins).unwrap() + "\n");
}

fn recorded(lab: &Lab) -> Pins {
    serde_json::from_str(&text(lab.path("pins.json"))).unwrap()
}

fn restore(lab: &Lab, pins: &Pins) {
    for map in &pins.maps {
        let path = lab.pin_dir().join(&map.path);
        let layout =
            aya_obj::Map::new_from_params(map.kind, map.key_size, map.value_size, map.capacity, map.flags);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        MapData::create(layout, "recorded", None).unwrap().pin(&path).unwrap();
        if !map.entries.is_empty() {
            with_sizes!(map.fill(&path));
        }
    }
}

#[test]
fn the_maps_give_their_record_rules_counters_and_attempts() {
    each_release(|lab| {
        restore(lab, &recorded(lab));
        let fences = Fences::open(&lab.pin_dir()).unwrap();
        let [record] = &fences.list().unwrap()[..] else { panic!("there is not one record") };
        assert_eq!((record.id.as_str(), record.mode), ("box", Mode::Enforce));
        assert_eq!(record.topology, Topology::Veth { proxy: Topology::DEFAULT_PROXY });
        assert_eq!(fences.find(&record.id).unwrap().len(), 1);
        assert_eq!(fences.counters(record).unwrap().denied, 3);
        for name in ["RULES", "LINKS"] {
            let map = MapData::from_pin(lab.pin_dir().join(tenuo_ebpf::LAYOUT).join("maps").join(name));
            let rules = HashMap::<_, u64, Rule>::try_from(Map::HashMap(map.unwrap())).unwrap();
            assert_eq!(rules.iter().map(|entry| entry.unwrap().1).collect::<Vec<_>>(), [record.rule()]);
        }

        // One of the three was read before the maps were recorded.
        let mut attempts = Vec::new();
        let store = |more: Vec<_>, _| {
            attempts.extend(more);
            Ok::<_, Error>(())
        };
        fences.drain(store).unwrap();
        let [it] = &attempts[..] else { panic!("{attempts:?}") };
        assert_eq!((it.sandbox.as_ref(), it.count, it.audited), (Some(&record.id), 2, false));
        assert_eq!((it.reason, it.hook, it.protocol), (Reason::Protocol, Some(Hook::Connect), Some(17)));
        assert_eq!((it.destination, it.port), (Some(IpAddr::from([10, 200, 0, 1])), Some(81)));
        assert!(
            it.process.as_ref().is_some_and(|it| it.name == "probe" && it.executable.ends_with("/probe"))
        );
    });
}

#[test]
fn todays_programs_run_on_the_maps_and_take_over_the_same_attachments() {
    each_release(|lab| {
        let mut pins = recorded(lab);
        // The recorded namespace's cookie may belong to another by now.
        pins.maps.iter_mut().filter(|map| !map.is(MapType::Array)).for_each(|map| map.entries.clear());
        restore(lab, &pins);
        let mut sandbox = Workload::with_veth();
        sandbox.fence(lab, "new", "");
        assert_eq!(sandbox.probe.tries("udp-connect 10.200.0.1:81"), "ECONNREFUSED");
        assert_eq!(crate::fence::counted(lab, "new"), 1);
        // A kernel without tcx has no pin for a link.
        let today = attachments(lab);
        let mut wanted = pins
            .attachments
            .iter()
            .filter(|it| !it.contains("/links/") || !find(lab, "*/links/*").is_empty());
        assert!(wanted.all(|path| today.contains(path)), "{today:?}");
    });
}

#[test]
fn a_cache_of_another_layout_is_made_anew_and_no_other_map_is() {
    each_release(|lab| {
        let mut pins = recorded(lab);
        pins.maps.iter_mut().filter(|map| !map.is(MapType::Array)).for_each(|map| map.entries.clear());
        pins.maps.iter_mut().filter(|map| map.is(MapType::LruHash)).for_each(|map| map.value_size += 352);
        restore(lab, &pins);
        let mut sandbox = Workload::with_veth();
        sandbox.fence(lab, "new", "");
        assert_eq!(sandbox.probe.tries("udp-connect 10.200.0.1:81"), "ECONNREFUSED");
        assert_eq!(crate::fence::counted(lab, "new"), 1);

        fs::remove_dir_all(lab.pin_dir()).unwrap();
        pins.maps.iter_mut().filter(|map| map.path.ends_with("RULES")).for_each(|map| map.capacity = 1);
        restore(lab, &pins);
        let ran = lab.agent(&format!("fence add --sandbox-id new --pid {}", sandbox.pid())).run();
        assert!(ran.status != Some(0) && ran.stderr.contains("`RULES`"), "{ran}");
        assert_eq!(find(lab, "*/RULES").len(), 1);
    });
}

#[test]
fn a_newer_record_or_layout_is_refused() {
    each_release(|lab| {
        let mut pins = recorded(lab);
        let [old, new] = [r#"{"format":1,"#, r#"{"format":9,"#].map(const_hex::encode);
        pins.maps
            .iter_mut()
            .flat_map(|map| &mut map.entries)
            .for_each(|(_, value)| *value = value.replace(&old, &new));
        restore(lab, &pins);
        let is_refused = || {
            let ran = lab.agent("fence list").run().expect_status(2);
            assert!(ran.stderr.contains(UPGRADE), "{ran}");
        };
        is_refused();
        fs::rename(lab.pin_dir().join(tenuo_ebpf::LAYOUT), lab.pin_dir().join("v99")).unwrap();
        is_refused();
    });
}
