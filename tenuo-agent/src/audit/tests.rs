use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::budget::{BURST, Budget, DETAILED, INTERVAL};
use super::openshell::{Parsed, parse};
use super::*;

const BUDGET: u64 = 256 * 1024;

fn attempt(sandbox: &str, port: u16) -> Event {
    let event = Event::new(Some(&sandbox.parse().unwrap()), Activity::Network, Outcome::Denied, "proxy");
    event.to("192.0.2.1", Some(port)).because("policy_denied")
}

fn read(reader: &mut Reader) -> Vec<Event> {
    let mut events = Vec::new();
    reader
        .read(|line| {
            events.push(line.event);
            true
        })
        .unwrap();
    events
}

fn read_all(log: &Log) -> Vec<Event> {
    read(&mut Reader::new(log.clone(), Filter::default()))
}

fn ports(events: &[Event]) -> Vec<u16> {
    events.iter().map(|event| event.dst_endpoint.as_ref().unwrap().port.unwrap()).collect()
}

fn stored_bytes(log: &Log) -> u64 {
    log.snapshot().unwrap().values().flatten().map(|segment| segment.size).sum()
}

fn append_text(path: &Path, text: &str) {
    fs::OpenOptions::new().append(true).create(true).open(path).unwrap().write_all(text.as_bytes()).unwrap();
}

#[test]
fn a_flood_stays_within_the_budget_and_pushes_out_only_its_own_oldest_events() {
    let dir = tempfile::tempdir().unwrap();
    let log = Log::open(dir.path()).with_budget(BUDGET);
    log.append(attempt("quiet", 1)).unwrap();
    for port in 0..1500 {
        log.append(attempt("loud", port)).unwrap();
        assert!(stored_bytes(&log) <= BUDGET);
    }
    assert!(stored_bytes(&log) > BUDGET * 9 / 10);
    let (quiet, loud): (Vec<_>, Vec<_>) =
        read_all(&log).into_iter().partition(|event| event.sandbox() == Some("quiet"));
    assert_eq!(ports(&quiet), [1]);
    assert_eq!(ports(&loud), Vec::from_iter(1500 - loud.len() as u16..1500));
}

#[test]
fn many_small_writers_together_stay_within_the_budget() {
    let dir = tempfile::tempdir().unwrap();
    for index in 0..900 {
        let log = Log::open(dir.path()).with_budget(BUDGET);
        log.append(attempt(&format!("box-{}", index % 90), index)).unwrap();
        assert!(stored_bytes(&log) <= BUDGET);
    }
}

#[test]
fn every_writer_goes_by_the_budget_that_was_last_set() {
    let dir = tempfile::tempdir().unwrap();
    let (other, old) = (Log::open(dir.path()), dir.path().join("events/old@1.jsonl"));
    let write_past_a_check = |name: &str| {
        other.append_all(&Vec::from_iter((0..300).map(|n| attempt(&format!("{name}-{n}"), 1)))).unwrap();
    };
    other.append(attempt("box", 1)).unwrap();
    fs::File::create(&old).unwrap().set_len(2 * Log::DEFAULT_BUDGET).unwrap();
    Log::open(dir.path()).with_budget(3 * Log::DEFAULT_BUDGET);
    write_past_a_check("a");
    assert!(old.exists());
    Log::open(dir.path()).with_budget(Log::DEFAULT_BUDGET);
    write_past_a_check("b");
    assert!(!old.exists());
}

#[test]
fn past_the_number_of_files_the_oldest_go() {
    let dir = tempfile::tempdir().unwrap();
    let log = Log::open(dir.path());
    log.append(attempt("oldest", 1)).unwrap();
    let oldest = log.dir().join("oldest.jsonl");
    fs::File::open(&oldest).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let files = || fs::read_dir(log.dir()).unwrap().count() as u64 - 1;
    let earlier = log.dir().join("earlier.jsonl");
    append_text(&earlier, "\n");
    (0..log::MAX_FILES - 500)
        .for_each(|n| fs::hard_link(&earlier, log.dir().join(format!("{n}.jsonl"))).unwrap());
    for batch in 0..8 {
        assert!(batch > 2 || oldest.exists());
        (0..100).for_each(|n| log.append(attempt(&format!("box-{batch}-{n}"), 1)).unwrap());
        assert!(files() <= log::MAX_FILES);
    }
    assert!(!oldest.exists() && files() > log::MAX_FILES * 98 / 100);
}

