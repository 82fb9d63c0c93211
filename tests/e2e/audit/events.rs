//! Selecting and following our own events, and reading very many.

use std::process::Stdio;

use tenuo_agent::audit::{Event, Severity};
use tenuo_tests::{Lab, Run};

use super::{attempt, finding, log};

fn ports(lab: &Lab, flags: &str) -> Vec<u64> {
    let events = lab.agent(&format!("events --format json {flags}")).run().ok().json_lines();
    events.iter().filter_map(|event| event["dst_endpoint"]["port"].as_u64()).collect()
}

#[test]
fn since_and_sandbox_select_and_a_merged_event_counts_until_its_end() {
    let lab = Lab::new();
    assert_eq!(lab.agent("events").run().ok().stdout, "");
    let ago = |hours: i64, event: Event| Event { time: event.time - hours * 3_600_000, ..event };
    let lasting = Event { end_time: Some(attempt("a", 0).time), count: Some(2), ..ago(30, attempt("b", 2)) };
    let events = [ago(72, attempt("a", 1)), lasting, ago(3, attempt("a", 3)), attempt("b", 4)];
    log(&lab).append_all(&events).unwrap();
    log(&lab).append(finding(None, Severity::High, "About the host")).unwrap();
    assert_eq!(ports(&lab, ""), [1, 2, 3, 4]);
    assert_eq!(ports(&lab, "--since 1h"), [2, 4]);
    assert_eq!(ports(&lab, "--since 2d --sandbox a"), [3]);
    assert_eq!(ports(&lab, "--since 9999999years"), [1, 2, 3, 4]);
    lab.agent("events --since soon").run().expect_status(2);
    let text = lab.agent("events --since 1h").run().ok().stdout;
    assert!(text.contains(r#" OCSF FINDING:CREATE [HIGH] "About the host""#), "{text}");
    assert!(
        text.contains(" OCSF NET:OPEN [MED] DENIED /usr/bin/curl(7) -> 192.0.2.1:4 [policy:- engine:ebpf]"),
        "{text}"
    );
}

#[test]
fn follow_starts_before_the_log_and_goes_on_across_rotation() {
    let lab = Lab::new();
    let log = log(&lab).with_budget(1 << 20);
    let mut follower = lab.agent("events --follow").start();
    for round in 0..5 {
        (round * 400..(round + 1) * 400).for_each(|port| log.append(attempt("box", port)).unwrap());
        follower.wait_for(&format!("192.0.2.1:{} ", round * 400 + 399));
    }
    let port = |line: &str| line.split_once("192.0.2.1:")?.1.split(' ').next()?.parse().ok();
    assert_eq!(Vec::from_iter(follower.output().lines().map(port)), Vec::from_iter((0..2000u16).map(Some)));
    assert!(ports(&lab, "").len() < 2000, "the control: old files went");
}

#[test]
#[ignore = "writes and reads a million events"]
fn a_million_events_take_no_more_memory_than_a_few_and_show_progress() {
    let lab = Lab::new();
    let dir = lab.state_dir().join("events");
    let fill = |each: u32| {
        for sandbox in 0..20 {
            let line = serde_json::to_string(&attempt(&format!("box-{sandbox}"), 65535)).unwrap() + "\n";
            let lines: String =
                (0..each).map(|port| line.replace(":65535}", &format!(":{port}}}"))).collect();
            lab.write(dir.join(format!("box-{sandbox}.jsonl")).to_str().unwrap(), lines);
        }
    };
    // Gives the peak memory in KiB, and what a terminal was shown.
    let measure = |arguments: &str| {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let mut child = lab.agent(arguments).stdout(Stdio::null()).stderr(terminal.slave).spawn().unwrap();
        let (process, mut peak) = (procfs::process::Process::new(child.id().cast_signed()).unwrap(), 0);
        let shown = std::thread::spawn(move || {
            let mut shown = Vec::new();
            // It ends with an error, when the other side closes.
            let _ = std::io::copy(&mut std::fs::File::from(terminal.master), &mut shown);
            String::from_utf8(shown).unwrap()
        });
        while child.try_wait().unwrap().is_none() {
            peak = peak.max(process.status().ok().and_then(|status| status.rssanon).unwrap_or(0));
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        assert!(child.wait().unwrap().success());
        (peak, shown.join().unwrap())
    };
    let commands = ["events --format json", "report --out page.html"];
    fill(1000);
    let few = commands.map(|command| measure(command).0);
    fill(50_000);
    for (command, few) in commands.into_iter().zip(few) {
        let (many, shown) = measure(command);
        assert!(few > 0 && many < few + 4096, "{command}: {few} KiB, then {many} KiB");
        assert!(shown.ends_with("\r1000000 events read\r\x1b[K"), "{shown:?}");
    }
    assert!(std::fs::read_to_string(lab.path("page.html")).unwrap().contains("1,000,000"));
}
