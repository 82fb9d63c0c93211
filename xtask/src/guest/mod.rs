//! Runs the kernel tests on Debian's kernels, in an emulated machine with no network card and no disk.

pub mod systemd;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::debian;
use crate::host::{self, Built};

/// The end-to-end tests that need nothing but the kernel, `ip` and `tc`.
const TESTS: [&str; 5] = ["agent::holding", "proof::paths", "fence::", "kernel::", "preflight::"];
/// These need a host that is ready, which one with Landlock ABI 2 is not.
const NEED_A_READY_HOST: [&str; 6] = [
    "preflight::this_host_is_ready",
    "preflight::a_kernel_without_killable_waits",
    "preflight::landlock_is_absent",
    "preflight::without_root",
    "preflight::installed_engines",
    "preflight::the_probes_leave",
];
/// In the order in which they can be loaded.
const MODULES: [&str; 8] = [
    "net/ipv4/inet_diag",
    "net/ipv4/tcp_diag",
    "drivers/net/veth",
    "drivers/net/macvlan",
    "net/sched/sch_ingress",
    "net/sched/cls_bpf",
    "net/sched/cls_u32",
    "net/vmw_vsock/vsock",
];
const TIME_LIMIT: &str = "20m";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Kernel {
    /// No tcx, and Landlock ABI 2
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

/// `arguments` go to the test program. A name among them takes the place of the usual selection.
pub fn test(sh: &Shell, kernel: Kernel, built: &Built, arguments: &[String]) -> Result<()> {
    let mut words: Vec<_> = arguments.iter().map(String::as_str).collect();
    if words.iter().all(|word| word.starts_with('-')) {
        words.extend(TESTS);
    }
    if kernel == Kernel::V6_1 {
        words.extend(NEED_A_READY_HOST.iter().flat_map(|name| ["--skip", name]));
    }
    let e2e =
        built.tests.iter().find(|program| host::is_e2e(program)).context("the build made no e2e tests")?;
    words.extend(["--color", "never"]);
    Image::for_program(sh, kernel, built, e2e, &words)?.run(sh)
}

/// Runs the soak, with the Valkey in `valkey`. `arguments` go to it.
pub fn soak(sh: &Shell, built: &Built, soak: &Path, valkey: &Path, arguments: &[&str]) -> Result<()> {
    let image = Image::for_program(sh, Kernel::V6_12, built, soak, arguments)?;
    // The soak looks for its tools where they are on this machine.
    let copy = image.root().join(sh.current_dir().join("target/tools/valkey").strip_prefix("/")?);
    let (bin, lib) = (sh.create_dir(copy.join("bin"))?, sh.create_dir(copy.join("lib"))?);
    cmd!(sh, "strip {valkey}/bin/valkey-server -o {bin}/valkey-server").quiet().run()?;
    let needed = cmd!(sh, "ldd {valkey}/bin/valkey-server").quiet().read()?;
    for library in needed.split_whitespace().filter(|word| Path::new(word).starts_with(valkey)) {
        sh.copy_file(library, &lib)?;
    }
    image.run(sh)
}

/// A guest's files: some of Debian's packages, the modules that the tests need, and an empty `/tests`.
struct Image {
    work: xshell::TempDir,
    linux: PathBuf,
}

impl Image {
    /// One that runs a test program, beside the agent and the probe.
    fn for_program(
        sh: &Shell,
        kernel: Kernel,
        built: &Built,
        program: &Path,
        words: &[&str],
    ) -> Result<Self> {
        let image = Self::new(sh, kernel, "guest", &["busybox-static", "dash", "iproute2"])?;
        let tests = sh.create_dir(image.root().join("tests"))?;
        let probe = built.agent.with_file_name("probe");
        for (from, to) in [(&*built.agent, "tenuo-agent"), (&probe, "probe"), (program, "program")] {
            cmd!(sh, "strip {from} -o {tests}/{to}").quiet().run()?;
        }
        let quoted: Vec<_> = words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
        sh.write_file(tests.join("run"), format!("exec /tests/program {}\n", quoted.join(" ")))?;
        Ok(image)
    }

    fn new(sh: &Shell, kernel: Kernel, name: &str, packages: &[&str]) -> Result<Self> {
        ensure!(
            cfg!(target_arch = "x86_64"),
            "the guests are x86-64, so their tests must be built on x86-64"
        );
        host::need(sh, &[("strip", "binutils")])?;
        let linux = match kernel {
            Kernel::V6_1 => debian::behind(sh, "linux-6.1", "linux-image-cloud-amd64")?,
            Kernel::V6_12 => debian::behind(sh, "linux-6.12", "linux-image-6.12-cloud-amd64")?,
        };
        let image = Self { work: sh.create_temp_dir()?, linux };
        let (system, root) = (debian::root(sh, name, packages)?, image.root());
        cmd!(sh, "cp -a {system} {root}").quiet().run()?;
        let _inside = sh.push_dir(&root);
        sh.remove_path("usr/share")?;
        sh.copy_file(concat!(env!("CARGO_MANIFEST_DIR"), "/src/guest/init.sh"), "init")?;
        sh.create_dir("tests")?;

        let modules = ["lib/modules", "usr/lib/modules"].map(|dir| image.linux.join(dir));
        let modules = starting(sh, modules.iter().find(|dir| dir.exists()).context("no modules")?, "6.")?;
        sh.create_dir("modules")?;
        for (order, module) in MODULES.iter().enumerate() {
            let (dir, name) = module.rsplit_once('/').unwrap_or_default();
            let file = starting(sh, &modules.join("kernel").join(dir), &format!("{name}.ko"))?;
            sh.copy_file(
                &file,
                format!("modules/{order:02}-{}", file.file_name().unwrap_or_default().display()),
            )?;
        }
        Ok(image)
    }

    fn root(&self) -> PathBuf {
        self.work.path().join("root")
    }

    /// Boots it, and fails unless its `/tests/run` succeeds.
    fn run(&self, sh: &Shell) -> Result<()> {
        let (root, archive) = (self.root(), self.work.path().join("initramfs"));
        let pack = r#"cd "$0" && find . | bin/busybox cpio -o -H newc -R 0:0 >"$1""#;
        cmd!(sh, "sh -c {pack} {root} {archive}").quiet().run()?;
        let status =
            boot(sh, self.work.path(), &starting(sh, &self.linux.join("boot"), "vmlinuz")?, &archive)?;
        ensure!(!status.is_empty(), "the guest stopped before its tests ended");
        ensure!(status == "0", "tests failed in the guest");
        Ok(())
    }
}

/// Shows the guest's console, and gives the status of its tests.
fn boot(sh: &Shell, work: &Path, image: &Path, initramfs: &Path) -> Result<String> {
    let qemu = debian::root(sh, "qemu", &["qemu-system-x86"])?;
    let under = |path: &str| qemu.join(path).display().to_string();
    let libraries = ["lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu"].map(under).join(":");
    let status = work.join("status");
    cmd!(sh, "timeout --foreground {TIME_LIMIT} {qemu}/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2")
        .args(["--library-path", &libraries, &under("usr/bin/qemu-system-x86_64")])
        .env("QEMU_MODULE_DIR", under("usr/lib/x86_64-linux-gnu/qemu"))
        .args(["-L", &under("usr/share/qemu"), "-L", &under("usr/share/seabios")])
        // Attaching programs makes the kernel patch its own code, which a second emulated processor can race with.
        .args("-accel tcg -smp 1 -m 2G -nodefaults -nic none -display none -no-reboot".split(' '))
        .args(["-serial", "stdio", "-serial", &format!("file:{}", status.display())])
        .args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off tenuo.guest"])
        .args([Path::new("-kernel"), image, Path::new("-initrd"), initramfs])
        .quiet()
        .run()
        .with_context(|| format!("the guest failed, or ran for more than {TIME_LIMIT}"))?;
    Ok(sh.read_file(status)?.trim().into())
}

/// The entry of `dir` whose name starts with `start`.
fn starting(sh: &Shell, dir: &Path, start: &str) -> Result<PathBuf> {
    let is_it = |path: &PathBuf| path.file_name().unwrap_or_default().to_string_lossy().starts_with(start);
    sh.read_dir(dir)?.into_iter().find(is_it).with_context(|| format!("{} has no {start}*", dir.display()))
}
