//! Discovery on a real Docker engine and real Podman, with containers laid out as OpenShell's are.

mod holding;
mod layouts;
mod restarts;

use serde_json::Value;
use tenuo_tests::{Background, Engine, Lab, Run, eventually};

use crate::fence::listed;

/// Makes a test for each engine from each function that takes a `Brand`.
macro_rules! on_each_engine {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            #[ignore = "needs Docker"]
            fn docker() {
                super::$test(tenuo_tests::Brand::Docker);
            }

            #[test]
            #[ignore = "needs Podman"]
            fn podman() {
                super::$test(tenuo_tests::Brand::Podman);
            }
        }
    )*};
}
use on_each_engine;

/// The labels that OpenShell's driver for this engine gives every container of a sandbox.
fn labels(engine: &Engine, id: &str) -> String {
    let managed = match engine.brand {
        tenuo_tests::Brand::Docker => "openshell.ai/managed-by=openshell",
        tenuo_tests::Brand::Podman => "openshell.managed=true",
    };
    format!(
        "--label {managed} --label openshell.ai/sandbox-id={id} --label openshell.ai/sandbox-name=name-of-{id}"
    )
}

/// The flags of a 0.1.x workload, but for its network.
fn workload(engine: &Engine, id: &str) -> String {
    format!("{} --label openshell.ai/isolation-role=sandbox --cap-add NET_RAW", labels(engine, id))
}

/// Makes the network `net`, on which the lab is 10.66.0.1.
fn network(engine: &Engine) {
    engine.network("net", "10.66.0");
}

/// Starts `tenuo-agent run` for this engine alone.
fn start_agent(lab: &Lab, engine: &Engine) -> Background {
    lab.write("agent.toml", engine.discovery());
    lab.agent("run --config agent.toml").start()
}

/// As [`start_agent`], and waits until it has caught up with the engine.
fn watching_agent(lab: &Lab, engine: &Engine) -> Background {
    let agent = start_agent(lab, engine);
    await_runtime(lab, "watching");
    agent
}

fn status(lab: &Lab) -> Value {
    serde_json::from_str(&lab.agent("status --format json").run().stdout).unwrap_or_default()
}

#[track_caller]
fn await_runtime(lab: &Lab, state: &str) {
    eventually(state, || {
        status(lab)["agent"]["runtimes"][0]["state"].to_string().contains(state).then_some(())
    });
}

/// Waits until exactly these sandboxes are fenced, and gives their fences in the same order.
#[track_caller]
fn await_fenced(lab: &Lab, ids: &[&str]) -> Vec<Value> {
    eventually(&format!("the fences of {ids:?}"), || {
        let mut fences = listed(lab);
        fences.sort_by_key(|fence| ids.iter().position(|id| fence["id"] == *id));
        fences.iter().map(|fence| fence["id"].as_str().unwrap()).eq(ids.iter().copied()).then_some(fences)
    })
}

/// Waits for an event about a sandbox with this `status_detail`.
#[track_caller]
pub fn await_event(lab: &Lab, id: &str, detail: &str) -> Value {
    let events = || lab.agent(&format!("events --format json --sandbox {id}")).run().ok().json_lines();
    eventually(detail, || events().into_iter().find(|event| event["status_detail"] == detail))
}
