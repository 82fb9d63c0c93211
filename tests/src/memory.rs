//! Looks into the memory of the processes that a test has started.

use std::process::Command;

use procfs::process::{Process, all_processes};

use crate::Run;

/// The most that a process has ever had resident, in MiB.
pub fn peak_mib(pid: u32) -> u64 {
    Process::new(pid.cast_signed()).unwrap().status().unwrap().vmhwm.unwrap() >> 10
}

/// A process and all below it.
pub fn family(pid: u32) -> Vec<u32> {
    let all: Vec<_> = all_processes().unwrap().filter_map(|process| process.ok()?.stat().ok()).collect();
    let (mut members, mut next) = (vec![pid], 0);
    while let Some(&parent) = members.get(next) {
        let children = all.iter().filter(|it| it.ppid.cast_unsigned() == parent);
        members.extend(children.map(|it| it.pid.cast_unsigned()));
        next += 1;
    }
    members
}

/// Those of a process's family that have a copy of a secret, raw or in hex.
pub fn holders(pid: u32, secret: &[u8]) -> Vec<u32> {
    const SEARCH: &str = r"
import contextlib, sys
for pid in sys.argv[2:]:
    memory, data = open(f'/proc/{pid}/mem', 'rb', 0), b''
    for span, mode, *_ in map(str.split, open(f'/proc/{pid}/maps')):
        start, end = (int(it, 16) for it in span.split('-'))
        with contextlib.suppress(OSError):  # It can be unmapped meanwhile.
            if mode == 'rw-p': memory.seek(start); data += memory.read(end - start)
    if bytes.fromhex(sys.argv[1]) in data or sys.argv[1].encode() in data: print(pid)";
    let mut search = Command::new("/usr/bin/python3");
    search.args(["-c", SEARCH, &const_hex::encode(secret)]).args(family(pid).iter().map(u32::to_string));
    search.run().ok().stdout.lines().map(|pid| pid.parse().unwrap()).collect()
}
