//! OpenShell's logs beside ours. The fixture is a real supervisor's file.

use std::fs;
use std::io::Write;

use serde_json::{Value, json};
use tenuo_agent::audit::Event;
use tenuo_tests::{Lab, Run, tools};

use super::{attempt, log};

const SANDBOX: &str = "9716b4ed-5d0c-4b7e-8a55-2c1f3e6d7a90";

fn real_log() -> String {
    fs::read_to_string(tools::repo("tests/fixtures/openshell-0.0/openshell-ocsf.2027-01-02.log")).unwrap()
}

/// The fixture's denied connection as 0.1.x writes it, with a uid of its own.
fn current(uid: &str, port: u16) -> String {
    let real = real_log();
    let mut event: Value =
        serde_json::from_str(real.lines().find(|line| line.contains("CONNECT denied")).unwrap()).unwrap();
    (event["metadata"]["uid"], event["dst_endpoint"]["port"]) = (json!(uid), json!(port));
    format!("{event}\n")
}

fn on_stderr(line: &str) -> String {
    format!("2027-01-02T09:15:43.388Z OCSF NET:OPEN [MED] DENIED\n2027-01-02T09:15:43.388Z OCSF-JSON {line}")
}

#[test]
fn a_supervisors_events_join_ours_by_time_and_sandbox_and_are_marked() {
    let lab = Lab::new();
    lab.write("logs/openshell-ocsf.2027-01-02.log", real_log());
    lab.write("logs/openshell.2027-01-02.log", real_log());
    log(&lab)
        .append_all(&[Event { time: 1_798_881_343_390, ..attempt(SANDBOX, 22) }, attempt("other", 1)])
        .unwrap();

    let ran = lab.agent(&format!("events --openshell-log logs --sandbox {SANDBOX}")).run().ok();
    let denied: Vec<_> =
        ran.stdout.lines().filter(|line| line.contains("DENIED")).map(|line| &line[25..]).collect();
    let expected = [
        "[source:openshell] OCSF HTTP:POST [MED] DENIED /usr/bin/curl(91) -> POST http://192.0.2.10:8080/b [policy:docs engine:l7] [reason:FORWARD_L7",
        "[source:openshell] OCSF NET:OPEN [MED] DENIED /usr/bin/curl(92) -> 192.0.2.11:443 [policy:- engine:opa] [reason:endpoint",
        "OCSF NET:OPEN [MED] DENIED /usr/bin/curl(7) -> 192.0.2.1:22",
        "[source:openshell] OCSF HTTP:GET [MED] DENIED",
        "[source:openshell] OCSF HTTP:DELETE [MED] DENIED DELETE http://192.0.2.10:8080/c",
    ];
    assert!(
        denied.len() == 5 && denied.iter().zip(expected).all(|(line, start)| line.starts_with(start)),
        "{ran}"
    );
    assert_eq!(ran.stderr, "");

    let events = lab
        .agent(&format!("events --format json --openshell-log logs --sandbox {SANDBOX}"))
        .run()
        .json_lines();
    assert!(events.iter().all(|event| event["device"]["container"]["uid"] == SANDBOX));
    let theirs: Vec<_> =
        events.iter().filter(|event| event["metadata"]["log_provider"] == "openshell").collect();
    assert_eq!((theirs.len(), events.len()), (real_log().lines().count(), theirs.len() + 1));
    assert_eq!(theirs[4]["actor"]["process"]["parent_process"]["name"], "/usr/bin/dash");

    let totals = lab.agent("report --out r.html --format json --openshell-log logs").run().ok().json();
    assert_eq!(["fenced", "denied", "allowed"].map(|key| totals[key].as_u64().unwrap()), [2, 4, 5]);
}

