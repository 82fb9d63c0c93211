//! Erases the environment that a forked child inherits.

#![expect(unsafe_code, reason = "removing a variable leaves its text in memory")]

use std::ffi::{CStr, c_char};

unsafe extern "C" {
    static environ: *const *mut c_char;
}

/// Settings of the decision log and of the resolver, which hold no secret.
const KEPT: [&[u8]; 3] = [b"TENUO_DECISION_LOG=", b"RES_OPTIONS=", b"LOCALDOMAIN="];

/// Overwrites every other variable, name and value. The caller must have one thread.
pub fn erase() {
    // SAFETY: `environ` is a list that ends in a null pointer, and no other thread changes it. Each entry is a
    // writable C string that the kernel or `setenv` made, and the C library passes over empty ones.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            let text = CStr::from_ptr(*entry).to_bytes();
            if !KEPT.iter().any(|kept| text.starts_with(kept)) {
                let length = text.len();
                (*entry).write_bytes(0, length);
            }
            entry = entry.add(1);
        }
    }
}
