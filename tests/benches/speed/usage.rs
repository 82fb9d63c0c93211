//! The CPU time and memory of a process with all that it started.

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use procfs::process::{Process, all_processes};

pub struct Family(Vec<i32>);

impl Family {
    pub fn of(pid: u32) -> Self {
        let all: Vec<_> = all_processes().unwrap().filter_map(|process| process.ok()?.stat().ok()).collect();
        let (mut members, mut next) = (vec![pid.cast_signed()], 0);
        while let Some(&parent) = members.get(next) {
            members.extend(all.iter().filter(|it| it.ppid == parent).map(|it| it.pid));
            next += 1;
        }
        Self(members)
    }

    /// In user and kernel mode, over all threads.
    pub fn cpu_seconds(&self) -> f64 {
        let used = |&pid: &i32| clock_getcpuclockid(Pid::from_raw(pid)).unwrap().now().unwrap();
        self.0.iter().map(|pid| std::time::Duration::from(used(pid)).as_secs_f64()).sum()
    }

    /// The proportional set size, in which a page that they share counts once.
    pub fn bytes(&self) -> f64 {
        let rollups = self.0.iter().filter_map(|&pid| Process::new(pid).ok()?.smaps_rollup().ok());
        rollups.flat_map(|it| it.memory_map_rollup).map(|map| map.extension.map["Pss"] as f64).sum()
    }
}
