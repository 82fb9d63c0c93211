//! The embedded sandbox.

mod clients;
mod confinement;
mod hostile;
mod lifecycle;
mod network;
mod parity;
mod reload;
mod requests;
mod shares;
mod warrants;

use std::fs;
use std::ops::Deref;
use std::os::unix::fs::chown;
use std::process::Command;

use nix::mount::{MsFlags, mount};
use serde_json::Value;
use tenuo_agent::middleware::Gateway;
use tenuo_tests::{Background, Lab, Ran, Run, eventually, ip, tools};

const PRIVATE: &str = "10.77.0.10";
/// Counts as public. Like the other, it exists only in the lab.
const PUBLIC: &str = "11.0.0.10";
const NAMES: [&str; 10] = [
    "api.example.com",
    "a.b.example.com",
    "ops.example.com",
    "metrics.example.com",
    "api.github.com",
    "github.com",
    "pypi.org",
    "files.pythonhosted.org",
    "api.anthropic.com",
    "registry.npmjs.org",
];
const NOBODY: u32 = 65534;
const ID: &str = "box";

/// A lab with names for its own addresses, and a folder `work` that a workload can write.
struct Host(Lab);

impl Deref for Host {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.0
    }
}

impl Host {
    fn new() -> Self {
        let lab = Lab::new();
        ip(&format!("address add {PRIVATE}/32 dev lo; address add {PUBLIC}/32 dev lo"));
        let others = format!("{PUBLIC} public.example.com\n127.0.0.1 localhost local.example.com\n");
        let hosts =
            lab.write("hosts", format!("{PRIVATE} uncertified.example.com {}\n{others}", NAMES.join(" ")));
        mount(Some(&hosts), "/etc/hosts", None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
        let tls =
            Gateway::new(&[&NAMES[..], &["public.example.com", PRIVATE, "127.0.0.1"]].concat()).unwrap();
        lab.write("ca.pem", tls.ca_pem());
        lab.write(
            "server.pem",
            [&tls.credentials().certificate_pem[..], &tls.credentials().key_pem].concat(),
        );
        lab.write("policy.yaml", "version: 1");
        fs::create_dir(lab.path("work")).unwrap();
        chown(lab.path("work"), Some(NOBODY), Some(NOBODY)).unwrap();
        Self(lab)
    }

    /// Starts `upstream.py`. It listens on loopback too, so a refusal there is the proxy's.
    fn upstream(&self) -> Background {
        let script = tools::repo("tests/python/exec/upstream.py");
        let mut server =
            self.command("/usr/bin/python3").arg(script).args([PRIVATE, PUBLIC, "127.0.0.1"]).start();
        server.wait_for("listening");
        server
    }

    /// The requests that reached `upstream.py`.
    fn served(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.path("requests.jsonl")).unwrap_or_default();
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn policy(&self, rest: &str) {
        self.write("policy.yaml", format!("version: 1\n{rest}\n"));
    }

    /// A policy of one rule, for every binary below /usr.
    fn allow(&self, endpoints: &str) {
        self.policy(&rule(endpoints));
    }

    /// `exec`, up to its `--`.
    fn exec(&self, flags: &str) -> Command {
        let dir = self.dir().display();
        let mut command = self
            .agent(&format!("exec --policy {dir}/policy.yaml --sandbox-id {ID} --ca {dir}/ca.pem {flags}"));
        command.current_dir(self.path("work"));
        command
    }

    fn sh(&self, flags: &str, script: &str) -> Ran {
        self.exec(flags).args(["--", "sh", "-c", script]).run()
    }

    /// Starts a sandbox that idles.
    fn up(&self, flags: &str) -> Background {
        let mut sandbox = self.exec(flags).args(["--", "sh", "-c", "echo is up; exec sleep 1000"]).start();
        sandbox.wait_for("is up");
        sandbox
    }

    fn enter(&self, script: &str) -> Command {
        let mut command = self.agent(&format!("exec --sandbox {ID} -- sh -c"));
        command.arg(script);
        command
    }

    /// What curl prints in the running sandbox, with its errors.
    fn curl(&self, arguments: &str) -> String {
        self.enter(&format!("curl -sS {arguments} 2>&1")).run().stdout
    }

    /// Waits for a line of `events` that has all these parts.
    #[track_caller]
    fn event(&self, parts: &[&str]) {
        eventually(&format!("an event with {parts:?}"), || {
            let events = self.agent(&format!("events --sandbox {ID}")).run().ok().stdout;
            events.lines().any(|line| parts.iter().all(|part| line.contains(part))).then_some(())
        });
    }

    fn running(&self) -> Option<tenuo_agent::sandbox::Running> {
        tenuo_agent::sandbox::find(&self.state_dir(), &ID.parse().unwrap()).unwrap()
    }
}

impl Drop for Host {
    /// A sandbox whose `exec` was killed is still cleaning up in the lab's folders.
    fn drop(&mut self) {
        eventually("the sandbox to end", || self.running().is_none().then_some(()));
    }
}

fn rule(endpoints: &str) -> String {
    format!("network_policies: {{api: {{binaries: [{{path: /usr/**}}], endpoints: [{endpoints}]}}}}")
}

#[track_caller]
fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}
