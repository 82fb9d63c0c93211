//! The run: a host under load, its rounds of faults, and its churn of sandboxes.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use tenuo_agent::agent::status::Status;
use tenuo_agent::fence::Fences;
use tenuo_tests::{Background, Disk, Lab, Run, Valkey, intruder, ip};

use crate::calls::Kind;
use crate::check::{self, Breach};
use crate::faults::{self, Fault};
use crate::load::{Lane, Load, Store};
use crate::routes::{self, CREDENTIAL, Route, SERVER};
use crate::sandboxes::{Containers, Fenced, Sandbox};
use crate::services::Service;
use crate::trust::Trust;
use crate::usage::{self, Sample};
use crate::{Options, maps};

/// The sandboxes that stay throughout: one for each of `services`.
const STEADY: [&str; 3] = ["steady-0", "steady-1", "steady-2"];
const EMBEDDED: &str = "embedded";
const UNFENCED: &str = "unfenced";
/// It only ends a failing run. A store that lost data may refuse single-use calls for 150 seconds.
const PATIENCE: Duration = Duration::from_secs(200);

/// Its parts end in this order.
pub struct Soak<'a> {
    pub load: Load,
    fenced: Fenced,
    pub services: [Service<'a>; 3],
    /// `None` in a guest.
    pub containers: Option<Containers<'a>>,
    pub valkey: Valkey<'a>,
    server: Background,
    pub fences: Rc<Fences>,
    pub disk: Rc<Disk>,
    pub lab: &'a Lab,
    pub rng: StdRng,
    newcomers: usize,
}

impl<'a> Soak<'a> {
    pub fn start(lab: &'a Lab, options: &Options) -> Self {
        let may_step = faults::is_guest() || !options.faults.iter().any(|fault| fault.steps_the_clock());
        assert!(may_step, "the clock is stepped only in a guest; add --guest");
        let (disk, trust, valkey) = (Disk::mount(lab), Trust::new(lab), Valkey::new(lab));
        let containers = (!faults::is_guest()).then(|| Containers::start(lab));
        ip(&format!("addr add {} dev lo", SERVER.ip()));
        lab.write("credential", CREDENTIAL);
        let mut server = lab.agent(&format!("demo mcp-server {SERVER} credential")).start();
        Route::prepare(lab);
        STEADY.iter().chain(&[EMBEDDED, UNFENCED]).for_each(|id| trust.list(id));
        let pause = Duration::from_millis(options.pause);
        let fenced = Fenced::start(pause);
        for sandbox in STEADY.map(|id| Sandbox::by_hand(lab, id)) {
            assert!(sandbox.fence(lab));
            fenced.add(sandbox);
        }
        let none = "[discovery]\ndocker = []\npodman = []".into();
        let services = Service::start_all(lab, &containers.as_ref().map_or(none, |it| it.engine.discovery()));
        // Neither Docker nor `exec` can change its root in a guest's initramfs.
        let embedded = containers.as_ref().map(|_| Route::embedded(lab, EMBEDDED, services[0].port));
        let mut lanes =
            Vec::from_iter(embedded.map(|it| Lane::new(EMBEDDED.into(), Some(Store::Embedded), it)));
        for ((id, service), store) in
            STEADY.iter().zip(&services).zip([Store::Embedded, Store::Valkey, Store::Valkey])
        {
            for (id, store) in [(*id, Some(store)), (UNFENCED, None)] {
                lanes.push(Lane::new(id.into(), store, Route::supervised(&trust, id, service.port)));
            }
        }
        server.wait_for("listening on");
        let mut soak = Self {
            load: Load::start(trust, lanes, options.seed, pause),
            fences: Fences::open(&lab.pin_dir()).unwrap().into(),
            disk: disk.into(),
            rng: StdRng::seed_from_u64(options.seed),
            newcomers: 0,
            fenced,
            services,
            containers,
            valkey,
            server,
            lab,
        };
        soak.await_recovery(&[Kind::Idempotent, Kind::SingleUse, Kind::Approved]);
        soak
    }

    /// Deals the faults like cards, so that each comes once before any comes twice.
    pub fn faults(&mut self, options: &Options) {
        let mut deck = options.faults.clone();
        if deck.is_empty() {
            deck.extend(Fault::value_variants().iter().filter(|fault| !fault.steps_the_clock()));
        }
        let mut recoveries = BTreeMap::<_, Vec<_>>::new();
        for round in 0..options.rounds {
            let (turn, card) = (round / deck.len(), round % deck.len());
            if card == 0 {
                deck.shuffle(&mut self.rng);
            }
            println!("round {}: {:?}", round + 1, deck[card]);
            recoveries.entry(deck[card]).or_default().push(self.round(deck[card], turn, options.brief));
        }
        for (fault, mut times) in recoveries {
            times.sort();
            let (rounds, median, worst) = (times.len(), times[times.len() / 2], times[times.len() - 1]);
            println!("{fault:?}: {rounds} rounds; recovered in {median:.1?} (median), {worst:.1?} (worst)");
        }
    }

