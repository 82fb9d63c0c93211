use serde_json::Value;

use crate::{Background, Lab, Run, eventually};

/// A running `tenuo-agent run`. Dropping it kills it, as `kill -9` does.
pub struct Agent<'a> {
    lab: &'a Lab,
    pub process: Background,
}

impl<'a> Agent<'a> {
    /// Starts it with `config` as `agent.toml`. It looks for no container engine.
    pub fn start(lab: &'a Lab, config: &str) -> Self {
        Self::configure(lab, config);
        let mut process = lab.agent("run --config agent.toml").start();
        process.wait_for("the agent is ready");
        Self { lab, process }
    }

    pub fn configure(lab: &Lab, config: &str) {
        lab.write("agent.toml", format!("{config}\n[discovery]\ndocker = []\npodman = []\n"));
    }

    pub fn status(&self) -> Value {
        self.lab.agent("status --format json").run().ok().json()
    }

    /// Waits until a sandbox's line of the status has `value` at `key`, and gives the line.
    #[track_caller]
    pub fn await_row(&self, id: &str, key: &str, value: impl Into<Value>) -> Value {
        let value = value.into();
        eventually(&format!("{key} of {id} to be {value}"), || {
            self.status()["sandboxes"]
                .as_array()?
                .iter()
                .find(|row| row["id"] == id && row[key] == value)
                .cloned()
        })
    }

    /// The titles of the findings with this code.
    pub fn findings(&self, code: &str) -> Vec<String> {
        let events = self.lab.agent("events --format json").run().ok().json_lines();
        let found = events.iter().filter(|event| event["status_detail"] == code);
        found.filter_map(|event| Some(event["finding_info"]["title"].as_str()?.into())).collect()
    }

    /// Waits for a finding with this code whose title holds `text`.
    #[track_caller]
    pub fn await_finding(&self, code: &str, text: &str) -> String {
        eventually(&format!("{code}: {text}"), || {
            self.findings(code).into_iter().find(|title| title.contains(text))
        })
    }

    /// The pid of the confined middleware.
    pub fn child(&self) -> u32 {
        eventually("the middleware's process", || self.process.child())
    }
}
