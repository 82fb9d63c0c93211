//! One sandbox's p99, while another sends each kind of hostile input as fast as it is answered.

use std::cell::{Cell, RefCell};
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tenuo_tests::hostile::{Holder, INPUTS, Input, TOOL};
use tenuo_tests::{Lab, Run, Shared, Supervisor, memory};
use tokio::sync::oneshot;

use crate::Options;
use crate::samples::{Samples, interleave};
use crate::table::{Row, Target, Unit};

/// As many as OpenShell's supervisor has in progress.
const CALLERS: usize = 32;
const CALLS: usize = 400;
/// The neighbour stays well within its rate, and its calls meet every phase of the other's.
const PAUSE: Duration = Duration::from_millis(1);
/// Time enough to make the fresh requests that one round sends.
const MAKING: Duration = Duration::from_secs(1);

pub fn beside_hostile_input(lab: &Lab, options: &Options) {
    let kinds: Vec<_> = INPUTS.iter().map(Some).chain([None]).collect();
    let ids: Vec<_> = (0..=kinds.len()).map(|number| format!("box-{number}")).collect();
    let (shared, runtime) = (Shared::start(lab, &ids), crate::runtime());
    let (holder, _entered) = (Holder::new(&shared.issuer), runtime.enter());
    let (neighbour, serial) = (shared.supervisor(&ids[kinds.len()]), Cell::new(0));
    let measure = || {
        let call = neighbour.evaluation(holder.plain(TOOL));
        let time = |_| {
            std::thread::sleep(PAUSE);
            let start = Instant::now();
            assert_eq!(runtime.block_on(neighbour.ask(call.clone())).unwrap().0, "allow");
            start.elapsed().as_secs_f64()
        };
        (0..options.scaled(CALLS)).map(time).collect()
    };
    measure();
    for (input, id) in kinds.into_iter().zip(&ids) {
        let beside = || {
            let first = serial.replace(serial.get() + 1_000_000);
            let (started, has_started) = mpsc::channel();
            let (stop, stopped) = oneshot::channel::<()>();
            std::thread::scope(|scope| {
                let (shared, holder) = (&shared, &holder);
                scope.spawn(move || {
                    // What it costs a sandbox to make its requests is not the middleware's doing.
                    Command::new("chrt").args(["-ip", "0", &nix::unistd::gettid().to_string()]).run().ok();
                    crate::runtime().block_on(async {
                        let hostile = shared.supervisor(id);
                        tokio::select! {
                            () = flood(&hostile, holder, input, first, started) => {}
                            _ = stopped => {}
                        }
                    });
                });
                let _stop = stop;
                has_started.recv().unwrap();
                measure()
            })
        };
        let [alone, beside] = interleave(options.scaled(5), |side| match side {
            0 => measure(),
            _ => {
                let times = beside();
                // A check that has begun runs to its end.
                std::thread::sleep(Duration::from_millis(500));
                times
            }
        });
        let path = format!("p99 beside {}", input.map_or("requests that never end", |input| input.name));
        let [alone, beside] = [alone, beside].map(|it| it.each(0.99));
        Row::new(&path, Unit::Seconds, &beside).against("alone", &alone).print(Target::Times(0.5));
    }
    let peak = Samples::from((memory::peak_mib(shared.agent.child()) << 20) as f64);
    let path = "The middleware's peak memory under all of these";
    Row::new(path, Unit::Bytes, &peak).print(Target::Under(f64::from(384 << 20)));
}

/// Tells `started` at each answer. Without an input, its requests never end.
async fn flood(
    hostile: &Supervisor,
    holder: &Holder,
    input: Option<&Input>,
    first: usize,
    started: mpsc::Sender<()>,
) {
    let serial = Cell::new(first);
    let make = || {
        let serial = serial.replace(serial.get() + 1);
        hostile.evaluation(input.map_or_else(|| vec![b' '; 256 << 10], |input| (input.make)(holder, serial)))
    };
    // Made meanwhile, fresh ones would compete with the neighbour's client, which is not the middleware's doing.
    let (start, is_fresh) = (Instant::now(), input.is_some_and(|input| input.is_fresh));
    let made = std::iter::from_fn(|| (is_fresh && start.elapsed() < MAKING).then(make));
    let (made, repeated) = (RefCell::new(made.collect::<Vec<_>>()), make());
    let next = || if is_fresh { made.borrow_mut().pop().unwrap_or_else(make) } else { repeated.clone() };
    let caller = |_| async {
        loop {
            match input {
                // Past the time for its turn, a request gets an error and no answer.
                Some(_) => drop(hostile.ask(next()).await),
                None => drop(tokio::join!(hostile.stall(repeated.clone()), async { started.send(()) })),
            }
            let _ = started.send(());
        }
    };
    join_all((0..CALLERS).map(caller)).await;
}
