use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use nix::mount::{MsFlags, mount};
use nix::sys::signal::Signal;
use tenuo_agent::sys::cgroup::OwnedCgroup;

use crate::{Background, Lab, Probe, Ran, Run, eventually, tools};

/// Starts a daemon that takes the cgroup `$0` for the whole tree, so that it can change no other.
const CONFINE: &str = r#"echo $$ > "$0/cgroup.procs"
exec unshare --cgroup --mount --propagation unchanged sh -ec '
  umount --lazy /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup
  mkdir -p /sys/fs/cgroup/daemons; echo $$ > /sys/fs/cgroup/daemons/cgroup.procs
  exec "$@"' sh "$@""#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Brand {
    Docker,
    Podman,
}

/// A real container engine that lives in a [`Lab`], with a socket, storage and cgroups of its own.
///
/// Dropping it kills its containers.
pub struct Engine<'a> {
    pub brand: Brand,
    lab: &'a Lab,
    daemon: Option<Background>,
    containerd: Option<Background>,
    cgroup: OwnedCgroup,
}

impl<'a> Engine<'a> {
    /// Prepares an engine that does not run yet.
    pub fn new(lab: &'a Lab, brand: Brand) -> Self {
        // Engines have fixed paths in these folders, and look there for the machine's own daemons.
        let none = None::<&str>;
        for dir in ["/run", "/var/lib", "/dev/shm"] {
            mount(Some("tmpfs"), dir, Some("tmpfs"), MsFlags::empty(), Some("mode=755")).unwrap();
            mount(none, dir, none, MsFlags::MS_SHARED, none).unwrap();
        }
        let cgroup = OwnedCgroup::create("tenuo-test").unwrap();
        Self { brand, lab, daemon: None, containerd: None, cgroup }
    }

    /// A running engine with the image `probe`.
    pub fn with_probe(lab: &'a Lab, brand: Brand) -> Self {
        let mut engine = Self::new(lab, brand);
        engine.start();
        engine.import_probe();
        engine
    }

    pub fn socket(&self) -> PathBuf {
        self.lab.path("engine.sock")
    }

    /// The agent's `[discovery]` table for this engine and no other.
    pub fn discovery(&self) -> String {
        let (ours, other) =
            if self.brand == Brand::Docker { ("docker", "podman") } else { ("podman", "docker") };
        format!("[discovery]\n{ours} = [{:?}]\n{other} = []\n", self.socket())
    }

    pub fn start(&mut self) {
        let address = format!("unix://{}", self.socket().display());
        let mut daemon = match self.brand {
            Brand::Docker => self.dockerd(&address),
            Brand::Podman => self.podman(&address),
        };
        self.daemon = Some(daemon.start());
        eventually("the engine", || self.client("ps").run().status.filter(|&status| status == 0));
    }

    /// Ends the daemon. Its containers go on running.
    pub fn stop(&mut self, signal: Signal) {
        let mut daemon = self.daemon.take().unwrap();
        daemon.signal(signal);
        daemon.wait();
    }

    /// The engine's own client, with arguments that are split at white space.
    pub fn client(&self, arguments: &str) -> Command {
        let (program, flag) = match self.brand {
            Brand::Docker => ("docker/usr/bin/docker", "--host"),
            Brand::Podman => ("podman/bin/podman-remote", "--url"),
        };
        let mut command = self.lab.command(tools::installed(program));
        command.arg(format!("{flag}=unix://{}", self.socket().display())).args(arguments.split_whitespace());
        command
    }

    #[track_caller]
    pub fn does(&self, arguments: &str) -> Ran {
        self.client(arguments).run().ok()
    }

    /// Makes a bridge network on which the lab is `PREFIX.1`.
    pub fn network(&self, name: &str, prefix: &str) {
        // Podman's resolver is a program that conda-forge does not ship with it.
        let dns = if self.brand == Brand::Podman { "--disable-dns" } else { "" };
        self.does(&format!("network create {dns} --subnet {prefix}.0/24 --gateway {prefix}.1 {name}"));
    }

    /// Makes an image of the lab's folder `name`.
    pub fn import(&self, name: &str) {
        self.lab.command("tar").args(["-cf", &format!("{name}.tar"), "-C", name, "."]).run().ok();
        self.does(&format!("import {name}.tar localhost/{name}:test"));
        fs::remove_file(self.lab.path(&format!("{name}.tar"))).unwrap();
    }

