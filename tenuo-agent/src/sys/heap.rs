//! Gives freed memory back to the kernel.

#![expect(unsafe_code, reason = "the standard allocator has no way to ask for it")]

/// glibc keeps each free page that lies below one in use, so a process would stay at its largest. Blocks.
pub fn release_free_pages() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