#[test]
fn a_follower_sees_each_event_once_while_files_rotate_and_go() {
    let dir = tempfile::tempdir().unwrap();
    let log = Log::open(dir.path()).with_budget(BUDGET);
    let mut reader = Reader::new(log.clone(), Filter::default());
    let mut next = 0;
    for size in (0..60).chain([200, 1, 200]) {
        let written = Vec::from_iter(next..next + size);
        written.iter().for_each(|&port| log.append(attempt("box", port)).unwrap());
        assert_eq!(ports(&read(&mut reader)), written);
        next += size;
    }
    assert!(read_all(&log).len() < usize::from(next), "the control: old files went");
}

#[test]
fn a_reader_keeps_up_with_a_writer_that_rotates_under_it() {
    let dir = tempfile::tempdir().unwrap();
    let log = Log::open(dir.path()).with_budget(4 << 20);
    let (mut reader, mut seen) = (Reader::new(log.clone(), Filter::default()), Vec::new());
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (0..2000).for_each(|port| log.append(attempt("box", port)).unwrap()));
        while !writer.is_finished() {
            seen.extend(read(&mut reader));
        }
    });
    seen.extend(read(&mut reader));
    assert_eq!(ports(&seen), Vec::from_iter(0..2000));
}

#[test]
fn a_torn_line_costs_only_itself_and_one_being_written_is_waited_for() {
    let dir = tempfile::tempdir().unwrap();
    let (log, file) = (Log::open(dir.path()), dir.path().join("events/box.jsonl"));
    let mut reader = Reader::new(log.clone(), Filter::default());
    let line = serde_json::to_string(&attempt("box", 2)).unwrap() + "\n";
    log.append(attempt("box", 1)).unwrap();
    append_text(&file, &line[..100]);
    assert_eq!((ports(&read(&mut reader)), reader.damaged()), (vec![1], 0));
    append_text(&file, &line[100..]);
    append_text(&file, &"\0".repeat(3 * lines::MAX_LINE));
    log.append(attempt("box", 3)).unwrap();
    append_text(&file, &line[..100]);
    log.append(attempt("box", 4)).unwrap();
    assert_eq!((ports(&read(&mut reader)), reader.damaged()), (vec![2, 3, 4], 2));
}

#[test]
fn more_sandboxes_than_open_files_are_merged_by_time() {
    let dir = tempfile::tempdir().unwrap();
    let log = Log::open(dir.path());
    let at = |index: u16| Event { time: index.into(), ..attempt(&format!("box-{}", index % 1100), index) };
    log.append_all(&Vec::from_iter((0..3300).map(at))).unwrap();
    let (mut seen, mut most_open) = (Vec::new(), 0);
    let is_ours = |fd: &fs::DirEntry| fs::read_link(fd.path()).is_ok_and(|path| path.starts_with(dir.path()));
    let each = |line: Line| {
        seen.push(line.event);
        if seen.len() == 2000 {
            most_open = fs::read_dir("/proc/self/fd").unwrap().flatten().filter(is_ours).count();
        }
        true
    };
    Reader::new(log, Filter::default()).read(each).unwrap();
    assert_eq!(ports(&seen), Vec::from_iter(0..3300));
    assert!((1..512).contains(&most_open), "{most_open}");
}

#[test]
fn the_writer_merges_a_flood_into_exact_counts() {
    let dir = tempfile::tempdir().unwrap();
    let log = Log::open(dir.path());
    let writer = Writer::start(log.clone()).unwrap();
    for index in 0..10_000u16 {
        writer.send(
            attempt("loud", index % 3)
                .with("request_id", &index.to_string())
                .with("receipt", &index.to_string()),
        );
    }
    writer.send(attempt("quiet", 9).with("request_id", "one"));
    drop(writer);
    let (quiet, loud): (Vec<_>, Vec<_>) =
        read_all(&log).into_iter().partition(|event| event.sandbox() == Some("quiet"));
    assert_eq!(quiet[0].fact("request_id"), Some("one"));
    assert_eq!(loud.iter().map(Event::occurrences).sum::<u64>(), 10_000);
    assert!(loud.iter().all(|event| event.dst_endpoint.is_some()));
    assert!(loud.len() < 5000, "{} lines", loud.len());
    assert!(loud.iter().all(|event| (event.occurrences() > 1) == event.fact("request_id").is_none()));
}

