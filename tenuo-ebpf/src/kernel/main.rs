//! The fence's kernel programs. `docs/fence.md` says what each is for.
//!
//! The programs and maps are shared by all sandboxes. Each program finds the sandbox's rule, asks
//! [`judge`], and counts what it denies.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has no other atomic add")]
#![expect(unsafe_code, reason = "contexts, maps and helpers are raw pointers; the verifier checks each use")]

mod maps;
mod process;
mod record;
mod skb;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_F_CURRENT_NETNS, bpf_sock_tuple};
use aya_ebpf::helpers::generated::{
    bpf_get_netns_cookie, bpf_get_socket_cookie, bpf_set_retval, bpf_sk_lookup_tcp, bpf_sk_release,
};
use aya_ebpf::macros::{cgroup_skb, cgroup_sock, cgroup_sock_addr, classifier};
use aya_ebpf::programs::{SkBuffContext, SockAddrContext, SockContext, TcContext};
use aya_log_ebpf::warn;
use tenuo_ebpf::judge::{self, Verdict};
use tenuo_ebpf::{Addr, Flow, Hook, Reason, Rule, TC_DROP, TC_NEXT, test_run};

use maps::{LINKS, RULES, lookup};
use record::By;
use skb::Skb;

const ALLOW: i32 = 1;
const REFUSE: i32 = 0;
const LOOPBACK_INDEX: u32 = 1;

/// The boundary: ingress of the host end of each of a sandbox's links.
#[classifier]
fn tenuo_link(ctx: TcContext) -> i32 {
    let skb = Skb::new(ctx.as_ptr().cast());
    let (key, origin) = (skb.device(), skb.ingress_index());
    if origin == test_run::IDENTIFY {
        skb.answer(key);
        return TC_DROP;
    }
    let Some(rule) = lookup(&LINKS, &key) else {
        warn!(&ctx, "a fenced link has no rule, so it drops everything");
        return TC_DROP;
    };
    let mut flow = Flow { hook: Hook::Link as u8, ..Flow::default() };
    let verdict = judge::frame(rule, &skb, skb.is_tagged(), &mut flow);
    if verdict == Verdict::Pass {
        return TC_NEXT;
    }
    if origin != test_run::JUDGE {
        let verdict = if rule.link == 0 { on_other_link(verdict) } else { verdict };
        record::verdict(rule, verdict, flow, By::Socket(skb.socket()));
    }
    if rule.has(Rule::AUDIT) { TC_NEXT } else { TC_DROP }
}

/// Covers links whose host end is not fenced yet, and fails the sender's call where it can.
#[cgroup_skb(egress)]
fn tenuo_egress(ctx: SkBuffContext) -> i32 {
    let skb = Skb::new(ctx.as_ptr().cast());
    let link = skb.index();
    if link == LOOPBACK_INDEX {
        return ALLOW;
    }
    let Some(rule) = lookup(&RULES, &skb.namespace()) else { return ALLOW };
    // Under audit the packet goes on to the link program, which must be the only one to count it.
    if rule.has(Rule::AUDIT) {
        return ALLOW;
    }
    let mut flow = Flow { hook: Hook::Egress as u8, ..Flow::default() };
    let verdict = judge::packet(rule, &skb, 0, skb.ether_type(), &mut flow);
    let verdict = if link == rule.link { verdict } else { on_other_link(verdict) };
    if verdict == Verdict::Pass {
        return ALLOW;
    }
    record::verdict(rule, verdict, flow, By::Socket(skb.socket()));
    REFUSE
}

#[inline(always)]
fn on_other_link(verdict: Verdict) -> Verdict {
    if verdict == Verdict::Housekeeping { verdict } else { Verdict::Deny(Reason::Link) }
}

/// Notes who made a socket, so that its packets can be traced to a process.
#[cgroup_sock(sock_create)]
fn tenuo_socket(ctx: SockContext) -> i32 {
    // SAFETY: the helpers take this program's context.
    let (namespace, socket) = unsafe { (bpf_get_netns_cookie(ctx.sock.cast()), ctx.sock.cast()) };
    if lookup(&RULES, &namespace).is_some() {
        // SAFETY: as above.
        process::note_owner(unsafe { bpf_get_socket_cookie(socket) }, namespace, false);
    }
    ALLOW
}

