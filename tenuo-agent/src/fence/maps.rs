//! The pinned maps. They outlive any one build of the programs.

use std::collections::HashSet;
use std::fs;
use std::hash::Hash;
use std::path::{Path, PathBuf};

use aya::Pod;
use aya::maps::{Array, HashMap, Map, MapData, MapError};
use parking_lot::Mutex;
use tenuo_ebpf::{Attempt, AttemptKey, Counters, Epoch, MAX_ENTRIES, MAX_LINKS, MAX_SANDBOXES, Rule};

use super::error::{Context, Error, Result, os_error};
use super::make_dir;
use super::record::Records;

const NO_PREALLOC: u32 = 1;

pub struct Maps {
    pub rules: Table<u64, Rule>,
    pub links: Table<u64, Rule>,
    pub counters: Table<u64, Counters>,
    pub attempts: Table<AttemptKey, Attempt>,
    pub epoch: Mutex<Array<MapData, Epoch>>,
    pub records: Records,
    pub dir: PathBuf,
    /// The id of each map, by the name of its pin.
    pub ids: Vec<(&'static str, u32)>,
}

impl Maps {
    /// Opens each map, and makes those that are missing with the layouts of `tenuo-ebpf`.
    pub fn open(dir: &Path) -> Result<Self> {
        make_dir(dir)?;
        let mut pins = Pins { dir, ids: Vec::new() };
        let epoch = pins.open("EPOCH", |path| Ok(Array::<_, Epoch>::create(1, 0)?.pin(path)?))?;
        Ok(Self {
            rules: pins.table("RULES", MAX_SANDBOXES)?,
            links: pins.table("LINKS", MAX_LINKS)?,
            counters: pins.table("COUNTERS", MAX_SANDBOXES)?,
            attempts: pins.table("ATTEMPTS", MAX_ENTRIES)?,
            records: Records(pins.table("RECORDS", MAX_SANDBOXES)?),
            epoch: Mutex::new(Array::try_from(Map::Array(epoch)).context(|| "open map EPOCH")?),
            dir: dir.into(),
            ids: pins.ids,
        })
    }

    /// Pins again each map whose pin was removed or replaced, and names those.
    pub fn restore_pins(&self) -> Result<Vec<&'static str>> {
        let mut restored = Vec::new();
        for &(name, id) in &self.ids {
            let path = self.dir.join(name);
            let action = || format!("pin map {name} again");
            match MapData::from_pin(&path).and_then(|map| map.info()) {
                Ok(info) if info.id() == id => continue,
                // The pin may be good, and could not be made again.
                Err(error)
                    if matches!(os_error(&error), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) =>
                {
                    return Err(error).context(|| format!("open the pin of map {name}"));
                }
                _ => {}
            }
            make_dir(&self.dir)?;
            let _ = fs::remove_file(&path);
            MapData::from_id(id).context(action)?.pin(path).context(action)?;
            restored.push(name);
        }
        Ok(restored)
    }
}

struct Pins<'a> {
    dir: &'a Path,
    ids: Vec<(&'static str, u32)>,
}

type Made = std::result::Result<(), Box<dyn std::error::Error + Send + Sync>>;

impl Pins<'_> {
    fn table<K: Pod, V: Pod>(&mut self, name: &'static str, capacity: u32) -> Result<Table<K, V>> {
        let map =
            self.open(name, |path| Ok(HashMap::<_, K, V>::create(capacity, NO_PREALLOC)?.pin(path)?))?;
        let map = HashMap::try_from(Map::HashMap(map)).context(|| format!("open map {name}"))?;
        Ok(Table { name, map: Mutex::new(map) })
    }

    fn open(&mut self, name: &'static str, make: impl FnOnce(&Path) -> Made) -> Result<MapData> {
        let path = self.dir.join(name);
        if !path.exists() {
            make(&path).map_err(|source| Error::failed(format!("make map {name}"), source))?;
        }
        let action = || format!("open {}", path.display());
        let map = MapData::from_pin(&path).context(action)?;
        self.ids.push((name, map.info().context(action)?.id()));
        Ok(map)
    }
}

/// A hash map in the kernel. Writing an entry replaces it whole, for the programs too.
pub struct Table<K, V> {
    name: &'static str,
    map: Mutex<HashMap<MapData, K, V>>,
}

impl<K: Pod + Eq + Hash, V: Pod> Table<K, V> {
    pub fn get(&self, key: &K) -> Result<Option<V>> {
        match self.map.lock().get(key, 0) {
            Err(MapError::KeyNotFound) => Ok(None),
            result => result.map(Some).context(|| format!("read map {}", self.name)),
        }
    }

    pub fn set(&self, key: &K, value: &V) -> Result<()> {
        match self.map.lock().insert(key, value, 0) {
            Err(error) if os_error(&error) == Some(libc::E2BIG) => Err(Error::Full),
            result => result.context(|| format!("write map {}", self.name)),
        }
    }

    pub fn remove(&self, key: &K) -> Result<()> {
        match self.map.lock().remove(key) {
            Err(error) if os_error(&error) == Some(libc::ENOENT) => Ok(()),
            result => result.context(|| format!("delete from map {}", self.name)),
        }
    }

    /// A set, since the kernel lists keys again from the start if the one that it is at gets deleted.
    pub fn keys(&self) -> Result<HashSet<K>> {
        self.map
            .lock()
            .keys()
            .collect::<std::result::Result<_, _>>()
            .context(|| format!("list map {}", self.name))
    }
}
