//! A running count on a terminal, which is gone when the work is done.

use std::io::{self, IsTerminal};

const STEPS_PER_UPDATE: u64 = 10_000;

pub struct Progress {
    /// What is counted, such as `events read`.
    label: &'static str,
    steps: u64,
    visible: bool,
}

impl Progress {
    pub fn new(label: &'static str, wanted: bool) -> Self {
        Self { label, steps: 0, visible: wanted && io::stderr().is_terminal() }
    }

    pub fn step(&mut self) {
        self.steps += 1;
        if self.visible && self.steps.is_multiple_of(STEPS_PER_UPDATE) {
            eprint!("\r{} {}", self.steps, self.label);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.visible && self.steps >= STEPS_PER_UPDATE {
            eprint!("\r\x1b[K");
        }
    }
}
