//! The files that `bootstrap` makes. `cargo xtask test --systemd` tests the service, with real systemd.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use nix::mount::{MsFlags, mount};
use tenuo_agent::keys;
use tenuo_tests::{Lab, Run, Workload};

const HOSTS: &str = "127.0.0.1 localhost\n";
const GATEWAY_KEY: &str = "/etc/tenuo-agent/gateway/public.pem";
const SYSTEMCTL: &str = r#"#!/bin/sh
case $2 in
is-active | is-enabled) test -e "/run/$2" ;;
restart) : >/run/is-active ;;
enable) : >/run/is-enabled ;;
esac
"#;

/// A lab in which all that bootstrap touches is empty, and `systemctl` only remembers what it was told.
fn bare_host() -> Lab {
    let lab = Lab::new();
    for (dir, kind) in ["/etc", "/run", "/var/lib", "/usr/local/bin"]
        .map(|it| (it, "tmpfs"))
        .into_iter()
        .chain([("/sys/fs/bpf", "bpf")])
    {
        mount(Some(kind), dir, Some(kind), MsFlags::empty(), Some("mode=755")).unwrap();
    }
    fs::create_dir_all("/run/systemd/system").unwrap();
    fs::write("/etc/hosts", HOSTS).unwrap();
    let accounts =
        format!("root:x:0:0::/run/root:/bin/sh\nann:x:1000:1000::{}:/bin/sh\n", lab.dir().display());
    fs::write("/etc/passwd", accounts).unwrap();
    lab.write_program("bin/systemctl", SYSTEMCTL);
    lab
}

fn agent(lab: &Lab, arguments: &str) -> Command {
    let mut command = lab.agent(arguments);
    command.env_clear().env("PATH", lab.path("bin")).env("SUDO_USER", "ann");
    command
}

/// Every file that bootstrap could have made, with its inode and time.
fn files(lab: &Lab) -> String {
    let places = ["/etc", "/run", "/var/lib", "/usr/local/bin", "/sys/fs/bpf"];
    lab.command("find").args(places).args(["-printf", "%p %i %C@\n"]).run().ok().stdout
}

#[test]
fn it_installs_once_and_uninstalls() {
    let lab = bare_host();
    let bare = files(&lab);
    let planned = agent(&lab, "bootstrap --dry-run --format json").run().ok().json();
    assert_eq!(files(&lab), bare);
    let done = agent(&lab, "bootstrap --format json").run().ok().json();
    assert_eq!((&done["steps"], &done["gateway"]), (&planned["steps"], &planned["gateway"]));
    assert!(done["gateway"].as_str().unwrap().contains("\"https://host.openshell.internal:50051\""));
    for (secret, owner) in [("keys/issuer.key", 0), ("tls/server.key", 0), ("gateway/signing.pem", 1000)] {
        let file = Path::new("/etc/tenuo-agent").join(secret).metadata().unwrap();
        assert_eq!((file.mode() & 0o777, file.uid()), (0o600, owner), "{secret}");
    }

    fs::remove_file("/etc/tenuo-agent/keys/policy.key").unwrap();
    let installed = files(&lab);
    let again = agent(&lab, "bootstrap --format json").run().ok().json();
    assert_eq!((again["steps"].as_array().unwrap().len(), &again["gateway"]), (0, &done["gateway"]));
    for flags in ["--listen 0.0.0.0:1", "--gateway-id other", "--gateway-user root", "--host other.example"] {
        agent(&lab, &format!("bootstrap {flags}")).run().expect_status(2);
    }
    assert_eq!(files(&lab), installed);

    let mut workload = Workload::with_veth();
    agent(&lab, &format!("fence add --sandbox-id a --pid {}", workload.pid())).run().ok();
    agent(&lab, "bootstrap --uninstall --dry-run").run().ok();
    assert_eq!(workload.probe.tries("udp 10.200.0.1:53"), "EPERM");
    agent(&lab, "bootstrap --uninstall").run().ok();
    workload.probe.does("udp 10.200.0.1:53");
    assert!(agent(&lab, "events").run().ok().stdout.contains("10.200.0.1:53"));
    assert_eq!(fs::read_to_string("/etc/hosts").unwrap(), HOSTS);
    let left = files(&lab);
    assert!(
        left.contains("issuer.key") && !left.contains(".service") && !left.contains("bpf/tenuo"),
        "{left}"
    );
}

#[test]
fn a_gateways_own_key_is_found_and_can_be_replaced() {
    let lab = bare_host();
    let [first, second] = [(); 2].map(|()| tenuo::SigningKey::generate().public_key());
    lab.write(".local/state/openshell/tls/jwt/public.pem", first.to_pem());
    lab.write("new.pem", second.to_pem());
    for (flags, key) in [("", first), ("--gateway-key new.pem", second)] {
        let ran = agent(&lab, &format!("bootstrap --host 192.0.2.1 {flags}")).run().ok();
        assert!(ran.stdout.contains("systemctl restart") && !ran.stdout.contains("gateway_jwt"), "{ran}");
        assert_eq!(keys::read_public(GATEWAY_KEY.as_ref()).unwrap(), key);
    }
    assert_eq!(fs::read_to_string("/etc/hosts").unwrap(), HOSTS);
}

#[test]
fn nothing_changes_on_a_host_that_is_not_ready() {
    let lab = bare_host();
    // It could as well be a secret that the gateway's user has linked to.
    lab.write("hex.pem", keys::to_hex(&tenuo::SigningKey::generate().public_key()));
    let refused = |flags: &str, status, cause: &str| {
        let before = files(&lab);
        let ran = agent(&lab, &format!("bootstrap {flags}")).run().expect_status(status);
        assert!(ran.stderr.contains(cause), "{ran}");
        assert_eq!(files(&lab), before);
    };
    refused("--gateway-user nobody-here", 2, "no account");
    refused("--gateway-key missing.pem", 2, "missing.pem");
    refused("--gateway-key hex.pem", 2, "not in PEM");
    lab.write_program("bin/dockerd", "#!/bin/sh\necho Docker version 20.10.24\n");
    refused("", 1, "upgrade docker");
    refused("--dry-run", 1, "upgrade docker");
    assert!(agent(&lab, "bootstrap --dry-run").run().stdout.contains("systemctl restart"));
    fs::remove_file(lab.path("bin/dockerd")).unwrap();
    let _taken = std::net::TcpListener::bind("127.0.0.1:50051").unwrap();
    refused("", 1, "--listen");
    fs::remove_dir("/run/systemd/system").unwrap();
    refused("", 1, "systemd is not running");
}
