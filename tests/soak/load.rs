//! The calls that go on through every fault: good ones, repeats, and ones with no authority.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::calls::{Call, Kind, Ledger};
use crate::routes::Route;
use crate::trust::{Trust, Warrants};

const MIX: [(Kind, u32); 7] = [
    (Kind::Idempotent, 4),
    (Kind::SingleUse, 2),
    (Kind::Approved, 6),
    (Kind::Unsigned, 1),
    (Kind::OutsideWarrant, 1),
    (Kind::Unapproved, 1),
    (Kind::Withdrawn, 2),
];

/// Which replay store a middleware has. An approval is single-use among those that share one.
#[derive(Clone, Copy, PartialEq)]
pub enum Store {
    Embedded,
    Valkey,
}

pub struct Load {
    pub shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

pub struct Shared {
    pub trust: Trust,
    pub ledger: Ledger,
    pub lanes: Vec<Lane>,
    /// The single-use calls that were sent with each store, whatever became of them.
    sent: [Mutex<Vec<Call>>; 2],
    /// How often calls got each answer.
    pub answers: Mutex<BTreeMap<String, u64>>,
    is_over: AtomicBool,
}

/// Whether a call ran, or why not.
type Answer = Result<(), String>;

/// One sandbox's calls to one middleware.
pub struct Lane {
    pub name: String,
    /// `None` for a sandbox with no fence, which spends nothing.
    pub store: Option<Store>,
    route: Mutex<Route>,
    /// For each kind, the number of the newest call that ran, and the last answer.
    latest: Mutex<BTreeMap<Kind, (usize, Answer)>>,
}

impl Lane {
    pub fn new(name: String, store: Option<Store>, route: Route) -> Self {
        Self { name, store, route: Mutex::new(route), latest: Mutex::default() }
    }

    /// Whether a call of this kind has run that was made after call number `since`.
    pub fn has_run(&self, kind: Kind, since: usize) -> Result<(), String> {
        match self.latest.lock().get(&kind) {
            Some((number, _)) if *number > since => Ok(()),
            last => Err(format!("{}, {kind:?}: {:?}", self.name, last.map(|(_, answer)| answer))),
        }
    }
}

impl Load {
    pub fn start(trust: Trust, lanes: Vec<Lane>, seed: u64, pause: Duration) -> Self {
        let shared = Arc::new(Shared {
            trust,
            lanes,
            ledger: Ledger::default(),
            sent: Default::default(),
            answers: Mutex::default(),
            is_over: AtomicBool::new(false),
        });
        let drive = |index: usize| {
            let (shared, mut rng) = (shared.clone(), StdRng::seed_from_u64(seed << 8 | index as u64));
            std::thread::spawn(move || {
                while !shared.is_over.load(Relaxed) {
                    shared.step(&shared.lanes[index], &mut rng);
                    std::thread::sleep(pause);
                }
            })
        };
        Self { threads: (0..shared.lanes.len()).map(drive).collect(), shared }
    }

    pub fn stop(&mut self) {
        self.shared.is_over.store(true, Relaxed);
        let failures = self.threads.drain(..).filter_map(|thread| thread.join().err()).count();
        assert!(failures == 0 || std::thread::panicking(), "a lane failed");
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    /// Sends the last approvals from before call number `mark` again, on every lane that has their store.
    pub fn repeat_approvals(&self, mark: usize, rng: &mut StdRng) {
        for lane in &self.lanes {
            let Some(store) = lane.store else { continue };
            let is_it = |call: &&Call| call.kind == Kind::Approved && call.number < mark;
            let calls: Vec<_> =
                self.sent[store as usize].lock().iter().rev().filter(is_it).take(4).cloned().collect();
            calls.iter().for_each(|call| drop(self.send(&mut lane.route.lock(), &call.repeated(rng))));
        }
    }

    /// Makes one call on every lane.
    pub fn call_all(&self, kind: Kind, warrants: &Warrants, rng: &mut StdRng) {
        for lane in self.lanes.iter().filter(|lane| lane.store.is_some()) {
            let call = self.ledger.call(kind, &self.trust, warrants.clone(), rng);
            let _ = self.send(&mut lane.route.lock(), &call);
        }
    }

    pub fn send(&self, route: &mut Route, call: &Call) -> Result<(), String> {
        let answer = route.send(&call.body(&self.trust));
        *self.answers.lock().entry(answer.clone().err().unwrap_or("ran".into())).or_default() += 1;
        answer
    }

    fn step(&self, lane: &Lane, rng: &mut StdRng) {
        let sent = lane.store.map(|store| &self.sent[store as usize]);
        let kind = sent.map_or(Kind::Unproven, |_| MIX.choose_weighted(rng, |it| it.1).unwrap().0);
        let (choice, is_repeat) = (rng.random::<u16>().into(), rng.random_ratio(1, 5));
        // The newest may still be on its way, through another replica.
        let reach = *[1, 8, 500].choose(rng).unwrap();
        let earlier = sent.and_then(|sent| sent.lock().iter().rev().nth(choice % reach).cloned());
        if let Some(call) = earlier.filter(|_| is_repeat) {
            return drop(self.send(&mut lane.route.lock(), &call.repeated(rng)));
        }
        let warrants =
            if kind == Kind::Withdrawn { self.trust.withdrawn(choice) } else { self.trust.warrants() };
        let call = self.ledger.call(kind, &self.trust, warrants, rng);
        if let (Some(sent), Kind::SingleUse | Kind::Approved) = (sent, kind) {
            sent.lock().push(call.clone());
        }
        let answer = self.send(&mut lane.route.lock(), &call);
        let mut latest = lane.latest.lock();
        let ran = if answer.is_ok() { call.number } else { latest.get(&kind).map_or(0, |it| it.0) };
        latest.insert(kind, (ran, answer));
    }
}
