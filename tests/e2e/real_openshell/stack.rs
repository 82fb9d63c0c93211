//! A real OpenShell gateway on a real Docker engine, set up as `docs/quickstart.md` says.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use nix::mount::{MsFlags, mount};
use tenuo_tests::{Background, Brand, Engine, Lab, Ran, Run, eventually, tools};

/// Names the folder with `openshell`, `openshell-gateway` and `openshell-sandbox`.
pub const FOLDER: &str = "TENUO_TEST_OPENSHELL";
pub const HOST: &str = "host.openshell.internal";
pub const MCP: &str = "http://host.openshell.internal:8931/mcp";
/// The lab's address on the sandboxes' network.
pub const BRIDGE: &str = "10.77.0.1";

pub struct Stack<'a> {
    lab: &'a Lab,
    _gateway: Background,
    pub agent: Background,
    _server: Background,
    pub engine: Engine<'a>,
}

impl<'a> Stack<'a> {
    pub fn start(lab: &'a Lab) -> Self {
        let hosts = lab.write("hosts", format!("127.0.0.1 localhost {HOST}\n"));
        mount(Some(&hosts), "/etc/hosts", None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
        let engine = Engine::with_probe(lab, Brand::Docker);
        engine.network("openshell-docker", "10.77.0");
        import_image(lab, &engine);
        let mut server = lab.command(tools::python("current"));
        let mut server = server
            .arg(tools::repo("tests/python/mcp_server.py"))
            .args(["--host=0.0.0.0", "--port=8931"])
            .start();

        for dir in [".local/state/openshell/tls", "middleware-tls"] {
            let arguments = ["generate-certs", "--server-san", HOST, "--output-dir", dir];
            openshell(lab, "openshell-gateway").args(arguments).run().ok();
        }
        for name in ["issuer", "ann", "policy"] {
            lab.agent(&format!("keygen --out {name}.key --public-out {name}.pub")).run().ok();
        }
        lab.agent("policy init --policy trust/policy.json --sign-with policy.key").run().ok();
        let agent = start_agent(lab, &engine);

        let ca = lab.path("middleware-tls/ca.crt").display().to_string();
        let register =
            format!("register --only gateway --middleware-endpoint https://{HOST}:50051 --ca {ca}");
        let config = format!(
            "[openshell]\nversion = 1\n[openshell.gateway]\ncompute_drivers = ['docker']\n\
             [openshell.drivers.docker]\nsocket_path = {:?}\nsupervisor_bin = {:?}\n\
             default_image = 'localhost/sandbox:test'\nimage_pull_policy = 'Never'\nsandbox_pids_limit = 0\n{}",
            engine.socket(),
            folder().join("openshell-sandbox"),
            lab.agent(&register).run().ok().stdout,
        );
        lab.write(".config/openshell/gateway.toml", config);
        let mut gateway = openshell(lab, "openshell-gateway").start();
        gateway.wait_for("Gateway listener bound");
        server.wait_for("Uvicorn running");
        let stack = Self { lab, _gateway: gateway, agent, _server: server, engine };
        stack.cli("gateway add --local https://127.0.0.1:17670").run().ok();
        stack
    }

    /// The `openshell` CLI, with arguments that are split at white space.
    pub fn cli(&self, arguments: &str) -> Command {
        let mut command = openshell(self.lab, "openshell");
        command.args(arguments.split_whitespace());
        command
    }

    /// `tenuo-agent`, with the `openshell` CLI on its path.
    pub fn tenuo(&self, arguments: &str) -> Ran {
        with_openshell(self.lab.agent(arguments)).run()
    }

    /// Writes a sandbox policy: `sandbox.yaml` with more rules, and the block that `register` prints.
    pub fn policy(&self, rules: &str) -> PathBuf {
        let block = self.tenuo(&format!("register --only sandbox --mcp-host {HOST}")).ok().stdout;
        self.lab.write("sandbox.yaml", [include_str!("sandbox.yaml"), rules, &block].concat())
    }

    /// Creates a sandbox that runs the signing proxy, gives it the demo's warrant, and returns its id.
    pub fn create(&self, name: &str, image: &str, rules: &str) -> String {
        let policy = self.policy(rules).display().to_string();
        let create = format!("sandbox create --name {name} --from localhost/{image}:test --policy {policy}");
        let ran = self.cli(&format!("{create} --detach -- tenuo-agent holder proxy --upstream {MCP}")).run();
        assert_eq!(
            ran.status,
            Some(0),
            "{ran}\n{}",
            self.engine.client("logs").arg(self.container(name)).run()
        );
        let id: String =
            self.cli(&format!("sandbox get {name} -o json")).run().ok().json()["id"].as_str().unwrap().into();
        self.trust(&id);
        self.tenuo(&format!(
            "provision --sandbox {name} --issuer-key issuer.key --preset demo --approver ann.pub"
        ))
        .ok();
        id
    }

    /// Lists a sandbox in the trust policy.
    pub fn trust(&self, id: &str) {
        self.tenuo(&format!(
            "policy add --policy trust/policy.json --sign-with policy.key --sandbox-id {id} --trusted-root issuer.pub \
             --mcp {MCP} --tools read_logs,restart_service --idempotent read_logs"
        ))
        .ok();
    }

    pub fn container(&self, name: &str) -> String {
        self.engine
            .does(&format!("ps --all --quiet --filter label=openshell.ai/sandbox-name={name}"))
            .stdout
            .trim()
            .into()
    }

    /// Has `probe` try something in a sandbox. Gives `ok`, or the name of the error.
    pub fn tries(&self, name: &str, command: &str) -> String {
        let mut exec = self.cli(&format!("sandbox exec --name {name} --no-tty -- probe"));
        exec.arg(command).run().ok().stdout.trim().into()
    }

    /// The outcome of a call from a sandbox, with who decided and their code.
    pub fn call(&self, name: &str, arguments: &str) -> String {
        let report =
            self.tenuo(&format!("call --format json --sandbox {name} --mcp-url {MCP} {arguments}")).json();
        ["outcome", "by", "code"].iter().filter_map(|key| report[key].as_str()).collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    pub fn call_until(&self, name: &str, arguments: &str, outcome: &str) {
        eventually(outcome, || (self.call(name, arguments) == outcome).then_some(()));
    }

    /// Makes the image `bare`, in which OpenShell finds no `nft` and installs no rules.
    pub fn import_bare_image(&self) {
        fs::rename(self.lab.path("sandbox"), self.lab.path("bare")).unwrap();
        fs::remove_file(self.lab.path("bare/usr/sbin/nft")).unwrap();
        self.engine.import("bare");
    }

    pub fn prove(&self, id: &str) -> Ran {
        self.tenuo(&format!("prove {id} --config agent.toml --out proof.json"))
    }

    /// How many calls the MCP server ran.
    pub fn served(&self) -> usize {
        fs::read_to_string(self.lab.path("calls.jsonl")).unwrap_or_default().lines().count()
    }
}

fn start_agent(lab: &Lab, engine: &Engine) -> Background {
    lab.write("agent.toml", [include_str!("agent.toml"), &engine.discovery()].concat());
    let mut agent = with_openshell(lab.agent("run --config agent.toml")).start();
    agent.wait_for("the agent is ready");
    agent
}

/// A small Debian with a `sandbox` user, `tenuo-agent` and `probe`.
fn import_image(lab: &Lab, engine: &Engine) {
    lab.command("cp").arg("-a").arg(tools::installed("image")).arg("sandbox").run().ok();
    lab.write("sandbox/etc/passwd", "root:x:0:0::/root:/bin/sh\nsandbox:x:1500:1500::/sandbox:/bin/sh\n");
    lab.write("sandbox/etc/group", "root:x:0:\nsandbox:x:1500:\n");
    fs::create_dir_all(lab.path("sandbox/usr/local/bin")).unwrap();

    fs::remove_dir(lab.path("sandbox/var/run")).unwrap();
    symlink("/run", lab.path("sandbox/var/run")).unwrap();
    // Debian 12's nft does not know the name of the priority that OpenShell gives its redirects.
    let nft = lab.path("sandbox/usr/sbin/nft");
    fs::rename(&nft, lab.path("sandbox/usr/sbin/nft.real")).unwrap();
    fs::write(&nft, "#!/bin/bash\nexec /usr/sbin/nft.real \"${@/dstnat/-100}\"\n").unwrap();
    fs::set_permissions(&nft, fs::Permissions::from_mode(0o755)).unwrap();
    tools::copy_program(tools::agent(), lab.path("sandbox/usr/local/bin/tenuo-agent"));
    tools::copy_program(tools::probe(), lab.path("sandbox/usr/local/bin/probe"));
    engine.import("sandbox");
}

fn folder() -> PathBuf {
    let folder = std::env::var_os(FOLDER);
    folder.unwrap_or_else(|| panic!("set {FOLDER} to the folder with OpenShell's programs")).into()
}

fn openshell(lab: &Lab, program: &str) -> Command {
    with_openshell(lab.command(folder().join(program)))
}

fn with_openshell(mut command: Command) -> Command {
    let path = format!("{}:{}", folder().display(), std::env::var("PATH").unwrap());
    command.env("PATH", path).env("OPENSHELL_TELEMETRY_ENABLED", "false");
    command
}
