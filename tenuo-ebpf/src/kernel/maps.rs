//! The maps, and reading the kernel's own structures.

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::helpers::bpf_probe_read_kernel;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LruHashMap};
use tenuo_ebpf::{
    Attempt, AttemptKey, Counters, Epoch, MAX_ENTRIES, MAX_LINKS, MAX_SANDBOXES, Names, Offsets, Rule,
};

use crate::process::{Owner, Thread};

/// How many of the latest sockets can be traced to their process.
const SOCKETS: u32 = 4096;

/// A sandbox's rule, by the cookie of its network namespace.
#[map]
pub static RULES: HashMap<u64, Rule> = HashMap::pinned(MAX_SANDBOXES, BPF_F_NO_PREALLOC);

/// A link's rule, by the address of its host end's `net_device`.
///
/// Link indexes repeat across namespaces; addresses do not. An address can be used again once its link
/// is gone, but the program runs on a link only after the loader has written that link's entry.
#[map]
pub static LINKS: HashMap<u64, Rule> = HashMap::pinned(MAX_LINKS, BPF_F_NO_PREALLOC);

#[map]
pub static COUNTERS: HashMap<u64, Counters> = HashMap::pinned(MAX_SANDBOXES, BPF_F_NO_PREALLOC);

#[map]
pub static ATTEMPTS: HashMap<AttemptKey, Attempt> = HashMap::pinned(MAX_ENTRIES, BPF_F_NO_PREALLOC);

#[map]
pub static EPOCH: Array<Epoch> = Array::pinned(1, 0);

/// The process behind a socket, by the socket's cookie.
#[map]
pub static OWNERS: LruHashMap<u64, Owner> = LruHashMap::pinned(SOCKETS, 0);

/// What each of those was called when it made its first socket.
#[map]
pub static NAMES: LruHashMap<Thread, Names> = LruHashMap::pinned(SOCKETS, 0);

/// The loader fills it in, so it must be read with [`offset`].
#[unsafe(no_mangle)]
// SAFETY: `Offsets` holds only integers.
pub static OFFSETS: Offsets = unsafe { core::mem::zeroed() };

macro_rules! offset {
    ($field:ident) => {
        // SAFETY: the pointer is to a static. Volatile keeps the compiler from taking the value for 0.
        unsafe { (&raw const $crate::maps::OFFSETS.$field).read_volatile() }
    };
}
pub(crate) use offset;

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