#[cgroup_sock_addr(connect4)]
fn tenuo_connect4(ctx: SockAddrContext) -> i32 {
    call(&ctx, Hook::Connect, destination_v4(&ctx))
}

#[cgroup_sock_addr(connect6)]
fn tenuo_connect6(ctx: SockAddrContext) -> i32 {
    call(&ctx, Hook::Connect, destination_v6(&ctx))
}

#[cgroup_sock_addr(sendmsg4)]
fn tenuo_send4(ctx: SockAddrContext) -> i32 {
    call(&ctx, Hook::Send, destination_v4(&ctx))
}

#[cgroup_sock_addr(sendmsg6)]
fn tenuo_send6(ctx: SockAddrContext) -> i32 {
    call(&ctx, Hook::Send, destination_v6(&ctx))
}

#[inline(always)]
fn call(ctx: &SockAddrContext, hook: Hook, destination: Addr) -> i32 {
    const ECONNREFUSED: i32 = 111;
    // SAFETY: the context is valid while the program runs, and the helper takes it.
    let (namespace, port, protocol) = unsafe {
        (bpf_get_netns_cookie(ctx.sock_addr.cast()), (*ctx.sock_addr).user_port, (*ctx.sock_addr).protocol)
    };
    let Some(rule) = lookup(&RULES, &namespace) else { return ALLOW };
    let (port, protocol) = (u16::from_be(port as u16), protocol as u8);
    let flow = Flow { destination, port, protocol, is_ip: 1, hook: hook as u8, ..Flow::default() };
    let verdict = judge::call(rule, &flow);
    if verdict == Verdict::Pass {
        return ALLOW;
    }
    let redirected = judge::may_be_redirected(rule, &flow) && has_transparent_listener(ctx);
    if !redirected {
        record::verdict(rule, verdict, flow, By::Caller);
    }
    if redirected || rule.has(Rule::AUDIT) {
        // SAFETY: the helper takes this program's context.
        process::note_owner(unsafe { bpf_get_socket_cookie(ctx.sock_addr.cast()) }, namespace, !redirected);
        return ALLOW;
    }
    if hook == Hook::Connect {
        // SAFETY: the helper takes a plain number.
        unsafe { bpf_set_retval(-ECONNREFUSED) };
    }
    REFUSE
}

/// Whether OpenShell 0.0.x's transparent relay listens in the caller's namespace. Without it, no
/// redirect is in place and the call can fail at once. Faking it gains nothing: the packets are judged.
#[inline(always)]
fn has_transparent_listener(ctx: &SockAddrContext) -> bool {
    const RELAY_PORT: u16 = 15001;
    // SAFETY: all zeroes are a valid tuple; the helper reads only its IPv4 part, whose size it is given;
    // a socket that it returns is released before the program goes on.
    unsafe {
        let mut tuple: bpf_sock_tuple = core::mem::zeroed();
        tuple.__bindgen_anon_1.ipv4.daddr = u32::from_ne_bytes([127, 0, 0, 1]);
        tuple.__bindgen_anon_1.ipv4.dport = RELAY_PORT.to_be();
        let size = size_of_val(&tuple.__bindgen_anon_1.ipv4) as u32;
        let socket = bpf_sk_lookup_tcp(ctx.sock_addr.cast(), &mut tuple, size, BPF_F_CURRENT_NETNS as u64, 0);
        if socket.is_null() {
            return false;
        }
        bpf_sk_release(socket.cast());
    }
    true
}

#[inline(always)]
fn destination_v4(ctx: &SockAddrContext) -> Addr {
    // SAFETY: the context is valid while the program runs.
    Addr::v4(unsafe { (*ctx.sock_addr).user_ip4 }.to_ne_bytes())
}

#[inline(always)]
fn destination_v6(ctx: &SockAddrContext) -> Addr {
    // SAFETY: the context is valid while the program runs. Volatile keeps the loads at the width
    // and offsets that the verifier accepts for it.
    let word = |index: usize| unsafe { (&raw const (*ctx.sock_addr).user_ip6[index]).read_volatile() };
    let half = |first: u32, second: u32| (u64::from(second) << 32 | u64::from(first)).to_le_bytes();
    Addr::v6(half(word(0), word(1)), half(word(2), word(3)))
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that could panic does not load.
    loop {}
}
