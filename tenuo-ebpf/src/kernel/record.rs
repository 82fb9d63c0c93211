//! Counts each denial once, within the sandbox's share of the `ATTEMPTS` map.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::generated::{bpf_ktime_get_boot_ns, bpf_probe_read_kernel};
use tenuo_ebpf::judge::Verdict;
use tenuo_ebpf::{
    Actor, Attempt, AttemptKey, Counters, ENTRY_BURST, ENTRY_INTERVAL_NS, Epoch, Flow, Names,
    RESERVED_ENTRIES, Reason, Rule, SHARED_ENTRIES,
};

use crate::maps::{ATTEMPTS, COUNTERS, EPOCH, NAMES, OWNERS};
use crate::process;

/// Who made an attempt.
#[derive(Clone, Copy)]
pub enum By {
    /// The running process. That holds only in socket hooks: a packet may be sent by a timer.
    Caller,
    /// The owner of the socket with this cookie, if it is known.
    Socket(u64),
}

static BLANK: Attempt = Attempt { count: 0, first_ns: 0, last_ns: 0, audited: 0, names: Names::EMPTY };

#[inline(always)]
pub fn verdict(rule: &Rule, verdict: Verdict, mut flow: Flow, by: By) {
    flow.reason = match verdict {
        Verdict::Deny(reason) => reason as u8,
        _ => 0,
    };
    match by {
        By::Caller => by_caller(rule, &flow),
        By::Socket(socket) => by_socket(rule, &flow, socket),
    }
}

#[inline(never)]
fn by_caller(rule: &Rule, flow: &Flow) {
    if let Some(names) = count(rule, flow, &process::actor()) {
        process::read_names(names);
    }
}

#[inline(never)]
fn by_socket(rule: &Rule, flow: &Flow, socket: u64) {
    // SAFETY: the entry stays allocated while the program runs, and is only read.
    let Some(owner) = (unsafe { OWNERS.get(&socket) }) else {
        count(rule, flow, &Actor::default());
        return;
    };
    if owner.counted != 0 && rule.has(Rule::AUDIT) {
        return;
    }
    if let Some(names) = count(rule, flow, &owner.thread.actor)
        && let Some(known) = NAMES.get_ptr(&owner.thread)
    {
        let size = size_of::<Names>() as u32;
        // SAFETY: both sides are a `Names`. The helper serves as a `memcpy` that is cheap to verify.
        unsafe { bpf_probe_read_kernel((&raw mut *names).cast(), size, known.cast()) };
    }
}

/// Counts one denial, or housekeeping if `flow` has no reason. Gives a new entry's names to fill in.
#[inline(never)]
fn count(rule: &Rule, flow: &Flow, actor: &Actor) -> Option<&'static mut Names> {
    // SAFETY: entries stay allocated while the program runs. Other CPUs share them: totals change
    // atomically, and a race on the other fields only moves a quota or a time by a little.
    let (counters, epoch, now) = unsafe {
        (&mut *COUNTERS.get_ptr_mut(&rule.sandbox)?, &mut *EPOCH.get_ptr_mut(0)?, bpf_ktime_get_boot_ns())
    };
    if flow.reason == 0 {
        increment(&mut counters.housekeeping);
        return None;
    }
    increment(&mut counters.denied);

    let mut key = AttemptKey { sandbox: rule.sandbox, epoch: epoch.number, flow: *flow, actor: *actor };
    let mut is_named = true;
    let mut is_new = false;
    if ATTEMPTS.get_ptr(&key).is_none() {
        if !take_entry(counters, epoch, now) {
            key.flow = Flow { reason: Reason::Overflow as u8, ..Flow::default() };
            key.actor = Actor::default();
            is_named = false;
        }
        is_new = ATTEMPTS.insert(&key, &BLANK, BPF_NOEXIST.into()).is_ok();
    }
    let Some(attempt) = ATTEMPTS.get_ptr_mut(&key) else {
        increment(&mut counters.unrecorded);
        return None;
    };
    // SAFETY: as above. The reader deletes an entry only once no program can still have its epoch.
    let attempt = unsafe { &mut *attempt };
    increment(&mut attempt.count);
    attempt.last_ns = now;
    if !is_new {
        return None;
    }
    attempt.first_ns = now;
    attempt.audited = rule.has(Rule::AUDIT).into();
    is_named.then_some(&mut attempt.names)
}

/// Takes one entry from the sandbox's allowance, if it has one left.
#[inline(always)]
fn take_entry(counters: &mut Counters, epoch: &mut Epoch, now: u64) -> bool {
    if counters.epoch != epoch.number as u32 {
        (counters.epoch, counters.entries) = (epoch.number as u32, 0);
    }
    let rested = counters.rested_ns.max(now);
    if rested - now >= ENTRY_BURST * ENTRY_INTERVAL_NS {
        return false;
    }
    if counters.entries >= RESERVED_ENTRIES {
        if epoch.shared_entries >= SHARED_ENTRIES.into() {
            return false;
        }
        increment(&mut epoch.shared_entries);
    }
    counters.entries += 1;
    counters.rested_ns = rested + ENTRY_INTERVAL_NS;
    true
}

#[inline(always)]
fn increment(counter: &mut u64) {
    // SAFETY: the pointer comes from a reference, so it is valid and aligned.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, 1) };
}
