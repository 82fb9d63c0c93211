//! Thin wrappers of kernel interfaces. All of the crate's `unsafe` is in this module's files.

pub mod bpf;
pub mod cgroup;
pub mod environment;
pub mod heap;
pub mod link_events;
pub mod locate;
pub mod mount;
pub mod mounts;
pub mod netlink;
pub mod netns;
pub mod pidfd;
pub mod privileges;
pub mod process;
pub mod readable;
pub mod seccomp_notify;
pub mod socket;
