//! What the kernel programs, their loader and the tests share: map layouts and the allow/deny logic.
//!
//! Every layout is `repr(C)` without padding, and is valid for any bytes.

#![no_std]

#[cfg(test)]
extern crate std;

mod attempt;
#[cfg(not(target_arch = "bpf"))]
pub mod frame;
pub mod judge;
mod rule;

pub use attempt::*;
pub use rule::*;

/// Names the folder that holds the pins. It changes with the layout, capacity or flags of any map but a cache.
pub const LAYOUT: &str = "v1";

/// The most sandboxes that one host can fence at once.
pub const MAX_SANDBOXES: u32 = 2048;
/// The most links that they can have between them.
pub const MAX_LINKS: u32 = 4 * MAX_SANDBOXES;

/// Values of `ingress_ifindex` that mark a test run of the link program.
///
/// The kernel sets that field to the receiving link's index, which is never above `i32::MAX`, so no
/// real packet has them.
pub mod test_run {
    /// Judge the packet, but count nothing.
    pub const JUDGE: u32 = u32::MAX;
    /// Put the link's key in `cb[0]` (low half) and `cb[1]`.
    pub const IDENTIFY: u32 = u32::MAX - 1;
}

/// What the link program returns for a packet that goes on to the next tc program.
pub const TC_NEXT: i32 = -1;
/// What the link program returns for a dropped packet.
pub const TC_DROP: i32 = 2;

/// Where the running kernel keeps the fields that the programs read. The loader takes them from BTF.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Offsets {
    pub task_mm: u16,
    pub task_start: u16,
    pub task_execs: u16,
    pub mm_exe_file: u16,
    pub file_mnt: u16,
    pub file_dentry: u16,
    pub dentry_parent: u16,
    pub dentry_name: u16,
    pub mount_mnt: u16,
    pub mount_root: u16,
    pub mount_parent: u16,
    pub mount_point: u16,
    pub skb_dev: u16,
    pub dev_net: u16,
    pub net_cookie: u16,
}

#[cfg(not(target_arch = "bpf"))]
#[expect(unsafe_code, reason = "aya has no derive for Pod")]
mod pod {
    macro_rules! pod {
        ($($layout:ty: $size:literal),*) => {$(
            // The size is the sum of the fields' sizes, so this also shows that there is no padding.
            const _: () = assert!(size_of::<$layout>() == $size);
            // SAFETY: the type is `repr(C)` and holds only integers, so any bytes are a value of it.
            unsafe impl aya::Pod for $layout {}
        )*};
    }
    use crate::*;
    pod!(Offsets: 30, Rule: 144, AttemptKey: 56, Attempt: 384, Counters: 40, Epoch: 16);
}
