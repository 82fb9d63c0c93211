use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;
use tenuo_agent::middleware::Gateway;
use tenuo_tests::{Background, Lab, Page, Run, Workload, eventually, ip, tools};

const MCP: &str = "http://10.77.0.10:8931/mcp";
const CONFIG: &str = r#"
discovery = { docker = [], podman = [] }
[middleware]
policy = "trust/policy.json"
policy_signing_key = "policy.pub"
tls_cert = "server.pem"
tls_key = "server.key"
openshell_jwt_public_key = "gateway.pub"
openshell_gateway_id = "tenuo-agent"
"#;

/// An agent as in production, which logs all that it can.
fn start(lab: &Lab) -> Background {
    for name in ["issuer", "policy", "gateway"] {
        lab.agent(&format!("keygen --out {name}.key --public-out {name}.pub")).run().ok();
    }
    let tls = Gateway::new(&["127.0.0.1"]).unwrap();
    lab.write("ca.pem", tls.ca_pem());
    lab.write("server.pem", &tls.credentials().certificate_pem);
    lab.write("server.key", &tls.credentials().key_pem);
    lab.write("config.toml", CONFIG);
    let entry = format!("--sandbox-id a --trusted-root issuer.pub --mcp {MCP} --tools read_logs");
    lab.agent(&format!("policy add --policy trust/policy.json --sign-with policy.key {entry}")).run().ok();
    let verbose = [("TENUO_LOG", "tenuo_agent=trace"), ("TENUO_DECISION_LOG", "1")];
    let mut agent = lab.agent("run --config config.toml").envs(verbose).start();
    agent.wait_for("the agent is ready");
    agent
}

/// The metrics, once they have this line.
#[track_caller]
fn metrics_with(lab: &Lab, line: &str) -> String {
    let scrape = || lab.command("curl").args(["--silent", "http://127.0.0.1:9090/metrics"]).run().stdout;
    eventually(line, || Some(scrape()).filter(|page| page.lines().any(|it| it == line)))
}

fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let is_metric = |word: &&str| ["tenuo_agent_", "tenuo_openshell_"].iter().any(|it| word.starts_with(it));
    words.filter(is_metric).filter(|word| !word.ends_with('_')).collect()
}

