//! Each package installs outside the checkout, and runs the demo with no network.
//!
//! `cargo xtask test --full` packages the build under test as `cargo xtask dist` does a release.

use std::fs;
use std::path::PathBuf;

use nix::mount::{MsFlags, mount};
use tenuo_tests::{Brand, Engine, Lab, Run, tools};

const PRIVILEGES: &str = "--cap-add SYS_ADMIN --cap-add NET_ADMIN --cap-add NET_RAW --cap-add SYS_PTRACE \
    --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined \
    --cgroupns host --volume /sys/fs/cgroup:/sys/fs/cgroup";

fn package(ending: &str) -> PathBuf {
    let files = fs::read_dir(tools::repo("target/dist-test")).expect("run `cargo xtask test --full`");
    files.map(|file| file.unwrap().path()).find(|path| path.to_string_lossy().ends_with(ending)).unwrap()
}

/// Installs a package below the lab's `root`, with `command` and then the package's path, and tries it.
fn installs(ending: &str, command: &str) {
    let lab = Lab::new();
    let root = lab.path("root");
    fs::create_dir_all(root.join("usr")).unwrap();
    let command = command.replace("ROOT", root.to_str().unwrap());
    let (program, arguments) = command.split_once(' ').unwrap();
    lab.command(program).args(arguments.split(' ')).arg(package(ending)).run().ok();

    let share = root.join("usr/share");
    let page = lab.command("zcat").arg(share.join("man/man1/tenuo-agent-fence-add.1.gz")).run().ok().stdout;
    assert!(page.contains(r"sandbox\-id"), "{page}");
    let complete = r#". "$0"; COMP_WORDS=(tenuo-agent prefl); COMP_CWORD=1
        $(complete -p tenuo-agent | grep -o '_tenuo[^ ]*') tenuo-agent prefl tenuo-agent; echo "${COMPREPLY[@]}""#;
    let script = share.join("bash-completion/completions/tenuo-agent");
    assert_eq!(lab.command("bash").args(["-c", complete]).arg(script).run().ok().stdout, "preflight\n");
    assert!(
        fs::read_to_string(share.join("doc/tenuo-agent/THIRD-PARTY-NOTICES")).unwrap().contains("\naya ")
    );

    // The lab has no network, and from here on no checkout.
    mount(Some("tmpfs"), &tools::repo(""), Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
    let demo = lab.command(root.join("usr/bin/tenuo-agent")).args(["demo", "--format", "json"]).run();
    assert_eq!(demo.ok().json()["as_expected"], true);
}

#[test]
#[ignore = "needs the packages"]
fn the_deb() {
    installs(".deb", "dpkg --root=ROOT --log=ROOT/log --install");
}

#[test]
#[ignore = "needs the packages"]
fn the_rpm() {
    installs(".rpm", "rpm --root=ROOT --install");
}

#[test]
#[ignore = "needs the packages"]
fn the_archive() {
    installs(".tar.gz", "tar -C ROOT/usr -xf");
}

#[test]
#[ignore = "needs the packages, Docker and Podman"]
fn the_image() {
    for brand in [Brand::Docker, Brand::Podman] {
        let run = move || {
            let lab = Lab::new();
            let mut engine = Engine::new(&lab, brand);
            engine.start();
            engine.client("load --input").arg(package("-image.tar")).run().ok();
            let image = concat!("localhost/tenuo-agent:", env!("CARGO_PKG_VERSION"));
            let demo = engine.does(&format!(
                "run --rm --pull never {PRIVILEGES} --network none {image} demo --format json"
            ));
            assert_eq!(demo.json()["as_expected"], true);
        };
        std::thread::spawn(run).join().unwrap();
    }
}

#[test]
#[ignore = "needs the packages"]
fn the_checksums_cover_every_file_and_the_binary_needs_no_library() {
    let lab = Lab::new();
    let mut check = lab.command("sha256sum");
    let checked =
        check.current_dir(tools::repo("target/dist-test")).args(["--check", "SHA256SUMS"]).run().ok();
    assert_eq!(checked.stdout.lines().count(), 5, "{checked}");
    tools::copy_program(package("-linux"), lab.path("agent"));
    assert!(
        lab.command("chroot").args([".", "/agent", "--version"]).run().ok().stdout.starts_with("tenuo-agent")
    );
}
