//! The commands that read whole logs, on a long log and on a tenth of it.

use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use tenuo::receipt::ReceiptPayload;
use tenuo::wire::{WarrantStack, encode_stack};
use tenuo_agent::audit::{Activity, Event, Log, Outcome};
use tenuo_agent::clock::unix_now;
use tenuo_agent::receipts::{self, Label, Receipts};
use tenuo_tests::Lab;

use crate::Options;
use crate::calls::{self, Issuer, Kind};
use crate::samples::{Samples, turns};
use crate::table::{Row, Target, Unit};

pub fn long_logs(lab: &Lab, options: &Options) {
    let counts = [options.scaled(1_000_000), options.scaled(100_000)];
    counts.iter().for_each(|&count| write(lab, count));
    nix::unistd::sync();
    let against = format!("{} entries", counts[1]);
    for (name, arguments) in
        [("receipts verify", ""), ("events", "--format json"), ("report", "--out report.html")]
    {
        let mut sides: [Readings; 2] = Default::default();
        for side in turns(3, 2) {
            sides[side].take(lab, counts[side], &format!("{name} {arguments}"));
        }
        let [long, short] = &sides;
        let path = format!("`{name}` on {} entries, per entry", counts[0]);
        Row::new(&path, Unit::Seconds, &long.per_entry)
            .against(&against, &short.per_entry)
            .print(Target::Flat);
        Row::new("The same, peak memory", Unit::Bytes, &long.peak_bytes)
            .against(&against, &short.peak_bytes)
            .print(Target::Flat);
        if name == "receipts verify" {
            Row::new("The same, share of all cores", Unit::Share, &long.share_of_cores)
                .print(Target::Over(0.8));
        }
    }
}

/// Makes a state folder, named by `count`, with that many receipts and events.
fn write(lab: &Lab, count: usize) {
    let (dir, issuer) = (lab.path(&count.to_string()), Issuer::generate());
    let chain = encode_stack(&WarrantStack(issuer.holder(Kind::Plain, 1).chain)).unwrap();
    let receipts = Receipts::open(&receipts::default_log(&dir), &issuer.root, false).unwrap();
    let events = Log::open(&dir).with_budget(u64::MAX);
    for batch in 0..count / 1000 {
        let entry = |number: usize| {
            let (sandbox, tool) = (calls::sandbox_id(number % 200), format!("tool_{}", number % 23));
            let mut label = Label::default();
            label.push(Label::SANDBOX, &sandbox);
            let (action, id) = (format!("tool:{tool}"), number.to_string());
            receipts
                .write(ReceiptPayload::allow(chain.clone(), action, unix_now(), id, [7; 64]), label)
                .unwrap();
            let activity = Activity::Http { method: "POST", scheme: "mcp", path: calls::PATH };
            let outcome = if number.is_multiple_of(7) { Outcome::Denied } else { Outcome::Allowed };
            let event = Event::new(Some(&sandbox.parse().unwrap()), activity, outcome, "warrant");
            event.to(calls::HOST, Some(443)).with("tool", &tool)
        };
        events.append_all(&(batch * 1000..(batch + 1) * 1000).map(entry).collect::<Vec<_>>()).unwrap();
    }
    receipts.checkpoint(unix_now()).unwrap();
}

#[derive(Default)]
struct Readings {
    per_entry: Samples,
    peak_bytes: Samples,
    share_of_cores: Samples,
}

impl Readings {
    fn take(&mut self, lab: &Lab, count: usize, arguments: &str) {
        let cpu = || {
            let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
            (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6
        };
        let mut command = lab.agent(arguments);
        command
            .env("TENUO_STATE_DIR", lab.path(&count.to_string()))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let (before, start, mut peak_kib) = (cpu(), Instant::now(), 0);
        let mut child = command.spawn().unwrap();
        let process = procfs::process::Process::new(child.id().cast_signed()).unwrap();
        // The peak that `wait` reports would include ours, from before the exec.
        while child.try_wait().unwrap().is_none() {
            peak_kib = process.status().ok().and_then(|status| status.vmhwm).unwrap_or(peak_kib);
            std::thread::sleep(Duration::from_millis(5));
        }
        let took = start.elapsed().as_secs_f64();
        assert!(child.wait().unwrap().success(), "{command:?} failed");
        self.per_entry.push(vec![took / count as f64]);
        self.peak_bytes.push(vec![(peak_kib << 10) as f64]);
        let cores = std::thread::available_parallelism().unwrap().get() as f64;
        self.share_of_cores.push(vec![(cpu() - before) / took / cores]);
    }
}
