//! Thin wrappers of kernel interfaces. All of the crate's `unsafe` is in this module's files.

pub mod bpf;
pub mod cgroup;
pub mod mount;
pub mod netns;
pub mod privileges;
pub mod process;
pub mod seccomp_notify;
