//! The maps, and reading the kernel's own structures.

use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::helpers::bpf_probe_read_kernel;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap};
use tenuo_ebpf::{Attempt, AttemptKey, Counters, Epoch, MAX_ENTRIES, MAX_SANDBOXES, Offsets, Rule};

use crate::process::Owner;

/// A sandbox's rule, by the cookie of its network namespace.
#[map]
pub static RULES: HashMap<u64, Rule> = HashMap::pinned(MAX_SANDBOXES, BPF_F_NO_PREALLOC);

/// A link's rule, by the address of its host end's `net_device`.
///
/// Link indexes repeat across namespaces; addresses do not. An address can be used again once its link
/// is gone, but the program runs on a link only after the loader has written that link's entry.
#[map]
pub static LINKS: HashMap<u64, Rule> = HashMap::pinned(4 * MAX_SANDBOXES, BPF_F_NO_PREALLOC);

#[map]
pub static COUNTERS: HashMap<u64, Counters> = HashMap::pinned(MAX_SANDBOXES, BPF_F_NO_PREALLOC);

#[map]
pub static ATTEMPTS: HashMap<AttemptKey, Attempt> = HashMap::pinned(MAX_ENTRIES, BPF_F_NO_PREALLOC);

#[map]
pub static EPOCH: Array<Epoch> = Array::pinned(1, 0);

/// The process behind a socket, by the socket's cookie.
#[map]
pub static OWNERS: LruHashMap<u64, Owner> = LruHashMap::pinned(4096, 0);

#[unsafe(no_mangle)]
// SAFETY: `Offsets` holds only integers.
static OFFSETS: Global<Offsets> = Global::new(unsafe { core::mem::zeroed() });

#[inline(always)]
pub fn offsets() -> Offsets {
    OFFSETS.load()
}

#[inline(always)]
pub fn lookup<'a>(map: &'a HashMap<u64, Rule>, key: &u64) -> Option<&'a Rule> {
    // SAFETY: programs never write these entries, and the loader replaces an entry as a whole.
    unsafe { map.get(key) }
}

/// The pointer-sized field at `offset` of a kernel structure, or 0 if it cannot be read.
#[inline(always)]
pub fn field(structure: u64, offset: u16) -> u64 {
    // SAFETY: the helper fails on a bad address and does not fault.
    unsafe { bpf_probe_read_kernel(structure.wrapping_add(offset.into()) as *const u64) }.unwrap_or(0)
}
