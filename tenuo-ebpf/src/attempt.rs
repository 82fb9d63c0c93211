//! How the kernel counts what it denies.
//!
//! Like attempts share one entry, so a flood of them costs one entry. Entries belong to an epoch: the
//! reader starts a new one, and can then read and delete the old entries without racing a writer.

use crate::{Addr, MAX_SANDBOXES};

/// Entries that each sandbox can always have in an epoch, besides its [`Reason::Overflow`] entry.
pub const RESERVED_ENTRIES: u32 = 7;
/// Entries that all sandboxes share in an epoch, past their reserved ones.
pub const SHARED_ENTRIES: u32 = 16_384;
/// Room for the current epoch and the one being read.
pub const MAX_ENTRIES: u32 = 2 * (MAX_SANDBOXES * (RESERVED_ENTRIES + 1) + SHARED_ENTRIES);
/// A sandbox may make this many entries at once...
pub const ENTRY_BURST: u64 = 1024;
/// ...and after that one in this many nanoseconds.
pub const ENTRY_INTERVAL_NS: u64 = 100_000_000;

macro_rules! codes {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $code:literal,)* }) => {
        $(#[$doc])*
        #[repr(u8)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$variant_doc])* $variant = $code,)* }

        impl $name {
            pub fn from_code(code: u8) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }
        }
    };
}

codes! {
    /// Why something was denied.
    Reason {
        /// TCP to an address or port outside the rule.
        Destination = 1,
        /// An IP protocol other than TCP.
        Protocol = 2,
        /// A source address that is not the sandbox's.
        Source = 3,
        Fragment = 4,
        /// IPv4 options, which can hold a source route.
        Options = 5,
        Vlan = 6,
        NotIp = 7,
        /// ARP or neighbour discovery that the flow does not need.
        Neighbour = 8,
        Malformed = 9,
        /// A link other than the flow's.
        Link = 10,
        /// Attempts past the sandbox's share of entries: counted, without details.
        Overflow = 11,
    }
}

codes! {
    /// Which program denied it.
    Hook {
        Connect = 1,
        Send = 2,
        Egress = 3,
        Link = 4,
    }
}

/// Where something was going, as far as it could be read. What could not is 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Flow {
    pub destination: Addr,
    pub port: u16,
    pub ether_type: u16,
    /// The IP protocol, if `is_ip`.
    pub protocol: u8,
    pub is_ip: u8,
    /// A [`Reason`].
    pub reason: u8,
    /// A [`Hook`].
    pub hook: u8,
}

/// Tells apart the programs that make attempts. All 0 if the kernel cannot tell.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Actor {
    /// Differs between the executables that one process runs in turn.
    pub executable: u64,
    pub pid: u32,
    pub uid: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AttemptKey {
    pub sandbox: u64,
    pub epoch: u64,
    pub flow: Flow,
    pub actor: Actor,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub count: u64,
    /// `CLOCK_BOOTTIME`.
    pub first_ns: u64,
    pub last_ns: u64,
    /// Not 0 if the attempts were let through, under [`Rule::AUDIT`](crate::Rule::AUDIT).
    pub audited: u64,
    pub names: Names,
}

/// What a process was called when it acted.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Names {
    pub comm: [u8; 16],
    /// The bytes of `path` in use.
    pub path_len: u64,
    /// Not 0 if `path` reaches the root.
    pub path_is_whole: u64,
    /// The components of the executable's path, last one first, each ended by a NUL.
    pub path: [u8; Self::PATH_ROOM],
}

impl Names {
    pub const PATH_ROOM: usize = 320;
    pub const EMPTY: Self = Self { comm: [0; 16], path_len: 0, path_is_whole: 0, path: [0; Self::PATH_ROOM] };
}

/// A sandbox's totals since it was fenced. Only the kernel programs change them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub denied: u64,
    /// The kernel's own IPv6 and ARP chatter, dropped without an entry.
    pub housekeeping: u64,
    /// The part of `denied` that got no entry, because the kernel had no memory for one.
    pub unrecorded: u64,
    /// When the sandbox's allowance of entries will be full again.
    pub rested_ns: u64,
    /// The low half of the epoch that `entries` counts for.
    pub epoch: u32,
    pub entries: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Epoch {
    pub number: u64,
    /// How many of [`SHARED_ENTRIES`] are taken.
    pub shared_entries: u64,
}
