//! Each kind of event that we write passes the official OCSF schema.

use std::collections::BTreeSet;

use tenuo_agent::audit::{self, Activity, Event, Outcome, Severity, Writer};
use tenuo_agent::authority::{self, Decision, Denial};
use tenuo_ebpf::frame::{self as build, SYN};
use tenuo_tests::{Lab, Run, Workload};

use super::{attempt, check_schema, checker, finding, log};
use crate::fence::{events, frame, stray_frame};

#[test]
fn what_the_kernel_counts_for_each_reason() {
    let lab = Lab::new();
    let mut sandbox = Workload::with_veth();
    let (own, proxy) = (([10, 200, 0, 2], 9).into(), ([10, 200, 0, 1], 3128).into());
    let changed = |first: u8| {
        let mut bytes = build::tcp(own, proxy, SYN);
        bytes[14] = first;
        frame("eth0", &bytes)
    };
    let probes = [
        "tcp [fd00::1]:80".into(),
        "raw 47 10.200.0.1:0".into(),
        frame("eth0", &build::tcp(([10, 200, 0, 9], 9).into(), proxy, SYN)),
        frame("eth0", &build::fragment(build::tcp(own, proxy, SYN), 1)),
        frame("eth0", &build::tagged(&build::tcp(own, proxy, SYN))),
        frame("eth0", &build::arp_request([10, 200, 0, 2].into(), [10, 200, 0, 7].into())),
        changed(0x46),
        changed(0),
        stray_frame("eth0"),
        stray_frame("eth1"),
    ];
    sandbox.link("host1", "eth1", "10.9.0");
    for mode in ["audit", "enforce"] {
        sandbox.fence(&lab, "box", &format!("--mode {mode}"));
        probes.iter().for_each(|command| drop(sandbox.probe.tries(command)));
        events(&lab);
    }
    sandbox.probe.does("flood 2200 1100 10.200.0.1:1");
    let reasons: BTreeSet<_> = events(&lab).iter().map(|event| event["status_detail"].to_string()).collect();
    assert_eq!(reasons.len(), (0..=u8::MAX).filter_map(tenuo_ebpf::Reason::from_code).count(), "{reasons:?}");
    assert!(check_schema(&lab) > 2 * probes.len());
}

#[test]
fn requests_and_findings_alone_merged_and_without_details() {
    let lab = Lab::new();
    let id = "box".parse().unwrap();
    let request = |method, outcome, path: &str| {
        let event =
            Event::new(Some(&id), Activity::Http { method, scheme: "https", path }, outcome, "warrant");
        event
            .to("mcp.example", Some(443))
            .under("mcp")
            .with("tool", "read")
            .because("code")
            .with_message("why")
    };
    let mut kinds = vec![Event::new(None, Activity::Network, Outcome::Denied, "proxy"), attempt("box", 1)];
    for outcome in [Outcome::Allowed, Outcome::Denied, Outcome::Audited] {
        kinds.extend(["GET", "POST", "PATCH", "PROPFIND", ""].map(|method| request(method, outcome, "/")));
        kinds.push(
            Event::new(Some(&id), Activity::Network, outcome, "proxy").to("[fd00::1]", None).by(1, None, ""),
        );
    }
    for severity in [Severity::Informational, Severity::Medium, Severity::High] {
        kinds.extend([None, Some("box")].map(|sandbox| finding(sandbox, severity, "Look")));
    }
    for outcome in [authority::Outcome::Allowed, authority::Outcome::Denied(Denial::invalid("why"))] {
        kinds.push(audit::decided(&Decision {
            time: 1,
            sandbox: Some(id.clone()),
            host: "mcp.example".into(),
            port: 443,
            path: "/mcp".into(),
            http_method: "POST".into(),
            method: Some("tools/call".into()),
            tool: Some("read".into()),
            warrant_id: Some("tnu_wrt_1".into()),
            request_id: "1".into(),
            rpc_id: None,
            outcome,
            passage: authority::gate::Passage::Proven([1; 32]),
            receipt: Some([2; 32]),
            elapsed: Default::default(),
        }));
    }
    log(&lab).append_all(&kinds).unwrap();
    assert_eq!(check_schema(&lab), kinds.len());

    let writer = Writer::start(log(&lab)).unwrap();
    for index in 0..3000 {
        let name = (index % 40).to_string();
        writer.send(request("POST", Outcome::Denied, &name));
        writer.send(attempt("box", index % 40));
        writer.send(finding(Some("box"), Severity::Medium, &name));
    }
    drop(writer);
    let merged: Vec<_> = events(&lab).into_iter().filter(|event| event["count"].is_u64()).collect();
    let shapes: BTreeSet<_> = merged
        .iter()
        .map(|event| (event["class_uid"].as_u64(), event["unmapped"]["details"].is_null()))
        .collect();
    assert_eq!(shapes.len(), 6, "{shapes:?}");
    let lines: String = merged.iter().map(|event| format!("{event}\n")).collect();
    checker(&lab).arg(lab.write("merged.jsonl", lines)).run().ok();
}

#[test]
fn the_schema_forbids_a_container_at_the_top() {
    let lab = Lab::new();
    let mut event = attempt("box", 1);
    event.container = event.device.clone().unwrap().container;
    let file = lab.write("event.jsonl", serde_json::to_string(&event).unwrap() + "\n");
    let ran = checker(&lab).arg(file).run().expect_status(1);
    assert!(ran.stderr.contains("'container' was unexpected"), "{ran}");
}
