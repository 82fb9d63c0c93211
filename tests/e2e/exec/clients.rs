//! Programs that we did not write, under the policies in `policies/`.

use std::fs;
use std::path::Path;

use tenuo_tests::{Run, tools};

use super::{Host, assert_has};

impl Host {
    /// Uses an example, with the tests' Python as the system's, and its scripts readable.
    pub(super) fn example(&self, name: &str) -> String {
        let python = tools::installed("python-current").canonicalize().unwrap().join("bin/python");
        let real = python.canonicalize().unwrap();
        let paths = [
            python.ancestors().nth(2).unwrap(),
            real.ancestors().nth(2).unwrap(),
            &tools::repo("tests/python"),
        ];
        let text = fs::read_to_string(tools::repo("policies").join(name)).unwrap();
        let text = text.replace(
            "read_only: [",
            &format!("read_only: [{}", paths.map(|path| format!("{path:?}, ")).concat()),
        );
        self.write("policy.yaml", text.replace("/usr/bin/python3", real.to_str().unwrap()));
        python.display().to_string()
    }
}

#[test]
fn the_read_only_example_reads_with_its_token() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.example("read-only-api.yaml");
    let script = r#"curl -H "Authorization: Bearer $GITHUB_TOKEN" https://api.github.com/user https://api.github.com/user/keys
                    curl -X POST https://api.github.com/user"#;
    let ran = host
        .exec("--credential github:GITHUB_TOKEN -- sh -c")
        .arg(script)
        .env("GITHUB_TOKEN", "s3cret")
        .run();
    assert_eq!(ran.stdout.matches("policy_denied").count(), 2, "{ran}");
    assert_eq!(
        host.served().iter().map(|it| &it["headers"]["authorization"]).collect::<Vec<_>>(),
        ["Bearer s3cret"]
    );
    assert_has(host.sh("", "true").expect_status(2), "--credential github:NAME");
}

#[test]
fn the_coding_example_clones_and_installs_and_cannot_push() {
    let host = Host::new();
    let _upstream = host.upstream();
    let python = host.example("coding-agent.yaml");
    host.write("key", "s3cret");
    let make = "git init -q repos/app.git && cd repos/app.git && echo hello > README && git add . && \
                git -c user.name=t -c user.email=t@example.com commit -qm first";
    host.command("sh").args(["-c", make]).run().ok();
    let _sandbox = host.up("--credential model:ANTHROPIC_API_KEY=../key --env PATH=/usr/bin");
    assert_eq!(
        host.enter("git clone -q https://github.com/app.git && cat app/README").run().ok().stdout,
        "hello\n"
    );
    assert_has(host.enter("git -C app push origin HEAD:new").run().expect_status(128), "403");
    let install = format!(
        "{python} -m pip install -q --disable-pip-version-check --target lib greeting && cd lib && {python} -c 'import greeting'"
    );
    assert_has(host.enter(&install).run().ok(), "hello from the wheel");
}

#[test]
fn the_python_mcp_client_works_under_mcp_rules() {
    let host = Host::new();
    let _servers = (host.upstream(), host.mcp_server());
    let python = host.example("incident-response.yaml");
    let example = fs::read_to_string(host.path("policy.yaml")).unwrap();
    let (start, rest) = example.split_once("network_middlewares:").unwrap();
    let rules =
        rest[rest.find("network_policies:").unwrap()..].replace("/usr/local/bin/tenuo-agent", &python);
    host.write("policy.yaml", format!("{start}{rules}"));
    let calls = r#"[["read_logs", {"service": "a", "environment": "b"}], ["echo", {"value": {}}]]"#;
    let mut client = host.exec(&format!("-- {python}"));
    client.arg(tools::repo("tests/python/mcp_client.py")).args([
        "https://ops.example.com/mcp",
        calls,
        "2025-11-25",
        "2026-07-28",
    ]);
    let sessions = client.run().ok().json_lines();
    assert_eq!(sessions.len(), 2);
    for session in sessions {
        assert_eq!(session["answers"][0]["text"], "logs of a in b");
        assert!(session["answers"][1]["code"].is_number(), "{session}");
    }
    assert_eq!(host.calls().len(), 2);
}

#[test]
#[ignore = "needs Node and Deno from conda-forge"]
fn node_and_deno_trust_the_sandboxs_ca() {
    let host = Host::new();
    let _upstream = host.upstream();
    let prefix = tools::installed("javascript").canonicalize().unwrap();
    let endpoints = "[{host: api.example.com, port: 443, protocol: rest, access: read-only}]";
    host.policy(&format!(
        "filesystem_policy: {{read_only: [/usr, /lib, /etc, /proc, {prefix:?}], include_workdir: true}}\n\
         network_policies: {{api: {{binaries: [{{path: '{}/**'}}], endpoints: {endpoints}}}}}",
        prefix.display()
    ));
    let script = "fetch('https://api.example.com/').then(it => it.text()).then(console.log)";
    for (program, flag) in [("bin/node", "-e"), ("bin/deno", "eval")] {
        assert_has(
            host.exec("--").arg(Path::join(&prefix, program)).args([flag, script]).run().ok(),
            "served",
        );
    }
}
