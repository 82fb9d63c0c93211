//! `exec` against OpenShell's supervisor, under one policy.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use nix::mount::{MsFlags, mount};
use tenuo_tests::{Lab, ip, tools};

use crate::samples::{Samples, interleave, turns};
use crate::shell::{PIPES, Shell};
use crate::table::{Row, Target, Unit};
use crate::usage::Family;
use crate::{Options, http};

const SERVER: &str = "10.77.0.10:8080";

pub fn against_openshell(lab: &Lab, options: &Options) {
    let client = prepare(lab);
    let openshell = options.openshell.as_deref();
    let sides = 1 + usize::from(openshell.is_some());
    let sandbox = |side| match openshell.filter(|_| side == 1) {
        Some(checkout) => supervisor(lab, checkout),
        None => lab.agent("exec --policy policy.yaml --"),
    };
    let print = |path, unit, [ours, theirs]: &[Samples; 2], times| {
        let against = openshell.map(|_| ("OpenShell", theirs));
        Row { path, unit, ours, against }.print(Target::Times(times));
    };

    let [mut start, mut memory]: [[Samples; 2]; 2] = Default::default();
    for side in turns(options.scaled(30), sides) {
        let began = Instant::now();
        let shell = Shell::start(lab, &mut sandbox(side), "read line");
        start[side].push(vec![began.elapsed().as_secs_f64()]);
        memory[side].push(vec![Family::of(shell.process.pid()).bytes()]);
        shell.end();
    }
    print("`exec`, until the command starts", Unit::Seconds, &start, 4.0);
    print("`exec`, memory", Unit::Bytes, &memory, 2.0);

    let mut direct = http::client(lab, &mut lab.command("env"), client.as_ref());
    let mut inside: Vec<_> =
        (0..sides).map(|side| http::client(lab, &mut sandbox(side), client.as_ref())).collect();
    for (what, path, count, times) in [
        ("requests", "`exec` proxy, added per request", 100, 3.0),
        ("connections", "`exec` proxy, added per new connection", 10, 10.0),
    ] {
        let [ours, theirs, base] = interleave(options.scaled(30), |side| {
            http::order(inside.get_mut(side).unwrap_or(&mut direct), what, SERVER, count)
        });
        print(path, Unit::Seconds, &[ours.added_to(&base), theirs.added_to(&base)], times);
    }
    inside.into_iter().for_each(Shell::end);
}

/// Starts the server, and gives the path of a client that the policy lets reach it.
fn prepare(lab: &Lab) -> String {
    let (host, port) = SERVER.split_once(':').unwrap();
    ip(&format!("address add {host}/32 dev lo"));
    http::serve(SERVER);
    let (dir, client) = (lab.dir().display(), lab.path("client").display().to_string());
    tools::copy_program(std::env::current_exe().unwrap(), &client);
    let policy = format!(
        "version: 1
filesystem_policy: {{include_workdir: false, read_only: [/usr, /lib, /etc, /proc, {dir}], read_write: [/dev/null, {dir}/{PIPES}]}}
process: {{run_as_user: sandbox, run_as_group: sandbox}}
network_policies:
  api:
    name: api
    binaries: [{{path: {client}}}]
    endpoints:
      - {{host: {host}, port: {port}, allowed_ips: [{host}/32], protocol: rest, enforcement: enforce, access: read-only}}
"
    );
    lab.write("policy.yaml", policy);

    // OpenShell needs an account named `sandbox`, and writes below these three. Only the lab sees that.
    ["upper", "work"].iter().for_each(|name| fs::create_dir(lab.path(name)).unwrap());
    let layers = format!("lowerdir=/etc,upperdir={dir}/upper,workdir={dir}/work");
    for (kind, place, data) in
        [("overlay", "/etc", &*layers), ("tmpfs", "/run", ""), ("tmpfs", "/var/log", "")]
    {
        mount(Some(kind), place, Some(kind), MsFlags::empty(), Some(data)).unwrap();
    }
    fs::write("/etc/passwd", "root:x:0:0::/root:/bin/sh\nsandbox:x:1500:1500::/tmp:/bin/sh\n").unwrap();
    fs::write("/etc/group", "root:x:0:\nsandbox:x:1500:\n").unwrap();
    client
}

/// The supervisor on its own, with no gateway, up to its `--`.
fn supervisor(lab: &Lab, checkout: &Path) -> Command {
    let mut command = lab.command(checkout.join("target/release/openshell-sandbox"));
    command.env("OPENSHELL_TELEMETRY_ENABLED", "false").arg("--policy-rules");
    command.arg(checkout.join("crates/openshell-supervisor-network/data/sandbox-policy.rego"));
    command.args(["--policy-data", "policy.yaml", "--"]);
    command
}
