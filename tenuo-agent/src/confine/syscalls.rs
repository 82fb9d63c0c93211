//! The seccomp filter: what is refused, and why.

use std::collections::BTreeMap;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

/// Which system calls are refused, with `EPERM`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// For any program. Refuses the ways out of a sandbox.
    Workload {
        /// Whether it shares its process group with others that nothing else keeps it from signalling.
        exposed_group: bool,
    },
    /// For a server of ours. Also refuses to start processes and to run programs.
    Service,
}

#[rustfmt::skip]
const REFUSED: &[libc::c_long] = &[
    // Reach into other processes.
    libc::SYS_ptrace, libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_pidfd_getfd,
    // Change the view of the file system, or go around it.
    libc::SYS_mount, libc::SYS_umount2, libc::SYS_pivot_root, libc::SYS_chroot, libc::SYS_fsopen,
    libc::SYS_fsconfig, libc::SYS_fsmount, libc::SYS_fspick, libc::SYS_move_mount, libc::SYS_open_tree,
    libc::SYS_mount_setattr, libc::SYS_open_by_handle_at, libc::SYS_setns,
    // Runs a program that is in no file, where Landlock does not see it.
    libc::SYS_memfd_create,
    // Makes system calls that this filter does not see.
    libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register,
    // Keyrings and the kernel's log are shared with the host.
    libc::SYS_keyctl, libc::SYS_add_key, libc::SYS_request_key, libc::SYS_syslog,
    // Put code in the kernel, or are the usual tools for attacking it.
    libc::SYS_bpf, libc::SYS_perf_event_open, libc::SYS_userfaultfd, libc::SYS_init_module,
    libc::SYS_finit_module, libc::SYS_delete_module, libc::SYS_kexec_load, libc::SYS_kexec_file_load,
];

const STARTS: &[libc::c_long] = &[
    libc::SYS_execve,
    libc::SYS_execveat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_fork,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_vfork,
];

/// Type into a terminal, or take it over.
const REFUSED_IOCTLS: [libc::Ioctl; 4] = [libc::TIOCSTI, libc::TIOCLINUX, libc::TIOCSETD, libc::TIOCCONS];

/// Others, such as vsock, are not bound by a network namespace.
const SOCKET_FAMILIES: [libc::c_int; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];

/// For each system call, the cases that match. An empty list matches every call.
pub type Rules = BTreeMap<libc::c_long, Vec<SeccompRule>>;

impl Profile {
    pub(super) fn install(self) -> Result<(), seccompiler::Error> {
        let refusals = compile(self.rules()?, SeccompAction::Errno(libc::EPERM as u32))?;
        seccompiler::apply_filter(&[absent_calls().as_slice(), &refusals].concat())
    }

    fn rules(self) -> Result<Rules, BackendError> {
        use SeccompCmpOp::{Eq, MaskedEq, Ne};
        let mut rules: Rules = REFUSED.iter().map(|&call| (call, Vec::new())).collect();
        // A user namespace gives back every capability, and the other kinds need one.
        let new_user = libc::CLONE_NEWUSER as u64;
        for call in [libc::SYS_clone, libc::SYS_unshare] {
            rules.insert(call, vec![when([(0, MaskedEq(new_user), new_user)])?]);
        }
        let ioctls = REFUSED_IOCTLS.iter().map(|&request| when([(1, Eq, request)]));
        rules.insert(libc::SYS_ioctl, ioctls.collect::<Result<_, _>>()?);
        // Of netlink, getifaddrs needs the routing protocol.
        let other_netlink = when([(0, Eq, libc::AF_NETLINK as u64), (2, Ne, libc::NETLINK_ROUTE as u64)])?;
        let other_family = when(SOCKET_FAMILIES.map(|family| (0, Ne, family as u64)))?;
        rules.insert(libc::SYS_socket, vec![other_family, other_netlink]);
        // Group 0 is the caller's own, which reaches across PID namespaces.
        rules.insert(libc::SYS_setpriority, vec![when([(0, Eq, libc::PRIO_PGRP.into()), (1, Eq, 0)])?]);
        match self {
            Self::Workload { exposed_group: false } => {}
            Self::Workload { exposed_group: true } => {
                rules.extend([(libc::SYS_kill, vec![when([(0, Eq, 0)])?])])
            }
            Self::Service => {
                rules.extend(STARTS.iter().map(|&call| (call, Vec::new())));
                // A thread cannot have a user namespace of its own, so this covers the rule that it replaces.
                rules.insert(libc::SYS_clone, vec![when([(0, MaskedEq(libc::CLONE_THREAD as u64), 0)])?]);
            }
        }
        Ok(rules)
    }
}

/// A case in which all of these hold. Each is an argument's index, a test and a 32-bit value.
pub fn when<const N: usize>(tests: [(u8, SeccompCmpOp, u64); N]) -> Result<SeccompRule, BackendError> {
    let tests =
        tests.map(|(index, test, value)| SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value));
    SeccompRule::new(tests.into_iter().collect::<Result<_, _>>()?)
}

/// A filter that takes `action` on the calls that match, and allows the rest.
pub fn compile(rules: Rules, action: SeccompAction) -> Result<BpfProgram, BackendError> {
    SeccompFilter::new(rules, SeccompAction::Allow, action, std::env::consts::ARCH.try_into()?)?.try_into()
}

/// Answers `ENOSYS` to x32's numbers, which would miss every rule, and to clone3, whose flags a filter
/// cannot read. The C library then falls back to clone.
fn absent_calls() -> [sock_filter; 4] {
    const X32_BIT: u32 = 0x4000_0000;
    let op = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    [
        op(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0),
        op(libc::BPF_JMP | libc::BPF_JGE, X32_BIT, 1, 0),
        op(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_clone3 as u32, 0, 1),
        op(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0),
    ]
}
