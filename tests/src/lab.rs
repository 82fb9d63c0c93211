use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use tempfile::TempDir;
use tenuo_agent::sys::netns::NetNs;

use crate::tools;

/// A test's own "host": a network and a mount namespace, a scratch folder and a bpffs.
///
/// Making one moves the calling thread in, and with it the threads and processes that it starts later.
/// Nothing links it to the machine's network, so tests may use fixed ports and addresses.
pub struct Lab {
    dir: TempDir,
}

impl Lab {
    #[expect(clippy::new_without_default, reason = "it moves the calling thread")]
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
            .expect("the end-to-end tests need root; run them with `cargo xtask test`");
        // A test run in the background, or under `nohup`, inherits these as ignored and would pass that on.
        for signal in [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP] {
            tenuo_agent::sys::process::restore_default(signal).unwrap();
        }
        let none = None::<&str>;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
        NetNs::current().unwrap().bring_up_loopback().unwrap();

        let lab = Self { dir: TempDir::with_prefix("tenuo-lab-").unwrap() };
        fs::set_permissions(lab.dir(), fs::Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(lab.path("bpf")).unwrap();
        mount(Some("bpf"), &lab.path("bpf"), Some("bpf"), MsFlags::empty(), none).unwrap();
        // An agent with the default configuration must not find, and fence, the machine's own sandboxes.
        for socket in ["/run/docker.sock", "/run/podman/podman.sock"] {
            if Path::new(socket).exists() {
                mount(Some("/dev/null"), socket, none, MsFlags::MS_BIND, none).unwrap();
            }
        }
        lab
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.path("state")
    }

    pub fn pin_dir(&self) -> PathBuf {
        self.path("bpf/tenuo-agent")
    }

    /// Writes a file in the scratch folder, and gives its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    /// Writes an executable file.
    pub fn write_program(&self, name: &str, contents: &str) -> PathBuf {
        let (draft, path) = (self.write(&format!("{name}.draft"), contents), self.path(name));
        tools::copy_program(&draft, &path);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        fs::remove_file(draft).unwrap();
        path
    }

    /// `tenuo-agent` with arguments that are split at white space.
    pub fn agent(&self, arguments: &str) -> Command {
        let mut command = self.command(tools::agent());
        command.args(arguments.split_whitespace());
        command
    }

    /// A program that runs in the scratch folder, with all state kept there.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.dir())
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap_or_default())
            .env("HOME", self.dir())
            .env("TENUO_STATE_DIR", self.state_dir())
            .env("TENUO_PIN_DIR", self.pin_dir());
        command
    }

    fn is_agent_running(&self) -> bool {
        let is_ours = |process: procfs::process::Process| {
            let pins = || process.environ().ok()?.remove(OsStr::new("TENUO_PIN_DIR"));
            process.exe().is_ok_and(|exe| exe.ends_with("tenuo-agent"))
                && pins() == Some(self.pin_dir().into())
        };
        procfs::process::all_processes().into_iter().flatten().flatten().any(is_ours)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        // The keeper of a killed `exec` is still cleaning up, and would make the pin folder again.
        let deadline = Instant::now() + Duration::from_secs(20);
        while self.is_agent_running() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        // Unmounting releases every pin. It fails only if the test has unmounted it already.
        let _ = umount2(&self.path("bpf"), MntFlags::MNT_DETACH);
    }
}