    /// The image `probe` holds only `/probe`. [`Self::debian`] adds a shell and `ip`.
    pub fn import_probe(&self) {
        self.lab.write("probe/etc/passwd", "root:x:0:0::/:/probe\n");
        tools::copy_program(tools::probe(), self.lab.path("probe/probe"));
        for dir in ["probe/run", "probe/var"] {
            fs::create_dir(self.lab.path(dir)).unwrap();
        }
        symlink("/run", self.lab.path("probe/var/run")).unwrap();
        self.import("probe");
    }

    /// Flags that lend a container the programs of a small Debian.
    pub fn debian() -> String {
        let root = tools::installed("image");
        let lend = |dir| format!("--volume {}:/{dir}:ro", root.join(dir).display());
        ["bin", "sbin", "lib", "lib64", "usr"].map(lend).join(" ")
    }

    /// Starts a container that only stays.
    #[track_caller]
    pub fn run(&self, name: &str, flags: &str) {
        self.does(&format!(
            "run --detach --pull never --name {name} {flags} localhost/probe:test /probe stay"
        ));
    }

    /// Starts a `probe` in a container, by way of the program `through`, if one is given.
    pub fn probe(&self, container: &str, through: &str) -> Probe {
        Probe::start(&mut self.client(&format!("exec --interactive {container} {through} /probe")))
    }

    fn dockerd(&mut self, address: &str) -> Command {
        if self.containerd.is_none() {
            let config = "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri', 'io.containerd.internal.v1.opt']";
            let config = self.lab.write("containerd.toml", config);
            let mut containerd = self.daemon("docker/usr/bin/containerd").arg("--config").arg(config).start();
            containerd.wait_for("successfully booted");
            self.containerd = Some(containerd);
        }
        let config = serde_json::json!({
            "hosts": [address],
            "containerd": "/run/containerd/containerd.sock",
            "deprecated-key-path": "/run/docker-key.json",
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "storage-driver": "vfs",
            "live-restore": true,
        "log-level": "error",
            "bridge": "none",
            "iptables": false,
            "ip-forward": false,
            "ip-masq": false,
        });
        let mut command = self.daemon("docker/usr/sbin/dockerd");
        command.arg("--config-file").arg(self.lab.write("daemon.json", config.to_string()));
        command
    }

    fn podman(&self, address: &str) -> Command {
        let root = tools::installed("podman");
        let config = format!(
            "[containers]\ndefault_ulimits = []\npids_limit = 0\nlog_driver = 'k8s-file'\n\
             [network]\nnetwork_backend = 'netavark'\nfirewall_driver = 'none'\nnetwork_config_dir = '/run/networks'\n\
             [engine]\ncgroup_manager = 'cgroupfs'\nevents_logger = 'file'\nruntime = {:?}\n\
             conmon_path = [{:?}]\nhelper_binaries_dir = [{:?}]\nimage_copy_tmp_dir = '/run'\n",
            root.join("bin/runc"),
            root.join("bin/conmon"),
            root.join("lib/podman"),
        );
        let storage =
            "[storage]\ndriver = 'vfs'\ngraphroot = '/var/lib/containers'\nrunroot = '/run/containers'";
        self.lab
            .write(".config/containers/policy.json", r#"{"default": [{"type": "insecureAcceptAnything"}]}"#);
        let mut command = self.daemon("podman/bin/podman");
        command
            .env("CONTAINERS_CONF", self.lab.write("containers.conf", config))
            .env("CONTAINERS_STORAGE_CONF", self.lab.write("storage.conf", storage))
            .args(["system", "service", "--time=0", address]);
        command
    }

    fn daemon(&self, program: &str) -> Command {
        let docker = tools::installed("docker/usr").display().to_string();
        let mut command = self.lab.command("sh");
        command
            .env("PATH", format!("{docker}/bin:{docker}/sbin:/usr/bin:/bin:/usr/sbin:/sbin"))
            .args(["-ec", CONFINE])
            .args([self.cgroup.path(), &tools::installed(program)]);
        command
    }
}
