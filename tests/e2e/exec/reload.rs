//! Changing the policy of a running sandbox.

use std::fs;
use std::os::unix::fs::chown;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tenuo_tests::Run;

use super::{Host, NOBODY, assert_has, rule};

const APPLIED: &str = "applied the network rules";

/// The policy that OpenShell's first tutorial starts from, and then its rule.
const BASE: &str = "filesystem_policy:
  include_workdir: true
  read_only: [/usr, /lib, /proc, /dev/urandom, /app, /etc, /var/log]
  read_write: [/tmp, /dev/null]
landlock:
  compatibility: best_effort";
const READ_ONLY: &str = "network_policies:
  github_api:
    name: github-api-readonly
    endpoints:
      - {host: api.github.com, port: 443, protocol: rest, enforcement: enforce, access: read-only}
    binaries:
      - {path: /usr/bin/curl}";

#[test]
fn openshells_first_tutorial() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.policy(BASE);
    let mut sandbox = host.up("");
    assert_has(host.curl("https://api.github.com/zen"), "403");
    host.event(&["DENIED", "/usr/bin/curl", "api.github.com:443"]);

    host.policy(&format!("{BASE}\n{READ_ONLY}"));
    sandbox.wait_for(APPLIED);
    assert_has(host.curl("https://api.github.com/zen"), r#""served": "GET /zen""#);
    assert_has(host.curl("-d '{}' https://api.github.com/repos/a/b/issues"), r#""error":"policy_denied""#);
    host.event(&["DENIED", "POST", "/repos/a/b/issues"]);
    assert_eq!(host.served().len(), 1);
}

#[test]
fn a_bad_save_leaves_the_old_rules_and_a_narrower_one_ends_streams() {
    let host = Host::new();
    let _upstream = host.upstream();
    host.allow("{host: api.example.com, port: 443}, {host: github.com, port: 443, tls: skip}");
    let mut sandbox = host.up("");
    let mut streams = ["api.example.com", "github.com"]
        .map(|name| host.enter(&format!("curl -sSN https://{name}/events")).start());
    streams.iter_mut().for_each(|stream| assert_has(stream.wait_for("data: first").output(), "first"));
    for (text, complaint) in [
        ("network_policies: [", "old rules stay in force"),
        ("netwrok_policies: {}", "netwrok_policies"),
        ("process: {run_as_user: '1500'}", "`process` is fixed at start, so this change needs a restart"),
    ] {
        host.policy(text);
        sandbox.wait_for(complaint);
        assert_has(host.curl("https://api.example.com/"), "served");
    }
    assert_has(fs::read_to_string(host.running().unwrap().policy_in_force).unwrap(), "api.example.com");

    // As an editor on Windows saves it: a new file in place of the old.
    fs::rename(host.write("new.yaml", "\u{feff}version: 1\r\n"), host.path("policy.yaml")).unwrap();
    sandbox.wait_for(APPLIED);
    for stream in &mut streams {
        stream.wait();
    }
    assert_has(host.curl("https://api.example.com/"), "403");
}

#[test]
fn a_workload_cannot_change_the_policy_in_its_own_folder() {
    let host = Host::new();
    let _upstream = host.upstream();
    let allowing = |name: &str| format!("version: 1\n{}", rule(&format!("{{host: {name}, port: 80}}")));
    let policy = host.write("work/policy.yaml", "version: 1");
    chown(&policy, Some(NOBODY), None).unwrap();
    host.write("work/wider.yaml", allowing("github.com"));
    let mut exec = host.agent("exec --policy policy.yaml --sandbox-id box -- sh -c");
    let mut sandbox = exec.arg("echo is up; exec sleep 1000").current_dir(host.path("work")).start();
    sandbox.wait_for("is up");
    let edits =
        "cat wider.yaml > policy.yaml || mv wider.yaml policy.yaml || rm policy.yaml || ln policy.yaml link";
    host.enter(edits).run().expect_status(1);

    fs::write(&policy, allowing("api.example.com")).unwrap();
    sandbox.wait_for(APPLIED);
    assert_has(host.curl("http://api.example.com/"), "served");

    // A save that replaces the file also removes the mount that guarded it.
    fs::rename(host.write("work/new.yaml", allowing("pypi.org")), &policy).unwrap();
    sandbox.wait_for("kill -HUP");
    host.enter("mv -f wider.yaml policy.yaml").run().ok();
    assert_has(host.curl("http://github.com/"), "policy_denied");
    kill(Pid::from_raw(host.running().unwrap().keeper_pid.cast_signed()), Signal::SIGHUP).unwrap();
    tenuo_tests::eventually("the operator's reload", || {
        host.curl("http://github.com/").contains("served").then_some(())
    });
}

#[test]
fn a_websocket_ends_when_new_rules_would_refuse_its_upgrade() {
    const REST: &str = "{host: api.example.com, port: 80, protocol: rest, access: full}";
    const CLIENT: &str = r"
import socket
s = socket.create_connection(('10.200.0.1', 3128))
s.sendall(b'GET http://api.example.com/ HTTP/1.1\r\nHost: api.example.com\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n')
answer = s.makefile('rb')
while answer.readline().strip(): pass
print('is open', flush=True)
open('go').read()
try: s.sendall(b'frame\n'); print(answer.readline())
except OSError: pass";
    let middleware = "network_middlewares: {m: {middleware: m, on_error: fail_closed, endpoints: {include: [api.example.com]}}}";
    let mcp = rule("{host: api.example.com, port: 80, protocol: mcp, rules: [{allow: {method: ping}}]}");
    let host = Host::new();
    let _upstream = host.upstream();
    host.command("mkfifo").arg("work/go").run().ok();
    for (policy, survives) in [
        (format!("{}\n# saved", rule(REST)), true),
        (format!("{}\n{middleware}", rule(REST)), false),
        (mcp, false),
    ] {
        host.allow(REST);
        let mut client = host.exec("--middleware m=http://127.0.0.1:50051 -- python3 -c").arg(CLIENT).start();
        client.wait_for("is open");
        host.policy(&policy);
        client.wait_for(APPLIED);
        fs::write(host.path("work/go"), "").unwrap();
        client.wait();
        assert_eq!(client.output().contains("FRAME"), survives, "{policy}");
    }
}
