//! Each fault: how it starts, and how it ends.

use std::fs;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeSpec;
use nix::time::ClockId;
use nix::unistd::Pid;
use rand::RngExt;
use rand::seq::IndexedRandom;
use tenuo_tests::{eventually, spare_descriptors};

use crate::calls::Kind;
use crate::maps;
use crate::soak::Soak;
use crate::trust::{POLICY, POLICY_KEY};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Fault {
    KillAgent,
    KillMiddleware,
    KillReplica,
    DiskFull,
    DiskReadOnly,
    ValkeyStopped,
    ValkeyEmptied,
    ValkeyCutOff,
    EngineRestarted,
    PolicyReplaced,
    PolicyForged,
    PolicyHalfWritten,
    KeyReplaced,
    KeyHalfWritten,
    MapFull,
    NoDescriptors,
    ClockForward,
    ClockBack,
}

/// Within the tolerances, past a proof's life, past a warrant's, past a day, and past a year.
const STEPS: [i64; 5] = [3 * 86_400, 7200, 600, 40, 400 * 86_400];
const KEYS: [&str; 6] =
    [POLICY_KEY, "gateway.pub", "tls.crt", "tls.key", "state/node.key", "state/middleware/receipt.key"];

impl Fault {
    pub fn steps_the_clock(self) -> bool {
        self >= Self::ClockForward
    }

    /// Causes the fault, has `meanwhile` work under it, and ends it. `turn` counts the times that it was
    /// caused before, and chooses among its variants.
    pub fn cause(self, soak: &mut Soak, turn: usize, meanwhile: impl FnOnce(&mut Soak)) {
        let (lab, shared, disk) = (soak.lab, soak.load.shared.clone(), soak.disk.clone());
        match self {
            Self::KillAgent | Self::KillMiddleware | Self::KillReplica => {
                match self {
                    Self::KillAgent => soak.services[0].process.signal(Signal::SIGKILL),
                    Self::KillMiddleware => soak.kill_middleware(),
                    _ => soak.services[1 + turn % 2].restart(),
                }
                meanwhile(soak);
                if self == Self::KillAgent {
                    soak.services[0].restart();
                }
            }
            Self::DiskFull => disk.while_full(|| meanwhile(soak)),
            Self::DiskReadOnly if turn % 2 == 1 => disk.while_read_only(|| meanwhile(soak)),
            Self::DiskReadOnly => disk.while_full(|| disk.while_read_only(|| meanwhile(soak))),
            Self::ValkeyStopped | Self::ValkeyEmptied => {
                soak.valkey.kill();
                meanwhile(soak);
                if self == Self::ValkeyEmptied {
                    soak.valkey.erase();
                }
                soak.valkey.start();
            }
            Self::ValkeyCutOff => {
                soak.valkey.set_reachable(false);
                // Longer than a request waits.
                std::thread::sleep(Duration::from_secs(1));
                meanwhile(soak);
                soak.valkey.set_reachable(true);
            }
            Self::EngineRestarted => {
                let containers = soak.containers.as_mut().unwrap();
                containers.engine.stop([Signal::SIGKILL, Signal::SIGTERM][turn % 2]);
                containers.start_again();
                meanwhile(soak);
            }
            Self::PolicyReplaced => {
                shared.trust.withdraw(turn % 2 == 1, |version| soak.await_version(version));
                meanwhile(soak);
            }
            Self::PolicyForged => {
                shared.trust.forge(turn.is_multiple_of(2));
                meanwhile(soak);
                shared.trust.restore();
            }
            Self::PolicyHalfWritten => {
                let name = format!("{POLICY}{}", ["", ".sig"][turn % 2]);
                half_written(soak, &name, meanwhile);
            }
            Self::KeyReplaced => {
                let starts =
                    |soak: &Soak| soak.services[0].process.output().matches("agent is ready").count();
                eventually("the agent to be ready", || (starts(soak) > 0).then_some(()));
                let before = starts(soak);
                shared.trust.replace_policy_key(lab);
                soak.services[0].process.signal(Signal::SIGHUP);
                soak.services[1..].iter_mut().for_each(|replica| replica.restart());
                eventually("the reload", || (starts(soak) > before).then_some(()));
                meanwhile(soak);
            }
            Self::KeyHalfWritten => half_written(soak, KEYS[turn % KEYS.len()], |soak| {
                // Each start reads the keys.
                soak.kill_middleware();
                meanwhile(soak);
            }),
            Self::MapFull => {
                maps::while_full(lab, &soak.fences.clone(), turn % maps::KINDS, || meanwhile(soak))
            }
            Self::NoDescriptors => {
                let target = if turn % 4 == 3 {
                    *soak.pids()[1..].choose(&mut soak.rng).unwrap()
                } else {
                    soak.pids()[0]
                };
                // With a few left, failures come at other places than with none.
                spare_descriptors(target, Some(soak.rng.random_range(0..4)));
                meanwhile(soak);
                soak.pids().into_iter().for_each(|pid| spare_descriptors(pid, None));
            }
            Self::ClockForward | Self::ClockBack => {
                let step = STEPS[turn % STEPS.len()] * if self == Self::ClockBack { -1 } else { 1 };
                let warrants = shared.trust.warrants();
                step_clock(step);
                if step >= 7200 {
                    shared.call_all(Kind::Expired, &warrants, &mut soak.rng);
                }
                // Longer than the stores take to look for what has expired.
                std::thread::sleep(Duration::from_secs(2));
                meanwhile(soak);
                step_clock(-step);
            }
        }
    }
}

impl Soak<'_> {
    /// The agent, the replicas, and the agent's child if it has one now.
    pub fn pids(&self) -> Vec<u32> {
        self.services.iter().map(|it| it.process.pid()).chain(self.middleware()).collect()
    }

    pub fn kill_middleware(&self) {
        // It may have just ended.
        let _ = self.middleware().map(|pid| kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL));
    }

    fn middleware(&self) -> Option<u32> {
        self.services[0].process.child()
    }
}

/// As an editor leaves a file that it writes in place.
fn half_written(soak: &mut Soak, name: &str, meanwhile: impl FnOnce(&mut Soak)) {
    let path = soak.lab.path(name);
    let whole = fs::read(&path).unwrap();
    fs::write(&path, &whole[..soak.rng.random_range(0..=whole.len() / 2)]).unwrap();
    meanwhile(soak);
    fs::write(path, whole).unwrap();
}

/// Whether this is one of `cargo xtask`'s guests, whose clock is nobody else's.
pub fn is_guest() -> bool {
    fs::read_to_string("/proc/cmdline").unwrap().split_whitespace().any(|word| word == "tenuo.guest")
}

fn step_clock(seconds: i64) {
    assert!(is_guest(), "the clock is stepped only in a guest");
    let clock = ClockId::CLOCK_REALTIME;
    clock.set_time(clock.now().unwrap() + TimeSpec::new(seconds, 0)).unwrap();
}
