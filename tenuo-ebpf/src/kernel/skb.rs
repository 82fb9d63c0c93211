//! The packet that a tc or `cgroup_skb` program is given.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::generated::bpf_get_socket_cookie;
use tenuo_ebpf::judge::Packet;

use crate::maps::{OWNERS, field, offset};

pub struct Skb {
    context: *mut __sk_buff,
    start: usize,
    end: usize,
}

macro_rules! get {
    ($context:expr, $field:ident) => {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*$context).$field).read_volatile() }
    };
}

impl Skb {
    #[inline(always)]
    pub fn new(context: *mut __sk_buff) -> Self {
        Self { context, start: get!(context, data) as usize, end: get!(context, data_end) as usize }
    }

    /// The address of the link's `net_device`. Seen as a number, the context is the `sk_buff`.
    #[inline(always)]
    pub fn device(&self) -> u64 {
        field(self.context as u64, offset!(skb_dev))
    }

    /// The cookie of the link's namespace. Older kernels have no helper for it here.
    #[inline(always)]
    pub fn namespace(&self) -> u64 {
        // SAFETY: the entry stays allocated while the program runs, and is only read.
        match unsafe { OWNERS.get(&self.socket()) } {
            // A socket sends only on the links of its own namespace, and this takes a third of the time.
            Some(owner) => owner.namespace,
            None => field(field(self.device(), offset!(dev_net)), offset!(net_cookie)),
        }
    }

    /// The cookie of the sending socket, or 0.
    #[inline(always)]
    pub fn socket(&self) -> u64 {
        // SAFETY: the helper takes this program's context.
        unsafe { bpf_get_socket_cookie(self.context.cast()) }
    }

    #[inline(always)]
    pub fn index(&self) -> u32 {
        get!(self.context, ifindex)
    }

    #[inline(always)]
    pub fn ingress_index(&self) -> u32 {
        get!(self.context, ingress_ifindex)
    }

    #[inline(always)]
    pub fn ether_type(&self) -> u16 {
        u16::from_be(get!(self.context, protocol) as u16)
    }

    #[inline(always)]
    pub fn is_tagged(&self) -> bool {
        get!(self.context, vlan_present) != 0
    }

    /// Hands a number back to the caller of a test run.
    #[inline(always)]
    pub fn answer(&self, value: u64) {
        // SAFETY: the context is valid while the program runs, and tc programs may write `cb`.
        unsafe {
            (&raw mut (*self.context).cb[0]).write_volatile(value as u32);
            (&raw mut (*self.context).cb[1]).write_volatile((value >> 32) as u32);
        }
    }
}

/// Only the linear part can be read. The network stack puts all headers there, so a packet that has
/// them elsewhere was crafted, and is denied as malformed.
impl Packet for Skb {
    #[inline(always)]
    fn read<const N: usize>(&self, at: usize) -> Option<[u8; N]> {
        // The compiler would rewrite the comparison into forms that the verifier cannot follow.
        let mut limit = self.start + at + N;
        // SAFETY: the assembly is empty.
        unsafe { core::arch::asm!("/* {0} */", inout(reg) limit, options(pure, nomem, nostack)) };
        if limit > self.end {
            return None;
        }
        // SAFETY: the bytes were just found to lie inside the packet.
        Some(unsafe { ((self.start + at) as *const [u8; N]).read() })
    }

    #[inline(always)]
    fn size(&self) -> usize {
        get!(self.context, len) as usize
    }
}