#[test]
fn a_flood_of_allowed_calls_takes_nothing_from_a_denial() {
    let (mut budget, now) = (Budget::default(), Instant::now());
    let allowed = || Event::new(Some(&"box".parse().unwrap()), Activity::Network, Outcome::Allowed, "proxy");
    assert_eq!((0..2 * BURST).filter_map(|_| budget.admit(allowed(), now)).count(), BURST as usize);
    assert!(budget.admit(attempt("box", 1), now).is_some());
    assert_eq!((0..9).filter_map(|_| budget.admit(allowed(), now + 2 * INTERVAL)).count(), 2);
    assert_eq!(budget.flush(now + Duration::from_secs(3600))[0].count, Some(u64::from(BURST) + 7));
    assert!(budget.is_idle());
}

#[test]
fn only_a_line_that_openshell_marked_is_an_event() {
    let json = r#"{"class_uid":4001,"time":5,"container":{"uid":"a"},"dst_endpoint":{"ip":"no address"}}"#;
    let stderr = format!("2026-10-26T21:00:00.000Z OCSF-JSON {json}");
    for line in [
        format!("\u{feff} {json}\r"),
        format!("2026-10-26T21:00:00Z INFO OCSF-JSON {json}"),
        format!("2026-10-26T21:00:01.5Z stderr F {stderr}"),
        serde_json::json!({"log": format!("{stderr}\n"), "stream": "stderr"}).to_string(),
    ] {
        let Parsed::Event(found) = parse(&line) else { panic!("{line}") };
        assert!(found.event.is_imported() && found.json.contains(r#""device":{"container":{"uid":"a"}}"#));
        assert_eq!(found.event.destination().unwrap(), "no address");
    }
    for quoted in ["2026-10-26T21:00:00Z OCSF HTTP:GET [MED] DENIED GET http://a/", "WARN bad request:"] {
        assert!(matches!(parse(&format!("{quoted} OCSF-JSON {json}")), Parsed::Other));
    }
    assert!(matches!(parse(&format!("2026-10-26T21:00:00Z OCSF NET:OPEN {stderr}")), Parsed::Other));
    for broken in [
        &stderr[..60],
        r#"{"class_uid":4001}"#,
        r#"{"class_uid":1,"time":5,"metadata":7}"#,
        &"{\"a\":".repeat(9999),
    ] {
        assert!(matches!(parse(broken), Parsed::Damaged), "{broken}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 16, ..Default::default() })]

    #[test]
    fn the_budget_bounds_lines_and_keeps_each_reasons_count(
        flood in prop::collection::vec((0..2usize, 0..60u16, 0..2usize, 1..4u64), 0..400),
    ) {
        let (mut budget, now) = (Budget::default(), Instant::now());
        let (sandboxes, reasons) = (["a", "b"], ["x", "y"]);
        for template in sandboxes.map(|id| attempt(id, 0)) {
            (0..BURST).for_each(|_| assert!(budget.admit(template.clone(), now).is_some()));
        }
        let make = |&(id, port, reason, count): &(usize, u16, usize, u64)| {
            Event { count: Some(count), ..attempt(sandboxes[id], port).because(reasons[reason]) }
        };
        let sent: Vec<_> = flood.iter().map(make).collect();
        prop_assert!(sent.iter().all(|event| budget.admit(event.clone(), now).is_none()));
        let written = budget.flush(now);
        let sums = |events: &[Event]| {
            let mut sums = BTreeMap::<_, u64>::new();
            for event in events {
                *sums.entry((event.sandbox().map(str::to_owned), event.status_detail.clone())).or_default() += event.occurrences();
            }
            sums
        };
        prop_assert_eq!(sums(&written), sums(&sent));
        prop_assert!(written.len() <= sandboxes.len() * (DETAILED + reasons.len()));
    }

    #[test]
    fn a_reports_totals_are_exact_and_no_flood_hides_another_sandbox(
        flood in prop::collection::vec((any::<u16>(), 0..4_000_000_000_000i64, 1..1000u64), 0..600),
    ) {
        let mut report = Report::default();
        report.add(&attempt("quiet", 1).to("needle.example", None));
        for &(port, time, count) in &flood {
            report.add(&Event { time, count: Some(count), ..attempt("loud", port) });
        }
        prop_assert_eq!(report.totals.denied, 1 + flood.iter().map(|(.., count)| count).sum::<u64>());
        let page = report.html(&Filter::default(), 0);
        prop_assert!(page.contains("needle.example") && page.len() < 100_000);
    }
}
