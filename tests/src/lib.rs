//! What the end-to-end tests share.

mod agent;
mod caller;
mod disk;
mod engine;
pub mod fuzz;
pub mod hostile;
pub mod intruder;
mod lab;
mod manual;
pub mod memory;
mod process;
mod shared;
pub mod tools;
mod valkey;
mod wire;
mod workload;

use std::time::{Duration, Instant};

pub use agent::Agent;
pub use caller::Caller;
pub use disk::Disk;
pub use engine::{Brand, Engine};
pub use lab::Lab;
pub use manual::Page;
pub use process::{Background, Ran, Run, spare_descriptors};
pub use shared::{Shared, Supervisor};
pub use valkey::Valkey;
pub use wire::Wire;
pub use workload::{Probe, Workload, ip};

/// Waits until `probe` gives a value. The limit is generous, since it only ends a failing test.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