    /// A sandbox starts during each fault. Gives the time from the fault's end until everything worked.
    fn round(&mut self, fault: Fault, turn: usize, is_brief: bool) -> Duration {
        let (id, mark) = (self.list_newcomer("newcomer"), self.load.shared.ledger.next_number());
        let is_container = self.rng.random() || fault == Fault::EngineRestarted;
        let pauses = [(); 2].map(|()| Duration::from_millis(self.rng.random_range(200..700)));
        let (victim, mut unfenced) = (self.rng.random_range(0..9), None);
        fault.cause(self, turn, |soak| {
            unfenced = soak.start_newcomer(&id, is_container);
            std::thread::sleep(pauses[0]);
            // In a third of the rounds a process is killed as well.
            match victim {
                _ if is_brief => {}
                0 => soak.services[0].restart(),
                1 => soak.kill_middleware(),
                2 => soak.services[1].restart(),
                _ => {}
            }
            std::thread::sleep(pauses[1]);
        });
        let ended = Instant::now();
        self.await_recovery(&[Kind::Idempotent, Kind::Approved]);
        self.settle(&id, unfenced, true);
        let took = ended.elapsed();
        self.load.shared.repeat_approvals(mark, &mut self.rng);
        self.end_newcomers(2);
        took
    }

    /// Gives what was in use each time that the host was back to its steady sandboxes.
    pub fn churn(&mut self, time: Duration) -> Vec<Sample> {
        let (start, mut samples) = (Instant::now(), Vec::new());
        while start.elapsed() < time {
            let begin = |index| {
                let id = self.list_newcomer(if index < 4 { "newcomer" } else { "silent" });
                (self.start_newcomer(&id, index % 4 == 0), id)
            };
            let batch: Vec<_> = (0..8).map(begin).collect();
            for (index, (unfenced, id)) in batch.into_iter().enumerate() {
                self.settle(&id, unfenced, index < 4);
            }
            self.end_newcomers(0);
            self.wait("the sandboxes to be forgotten", |soak| match soak.status()?.sandboxes.len() {
                count if count == STEADY.len() + usize::from(soak.containers.is_some()) => Ok(()),
                count => Err(format!("{count} are left")),
            });
            std::thread::sleep(Duration::from_secs(2));
            samples.push(usage::sample(self.lab, &self.pids()));
        }
        samples
    }

    /// What only the host's root could do: it takes fences down, and signs a careless policy.
    pub fn sabotage(&mut self) {
        let version = self.load.shared.trust.become_careless();
        self.await_version(version);
        let (shared, id) = (self.load.shared.clone(), self.list_newcomer("newcomer"));
        self.wait("an approval to be spent twice", |soak| {
            shared.repeat_approvals(usize::MAX, &mut soak.rng);
            let kinds = shared.ledger.0.lock().clone();
            let breaches = check::calls(&kinds, &check::ran(&soak.server.output()));
            let has = |promise| breaches.iter().any(|(about, _)| *about == promise);
            if has(check::Promise::Approvals) && has(check::Promise::Authority) {
                Ok(())
            } else {
                Err("none".into())
            }
        });
        let container = self.start_newcomer(&id, true);
        self.settle(&id, container, false);
        for id in [&id, STEADY[0]] {
            self.lab.agent(&format!("fence remove {id}")).run().ok();
        }
    }

    pub fn finish(mut self, options: &Options) -> Vec<Breach> {
        if !options.brief && !options.control {
            self.await_recovery(&[Kind::SingleUse]);
        }
        self.load.stop();
        for id in self.fenced.ids() {
            self.fenced.end(&id, &self.fences, self.containers.as_ref());
        }
        if !options.control {
            // Only the embedded sandbox is left, with a rule, a link, its counters and its record.
            self.wait("the kernel to be tidy", |soak| {
                let hooks = intruder::pins(soak.lab, "cgroups").len();
                match (maps::entries(soak.lab), hooks, intruder::pins(soak.lab, "links").len()) {
                    (0, 0, 0) => Ok(()),
                    (4, 6, 0 | 1) if soak.containers.is_some() => Ok(()),
                    left => Err(format!("map entries, hooks and links: {left:?}")),
                }
            });
        }
        for service in &mut self.services {
            service.process.signal(nix::sys::signal::Signal::SIGTERM);
            assert_eq!(service.process.wait(), Some(0));
        }
        let states = self.services.each_ref().map(|service| service.state_dir.as_path());
        if options.control {
            check::cut_receipts(states[0]);
        }
        for (answer, count) in &*self.load.shared.answers.lock() {
            println!("{count:8}  {answer}");
        }
        let kinds = self.load.shared.ledger.0.lock();
        check::all(self.lab, &states, &kinds, &self.server.output(), &self.fenced.ended)
    }

