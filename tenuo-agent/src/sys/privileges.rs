//! Capabilities, and the version of Landlock.

#![expect(unsafe_code, reason = "nix has no capset, and the landlock crate keeps the ABI to itself")]

use std::io;

use nix::errno::Errno;

/// Empties the calling thread's bounding set. Needs `CAP_SETPCAP`.
pub fn clear_bounding_set() -> io::Result<()> {
    for capability in 0..libc::c_ulong::from(u64::BITS) {
        // SAFETY: this prctl takes no pointer.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) }) {
            Err(Errno::EINVAL) if capability > 0 => break,
            result => result?,
        };
    }
    Ok(())
}

/// Empties the calling thread's effective, permitted and inheritable sets, and with them the ambient one.
pub fn clear_capabilities() -> io::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    let mut header = [VERSION_3, 0];
    let sets = [0u32; 6];
    // SAFETY: version 3 reads a header of two words and two triples of words, which both outlive the call.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) })?;
    Ok(())
}

/// The kernel's Landlock ABI: `ENOSYS` if it is not built in, `EOPNOTSUPP` if it is switched off.
pub fn landlock_abi() -> Result<u32, Errno> {
    const VERSION: u32 = 1;
    // SAFETY: with this flag the call takes a null pointer and only returns a number.
    let abi =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0usize, VERSION) };
    Errno::result(abi).map(|abi| abi as u32)
}