#[test]
fn alerts_and_the_manual_name_what_is_served() {
    let lab = Lab::new();
    let _agent = start(&lab);
    let mut workload = Workload::with_veth();
    workload.fence(&lab, "b", "");
    metrics_with(&lab, r#"tenuo_agent_sandboxes{state="fenced"} 1"#);
    assert_eq!(workload.probe.tries("udp 10.200.0.1:53"), "EPERM");
    let page = metrics_with(&lab, r#"tenuo_agent_bypass_attempts_total{sandbox="b"} 1"#);

    let samples: Vec<_> = page.lines().filter(|line| !line.starts_with('#')).collect();
    let (rules, manual) = (Page::read("policies/alerts.yml").text, Page::read("docs/monitoring.md").text);
    for selector in rules.split([' ', '(', '[', '\n']).filter(|word| word.starts_with("tenuo_")) {
        let is_it =
            |sample: &&str| sample.strip_prefix(selector).is_some_and(|it| it.starts_with([' ', '{']));
        assert!(samples.iter().any(is_it), "{selector} is not in\n{page}");
    }
    let samples = samples.join("\n").replace("_bucket", "").replace("_sum ", " ").replace("_count ", " ");
    assert_eq!(names(&samples), names(&manual));

    lab.agent("fence remove b").run().ok();
    metrics_with(&lab, r#"tenuo_agent_sandboxes{state="fenced"} 0"#);
    metrics_with(&lab, "tenuo_agent_host_bypass_attempts_total 1");
}

#[test]
fn a_middleware_that_is_down_is_not_ready() {
    let lab = Lab::new();
    let agent = start(&lab);
    metrics_with(&lab, "tenuo_agent_ready 1");
    fs::remove_file(lab.path("server.key")).unwrap();
    let threads = procfs::process::Process::new(agent.pid().cast_signed()).unwrap().tasks().unwrap();
    let child = threads.flatten().flat_map(|thread| thread.children().unwrap_or_default()).next().unwrap();
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(child.cast_signed()), Signal::SIGKILL).unwrap();
    metrics_with(&lab, "tenuo_agent_ready 0");
    let status = |page: &str| {
        let flags = ["--silent", "--output", "/dev/null", "--write-out", "%{http_code}"];
        lab.command("curl").args(flags).arg(format!("http://127.0.0.1:9090/{page}")).run().stdout
    };
    assert_eq!([status("live"), status("ready")], ["200", "503"]);
}

#[test]
fn no_argument_key_or_token_is_logged_or_counted() {
    let lab = Lab::new();
    let mut agent = start(&lab);
    ip("address add 10.77.0.10/32 dev lo");
    lab.write("token", "canary-credential");
    let mut server = lab.agent("demo mcp-server 10.77.0.10:8931 token").start();
    server.wait_for("listening");
    lab.write("sandbox.yaml", Page::read("tenuo-agent/src/demo/sandbox.yaml").text);
    let flags = "--policy sandbox.yaml --credential operations:TOKEN=token --gateway-key gateway.key --ca ca.pem \
                 --allow-http-credential operations --middleware tenuo/authorization=https://127.0.0.1:50051";
    let proxy = format!("tenuo-agent holder proxy --upstream {MCP}");
    let mut sandbox = lab.agent(&format!("exec --sandbox-id a {flags} -- {proxy}")).start();
    sandbox.wait_for("signing proxy listening");
    let grant = r#"{"read_logs":{"service":"canary-allowed","environment":"dev"}}"#;
    lab.agent(&format!("provision --sandbox a --issuer-key issuer.key --capabilities {grant}")).run().ok();
    metrics_with(&lab, r#"tenuo_agent_kernel_verdicts{verdict="closed"} 1"#);

    let inside = |script: &str| lab.agent("exec --sandbox a -- sh -c").arg(script).run();
    let call = format!(
        r#"tenuo-agent call --mcp-url {MCP} --authorization "Bearer $TOKEN" read_logs environment=dev"#
    );
    eventually("the gate", || inside(&format!("{call} service=canary-allowed")).status.filter(|&it| it == 0));
    for denied in ["service=canary-denied --no-local-check", "service=canary-unsigned --unsigned"] {
        assert!(inside(&format!("{call} {denied}")).expect_status(1).stdout.contains("tenuo_"));
    }
    assert!(server.output().contains("canary-allowed"));

    let metrics = metrics_with(&lab, r#"tenuo_agent_denials_total{reason="tenuo_missing_warrant"} 1"#);
    agent.signal(Signal::SIGTERM);
    assert_eq!(agent.wait(), Some(0));
    let events = lab.agent("events --format json").run().ok().stdout;
    let receipts = lab.agent("receipts export").run().ok().stdout;
    assert!([&events, &receipts, &agent.output()].iter().all(|it| it.contains("tenuo_missing_warrant")));

    let read = |name| fs::read_to_string(lab.path(name)).unwrap();
    let mut secrets =
        ["issuer.key", "policy.key", "gateway.key"].map(|name| read(name)[..32].to_owned()).to_vec();
    secrets.push(read("server.key").lines().nth(2).unwrap().into());
    secrets.push(inside("cat ~/.tenuo/warrant").ok().stdout[..60].into());
    secrets.extend(
        ["middleware/receipt.key"].map(|it| const_hex::encode(fs::read(lab.state_dir().join(it)).unwrap())),
    );
    // Every JWT starts with the second.
    secrets.extend(["canary-", "eyJ"].map(String::from));
    for told in [metrics, events, agent.output(), sandbox.output()] {
        assert_eq!(secrets.iter().find(|secret| told.contains(*secret)), None, "{told}");
    }
}

#[test]
#[ignore = "needs Debian's promtool"]
fn promtool_accepts_the_alerts_and_sees_them_fire() {
    let promtool = || Command::new(tools::installed("prometheus/usr/bin/promtool"));
    promtool().args(["check", "rules"]).arg(tools::repo("policies/alerts.yml")).run().ok();
    promtool().args(["test", "rules"]).arg(tools::repo("tests/fixtures/alerts.yml")).run().ok();
}
