//! What one sandbox may send.

use core::net::{IpAddr, Ipv6Addr};

/// An IPv6 address, or an IPv4 address in its mapped form. The bytes are in network order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Addr([u64; 2]);

impl Addr {
    /// An unused slot. It matches nothing, not even `::`.
    pub const NONE: Self = Self([0; 2]);

    #[inline(always)]
    pub fn v4(octets: [u8; 4]) -> Self {
        let [a, b, c, d] = octets;
        Self([0, u64::from_ne_bytes([0, 0, 0xff, 0xff, a, b, c, d])])
    }

    #[inline(always)]
    pub fn v6(high: [u8; 8], low: [u8; 8]) -> Self {
        Self([u64::from_ne_bytes(high), u64::from_ne_bytes(low)])
    }

    /// The address as two numbers, for comparing prefixes.
    #[inline(always)]
    pub(crate) fn halves(self) -> (u64, u64) {
        (u64::from_be(self.0[0]), u64::from_be(self.0[1]))
    }

    #[inline(always)]
    pub(crate) fn as_v4(self) -> Option<u32> {
        let (high, low) = self.halves();
        (high == 0 && low >> 32 == 0xffff).then_some(low as u32)
    }

    /// Whether it is an IPv6 address that a peer could have.
    #[inline(always)]
    pub(crate) fn is_v6(self) -> bool {
        self.0[0] != 0
    }

    #[inline(always)]
    pub(crate) fn is_in<const N: usize>(self, slots: &[Self; N]) -> bool {
        let [high, low] = self.0;
        high | low != 0 && slots.iter().any(|slot| (slot.0[0] ^ high) | (slot.0[1] ^ low) == 0)
    }

    pub fn ip(self) -> IpAddr {
        let (high, low) = self.halves();
        Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).to_canonical()
    }
}

impl From<IpAddr> for Addr {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self::v4(ip.octets()),
            IpAddr::V6(ip) => Self([((ip.to_bits() >> 64) as u64).to_be(), (ip.to_bits() as u64).to_be()]),
        }
    }
}

/// The one flow that may leave a sandbox's network namespace. With no peers, nothing may.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rule {
    /// The cookie of the sandbox's network namespace.
    pub sandbox: u64,
    /// The index, inside the sandbox, of the link that carries the flow; 0 if none does.
    pub link: u32,
    /// The flow's TCP port.
    pub port: u16,
    pub flags: u16,
    /// The sandbox's own addresses.
    pub sources: [Addr; 2],
    /// The addresses of the proxy or supervisor.
    pub peers: [Addr; 4],
    /// The routers that lead to the peers.
    pub gateways: [Addr; 2],
}

impl Rule {
    /// Record what would be denied, and let it through.
    pub const AUDIT: u16 = 1;
    /// A peer may also open the flow, to the sandbox's `port`.
    pub const PEER_MAY_DIAL: u16 = 2;
    /// The supervisor may redirect DNS and its stand-in addresses to loopback, as OpenShell 0.0.x does.
    pub const REDIRECTS: u16 = 4;

    #[inline(always)]
    pub fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    /// The rule for the sandbox's link with this index: itself for the flow's link, else nothing.
    pub fn on_link(&self, index: u32) -> Self {
        if index == self.link {
            return *self;
        }
        Self { sandbox: self.sandbox, flags: self.flags & Self::AUDIT, ..Self::default() }
    }
}
