//! The CPU time and memory of a process with all that it started.

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use procfs::process::Process;

pub struct Family(Vec<i32>);

impl Family {
    pub fn of(pid: u32) -> Self {
        Self(tenuo_tests::memory::family(pid).into_iter().map(u32::cast_signed).collect())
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