#[test]
fn an_event_in_both_the_file_and_stderr_is_shown_once() {
    let lab = Lab::new();
    lab.write(
        "file",
        format!("\u{feff}{}{}", current("a", 1), current("b", 2).trim_end()).replace('\n', "\r\n"),
    );
    let stderr = lab.write(
        "stderr",
        [current("b", 2), "{\"torn\n".into(), current("c", 3)].map(|line| on_stderr(&line)).concat(),
    );
    let mut command = lab.agent("events --format json --openshell-log file - --openshell-log ./file");
    let ran = command.stdin(fs::File::open(stderr).unwrap()).run().ok();
    let mut ports: Vec<_> =
        ran.json_lines().iter().map(|event| event["dst_endpoint"]["port"].to_string()).collect();
    ports.sort();
    assert_eq!(ports, ["1", "2", "3"]);
    assert!(ran.stderr.contains("damaged lines were skipped: 1"), "{ran}");
}

#[test]
fn an_imported_event_cannot_pass_for_the_fences() {
    let lab = Lab::new();
    lab.write("forged", serde_json::to_string(&attempt("box", 1)).unwrap());
    assert!(
        lab.agent("events --openshell-log forged").run().ok().stdout.contains("Z [source:openshell] OCSF")
    );
    let totals = lab.agent("report --out r.html --format json --openshell-log forged").run().ok().json();
    assert_eq!((&totals["fenced"], &totals["denied"]), (&json!(0), &json!(1)));
}

#[test]
fn follow_takes_in_new_files_rotated_files_and_a_pipe_that_stays_quiet() {
    let lab = Lab::new();
    lab.write("logs/unrelated", "");
    let single = lab.write("single", current("a", 1) + &current("b", 2));
    nix::unistd::mkfifo(&lab.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let mut pipe = fs::OpenOptions::new().read(true).write(true).open(lab.path("pipe")).unwrap();
    let mut follower = lab.agent("events --follow --openshell-log logs single pipe").start();
    let mut wait_for = |port: usize| {
        assert_eq!(follower.wait_for(&format!("11:{port} [")).output().lines().count(), port);
    };
    wait_for(2);
    fs::write(&single, current("c", 3)).unwrap();
    wait_for(3);
    fs::rename(lab.write("next", current("d", 4)), &single).unwrap();
    wait_for(4);
    lab.write("logs/openshell-ocsf.2027-01-03.jsonl", current("e", 5));
    wait_for(5);
    pipe.write_all(on_stderr(&current("f", 6)).as_bytes()).unwrap();
    wait_for(6);
}

#[test]
fn a_log_that_cannot_be_used_is_explained() {
    let lab = Lab::new();
    lab.write("packed", [0x1f, 0x8b, 8, 0]);
    lab.write("real", real_log());
    fs::create_dir(lab.path("planted")).unwrap();
    std::os::unix::fs::symlink("../real", lab.path("planted/openshell-ocsf.link.log")).unwrap();
    nix::unistd::mkfifo(&lab.path("planted/openshell-ocsf.pipe.log"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    for (path, message) in [("missing", "No such file"), ("packed", "zcat"), ("planted", "ocsf_json_enabled")]
    {
        let ran = lab.agent(&format!("events --openshell-log {path}")).run().expect_status(2);
        assert!(ran.stderr.contains(message) && ran.stderr.contains(path), "{ran}");
    }
    lab.write("rotated/openshell-ocsf.1.log.gz", [0x1f, 0x8b, 8, 0]);
    assert!(
        lab.agent("events --openshell-log rotated").run().expect_status(2).stderr.contains("plain UTF-8")
    );
    lab.write("rotated/openshell-ocsf.2.log", real_log());
    let [alone, beside] =
        ["real", "rotated"].map(|path| lab.agent(&format!("events --openshell-log {path}")).run().ok());
    assert!(
        beside.stdout == alone.stdout && !alone.stdout.is_empty() && beside.stderr.contains("zcat"),
        "{beside}"
    );
    lab.write("shorthand", "2027-01-02T09:15:43.388Z OCSF NET:OPEN [MED] DENIED\n");
    assert!(lab.agent("events --openshell-log shorthand").run().ok().stderr.contains("ocsf_json_enabled"));
    lab.agent("report --out real --openshell-log real").run().expect_status(2);
    assert_eq!(fs::read_to_string(lab.path("real")).unwrap(), real_log());
}
