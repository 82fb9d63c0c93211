//! A log, read as OpenShell's and as our own. Its events must stay text, and read the same once exported.

use std::fs;
use std::path::Path;

use serde_json::json;
use tenuo_agent::audit::{Filter, Import, Line, Log, Reader, Report};

use super::{Check, Target, assert_printable, repo_text};

pub const TARGET: Target = Target {
    name: "events",
    words: r#"OCSF-JSON INFO "log": "class_uid":4002, "count": "end_time": "ip": "domain": "container": "device":
        "finding_info":{"title":"a"}, "unmapped":{"tool":"a"}, "log_provider":null, "action_id":2, "time":
        18446744073709551615 -9223372036854775808 8210266876799999 \u001b \n \u202e <fuzz> null"#,
    seeds,
    start,
};

fn seeds() -> Vec<Vec<u8>> {
    let log = repo_text("tests/fixtures/openshell-0.0/openshell-ocsf.2027-01-02.log");
    let small = r#"{"class_uid":4001,"time":5,"action_id":2,"dst_endpoint":{"ip":"<fuzz>","port":1}}"#;
    let own = [
        format!("2027-01-02T10:00:00Z INFO OCSF-JSON {small}\r\n{}", small.replace(":5", ":9000000000")),
        json!({"log": format!("OCSF-JSON {small}\n")}).to_string(),
        r#"{"class_uid":2004,"time":5,"finding_info":{"title":"<fuzz>"},"remediation":{"desc":"a"}}"#.into(),
        format!("OCSF HTTP:GET /OCSF-JSON {small}"),
    ];
    log.lines().map(String::from).chain(own).map(Vec::from).collect()
}

fn start() -> Check {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("events")).unwrap();
    Box::new(move |input| {
        let file = dir.path().join("events/box.jsonl");
        let imported = import(&file, input);
        let own = all(Reader::new(Log::open(dir.path()), Filter::default()));
        let mut report = Report::default();
        for Line { event, .. } in imported.iter().chain(&own) {
            assert_printable(event.to_string().replace('\n', "\0"));
            report.add(event);
        }
        if !imported.is_empty() || !own.is_empty() {
            assert!(!report.html(&Filter::default(), 0).contains("<fuzz"));
        }
        for Line { event, json } in &imported {
            assert!(event.is_imported() && !json.contains('\n'));
            assert_eq!(import(&file, json.as_bytes())[0].event, *event);
        }
        !imported.is_empty()
    })
}

fn import(file: &Path, bytes: &[u8]) -> Vec<Line> {
    fs::write(file, bytes).unwrap();
    let reader = Reader::new(Log::open(&file.with_extension("none")), Filter::default());
    all(reader.with_import(Import::open(vec![file.into()], false).unwrap()))
}

/// Nothing, for a file that is refused as compressed.
fn all(mut reader: Reader) -> Vec<Line> {
    let mut lines = Vec::new();
    let _ = reader.read(|line| {
        lines.push(line);
        true
    });
    lines
}
