//! `register`, and the policy audit on the command line.

use std::os::unix::process::CommandExt;

use tenuo_tests::{Lab, Run, tools};

const POLICY: &str = "\
version: 1
network_policies:
  mcp:
    binaries: [{path: /usr/local/bin/tenuo-agent}]
    endpoints:
      - {host: mcp.internal, port: 443, protocol: mcp, enforcement: enforce}
";

#[test]
fn the_gateway_block_is_toml_that_keeps_what_was_typed() {
    let lab = Lab::new();
    let register = |arguments: &str| lab.agent(&format!("register --only gateway {arguments}")).run();
    lab.write(
        "gateway.toml",
        register(r#"--middleware-endpoint https://tenuo:50051 --ca /a"b\c.pem"#).ok().stdout,
    );
    let read = "import json, tomllib; print(json.dumps(tomllib.load(open('gateway.toml', 'rb'))))";
    let config = lab.command(tools::python("current")).args(["-c", read]).run().ok().json();
    let entry = &config["openshell"]["supervisor"]["middleware"][0];
    assert_eq!(
        [&entry["grpc_endpoint"], &entry["tls_ca_cert_path"]],
        ["https://tenuo:50051", r#"/a"b\c.pem"#]
    );

    register("--middleware-endpoint http://tenuo:50051").expect_status(2);
    register("--middleware-endpoint http://tenuo:50051 --insecure-dev").ok();
}

#[test]
fn no_block_is_printed_for_a_policy_with_a_way_around_it() {
    let lab = Lab::new();
    let register = |policy: &str| {
        lab.write("policy.yaml", policy);
        let flags =
            "--mcp-host MCP.internal --openshell-policy policy.yaml --no-dns --resolve mcp.internal=10.0.0.5";
        lab.agent(&format!("register --only sandbox {flags}")).run()
    };
    let later = "network_middlewares: {redact: {middleware: x, order: 5000, endpoints: {include: ['**']}}}";
    assert!(register(&format!("{POLICY}{later}")).ok().stdout.contains("order: 5010"));

    let by_address = format!("{POLICY}      - {{host: 10.0.0.5, port: 443, protocol: rest}}");
    let changed = ["protocol: tcp", "protocol: websocket", "protocol: sql", "tls: skip", "path: /mcp"];
    for policy in changed.map(|field| POLICY.replace("protocol: mcp", field)).iter().chain([&by_address]) {
        let refused = register(policy).expect_status(1);
        assert!(refused.stdout.is_empty() && refused.stderr.contains("fix:"), "{refused}");
    }
}

#[test]
fn policy_check_gives_the_audits_verdict_as_its_status_without_privileges() {
    let lab = super::lab_with_keys();
    let trust = "--policy trust.json --sandbox-id a";
    lab.agent(&format!(
        "policy add {trust} --trusted-root issuer.pub --mcp https://mcp.internal/mcp --tools t"
    ))
    .run()
    .ok();
    let block = lab.agent("register --only sandbox --mcp-host mcp.internal").run().ok().stdout;
    // The lab has its own mounts, so the system's resolver answers from this file.
    let hosts = lab.write("hosts", "10.0.0.5 mcp.internal alias.internal\n10.0.0.6 git.internal\n");
    lab.command("mount").arg("--bind").arg(hosts).arg("/etc/hosts").run().ok();
    tools::copy_program(tools::agent(), lab.path("tenuo-agent"));

    for (host, flags, status, verdict) in [
        ("git.internal", "", 0, "closed"),
        ("git.internal", "--strict", 1, "open"),
        ("git.internal", "--resolve git.internal=10.0.0.5", 1, "open"),
        ("git.internal", "--no-dns", 3, "unknown"),
        ("alias.internal", "", 1, "open"),
        ("'*.cdn.internal'", "", 3, "unknown"),
    ] {
        lab.write(
            "policy.yaml",
            format!("{POLICY}      - {{host: {host}, port: 443, protocol: rest}}\n{block}"),
        );
        let arguments = format!("policy check {trust} --openshell-policy policy.yaml {flags} --format json");
        let mut check = lab.command(lab.path("tenuo-agent"));
        let report =
            check.args(arguments.split_whitespace()).uid(65534).gid(65534).run().expect_status(status).json();
        assert_eq!(report["verdict"], verdict, "{host} {flags}");
    }
}

#[test]
fn no_example_policy_is_open() {
    let (lab, examples) = (Lab::new(), tools::repo("policies"));
    let verdict = |policy: &std::path::Path| {
        let mut check = lab.agent("policy check --no-dns --format json --policy");
        check.arg(examples.join("trust-policy.json")).arg("--openshell-policy").arg(policy);
        check.run().json()["verdict"].clone()
    };
    assert_eq!(verdict(&examples.join("signing-proxy.yaml")), "closed");
    let files = std::fs::read_dir(&examples).unwrap().map(|entry| entry.unwrap().path());
    for policy in files.filter(|path| path.extension().is_some_and(|it| it == "yaml")) {
        assert!(matches!(verdict(&policy).as_str(), Some("closed" | "unknown")), "{}", policy.display());
    }
}
