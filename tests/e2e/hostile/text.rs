//! Escape sequences and markup, from where a sandbox can put them to where an operator looks.

use std::process::Command;

use serde_json::json;
use tenuo_tests::hostile::{Holder, TEXT};
use tenuo_tests::{Lab, Probe, Run, Shared, Workload, eventually, tools};

use super::{assert_inert, runtime};

#[test]
fn names_arguments_and_ids_stay_text_in_every_output() {
    let lab = Lab::new();
    let sandbox = Workload::with_veth();
    sandbox.fence(&lab, "box", "");
    // As root it makes the proof open, so the proof, the status and a finding all name it.
    let program = lab.path(TEXT);
    tools::copy_program(tools::probe(), &program);
    let mut probe = sandbox.netns.visit(|| Probe::start(&mut Command::new(&program))).unwrap();
    sandbox.cgroup.add(probe.pid()).unwrap();
    assert_eq!(probe.tries("udp-connect 10.200.0.1:53"), "ECONNREFUSED");

    let shared = Shared::start(&lab, &["box"]);
    let holder = Holder::new(&shared.issuer);
    runtime().block_on(async {
        let supervisor = shared.supervisor("box");
        let mut misdirected = supervisor.evaluation(holder.altered("/id", TEXT.into()));
        let (context, target) = misdirected.context.as_mut().zip(misdirected.target.as_mut()).unwrap();
        [context.request_id, target.host, target.path] = [TEXT; 3].map(String::from);
        let bodies = [
            holder.plain("\u{202e}<script>"),
            holder.altered("/id", TEXT.into()),
            holder.altered("/method", "\u{202e}<script>".into()),
            holder.altered("/params/arguments", json!({ TEXT: TEXT })),
        ];
        for request in bodies.map(|body| supervisor.evaluation(body)).into_iter().chain([misdirected]) {
            assert_inert("an answer", &supervisor.ask(request).await.unwrap().1);
        }
    });
    shared.agent.await_row("box", "kernel", "open");
    eventually("the last decision's event", || {
        lab.agent("events").run().stdout.contains("tenuo_destination_denied").then_some(())
    });

    for command in ["events", "status", "prove box", "receipts export"] {
        for format in ["text", "json"] {
            let ran = lab.agent(&format!("{command} --format {format}")).run();
            assert_inert(command, &ran.to_string());
            assert!(ran.stdout.contains("202e"), "{command} does not show it at all: {ran}");
        }
    }
    let events = lab.agent("events --format json").run().ok().json_lines();
    assert!(
        events.iter().any(|event| event["actor"]["process"]["file"]["path"] == program.to_str().unwrap())
    );
    lab.agent("report --out page.html").run().ok();
    let page = std::fs::read_to_string(lab.path("page.html")).unwrap();
    assert_inert("the report", &page);
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script"), "{page}");
    eventually("the log to name the process", || {
        shared.agent.process.output().contains("202e").then_some(())
    });
    assert_inert("the log", &shared.agent.process.output());
}