    pub fn await_version(&mut self, version: u64) {
        self.wait("the policy to be in force", |soak| {
            soak.services.iter().try_for_each(|service| {
                let metrics = routes::get(service.admin_port, "/metrics")?;
                let has_it = metrics.contains(&format!("tenuo_openshell_policy_version {version}\n"));
                if has_it { Ok(()) } else { Err(format!("port {} has another", service.port)) }
            })
        });
    }

    /// Waits until new calls of these kinds run on every lane, and every middleware says that it is ready.
    fn await_recovery(&mut self, kinds: &[Kind]) {
        let shared = self.load.shared.clone();
        let mark = shared.ledger.next_number();
        self.wait("recovery", |soak| {
            let mut lanes = shared.lanes.iter().filter(|lane| lane.store.is_some());
            lanes.try_for_each(|lane| kinds.iter().try_for_each(|&kind| lane.has_run(kind, mark)))?;
            soak.services.iter().try_for_each(|it| routes::get(it.admin_port, "/ready").map(drop))
        });
        self.services.iter_mut().for_each(Service::note_recovery);
    }

    fn list_newcomer(&mut self, name: &str) -> String {
        self.newcomers += 1;
        let id = format!("{name}-{}", self.newcomers);
        self.load.shared.trust.list(&id);
        id
    }

    /// Gives the sandbox back unless it is fenced already.
    fn start_newcomer(&mut self, id: &str, is_container: bool) -> Option<Sandbox> {
        let containers = self.containers.as_ref().filter(|_| is_container);
        let sandbox =
            containers.map_or_else(|| Sandbox::by_hand(self.lab, id), |containers| containers.run(id));
        if !sandbox.fence(self.lab) {
            return Some(sandbox);
        }
        self.fenced.add(sandbox);
        None
    }

    /// Waits until a newcomer has its proof, and with `calls` until a call of it has run.
    fn settle(&mut self, id: &str, unfenced: Option<Sandbox>, calls: bool) {
        if let Some(sandbox) = &unfenced {
            assert!(sandbox.is_container() || sandbox.fence(self.lab), "`fence add` still fails");
        }
        self.wait(&format!("the proof of {id}"), |soak| {
            let row = soak.status()?.sandboxes.into_iter().find(|row| row.id.as_str() == id);
            if row.as_ref().is_some_and(|row| row.calls_allowed == Some(true)) {
                Ok(())
            } else {
                Err(format!("{row:?}"))
            }
        });
        unfenced.into_iter().for_each(|sandbox| self.fenced.add(sandbox));
        if calls {
            let shared = self.load.shared.clone();
            let mut route = Route::supervised(&shared.trust, id, self.services[self.newcomers % 3].port);
            let mut rng = StdRng::from_rng(&mut self.rng);
            self.wait(&format!("a call of {id}"), |_| {
                let call =
                    shared.ledger.call(Kind::Idempotent, &shared.trust, shared.trust.warrants(), &mut rng);
                shared.send(&mut route, &call)
            });
        }
    }

    /// Ends all but the `kept` newest.
    fn end_newcomers(&mut self, kept: usize) {
        for id in self.fenced.ids()[STEADY.len()..].iter().rev().skip(kept) {
            self.fenced.end(id, &self.fences, self.containers.as_ref());
            self.load.shared.trust.unlist(id);
        }
    }

    fn status(&self) -> Result<Status, String> {
        Status::of_running_agent(&self.lab.state_dir()).unwrap().ok_or("the agent does not run".into())
    }

    /// `problem` says what is still amiss.
    fn wait(&mut self, what: &str, mut problem: impl FnMut(&mut Self) -> Result<(), String>) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            assert!(!crate::IS_INTERRUPTED.load(Relaxed), "interrupted while waiting for {what}");
            let Err(problem) = problem(self) else { return };
            assert!(Instant::now() < deadline, "gave up waiting for {what}: {problem}");
            self.services.iter_mut().for_each(Service::revive);
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}
