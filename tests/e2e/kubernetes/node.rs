//! A real node: the kubelet, containerd, runc and a CNI plugin.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use tenuo_agent::sys::cgroup::OwnedCgroup;
use tenuo_tests::{Background, Lab, Run, tools};

use super::cluster::tool;

/// It holds `/probe`, and what else the test asks for.
pub const IMAGE: &str = "localhost/lab:1";

/// Dropping it ends every pod.
pub struct Node {
    _daemons: Background,
    _cgroup: OwnedCgroup,
    _v1_cgroups: V1Cgroups,
}

impl Node {
    pub fn start(lab: &Lab, cni_plugin: &str, programs: &[(String, PathBuf)]) -> Self {
        write_image(lab, programs);
        let ipam = json!({"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]});
        let plugin = json!({"type": cni_plugin, "isGateway": true, "ipam": ipam});
        lab.write(
            "cni/lab.conflist",
            json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [plugin]}).to_string(),
        );
        let containerd = format!(
            r#"version = 2
               disabled_plugins = ["io.containerd.internal.v1.opt"]
               [plugins."io.containerd.grpc.v1.cri"]
               sandbox_image = "{IMAGE}"
               disable_apparmor = true
               restrict_oom_score_adj = true
               cni = {{ bin_dir = {:?}, conf_dir = {:?} }}"#,
            tools::installed("kubernetes/lib/cni"),
            lab.path("cni"),
        );
        lab.write("containerd.toml", containerd);
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "protectKernelDefaults": true,
            "makeIPTablesUtilChains": false,
            "oomScoreAdj": 0,
            "failSwapOn": false,
            "failCgroupV1": false,
            "evictionHard": {"memory.available": "1Mi"},
            "imageGCHighThresholdPercent": 100,
            "volumePluginDir": "/var/lib/volume-plugins",
            "resolvConf": "",
            "clusterDNS": ["192.0.2.1"],
            "clusterDomain": "cluster.local",
            "syncFrequency": "2s",
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
        });
        lab.write("kubelet.json", kubelet.to_string());

        let cgroup = OwnedCgroup::create("tenuo-test").unwrap();
        let v1_cgroups = V1Cgroups::create(cgroup.path().file_name().unwrap().as_ref());
        let script = lab.write("node.sh", include_str!("node.sh"));
        let daemons = tool(lab, "sh").arg(script).arg(cgroup.path()).args(&v1_cgroups.0).start();
        Self { _daemons: daemons, _cgroup: cgroup, _v1_cgroups: v1_cgroups }
    }
}

/// Writes `image.tar` as `docker save` would.
fn write_image(lab: &Lab, programs: &[(String, PathBuf)]) {
    for (name, from) in [("probe".into(), tools::probe())].iter().chain(programs) {
        let to = lab.path("root").join(name);
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        tools::copy_program(from, to);
    }
    fs::hard_link(lab.path("root/probe"), lab.path("root/pause")).unwrap();
    lab.command("tar").args(["-cf", "layer.tar", "-C", "root", "."]).run().ok();
    let digest = &lab.command("sha256sum").arg("layer.tar").run().ok().stdout[..64];
    let config = json!({
        "os": "linux",
        "architecture": if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" },
        "config": {"Entrypoint": ["/pause", "stay"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{digest}")]},
    });
    lab.write("config.json", config.to_string());
    let manifest = json!([{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]);
    lab.write("manifest.json", manifest.to_string());
    lab.command("tar").args(["-cf", "image.tar", "manifest.json", "config.json", "layer.tar"]).run().ok();
}

/// On a hybrid layout, a cgroup below the test's own in each v1 hierarchy.
struct V1Cgroups(Vec<PathBuf>);

impl V1Cgroups {
    fn create(name: &Path) -> Self {
        let own = procfs::process::Process::myself().unwrap().cgroups().unwrap();
        let mut made = Self(Vec::new());
        for cgroup in own.into_iter().filter(|cgroup| cgroup.hierarchy != 0) {
            let hierarchy = cgroup.controllers.join(",").replace("name=", "");
            let parent = PathBuf::from(format!("/sys/fs/cgroup/{hierarchy}{}", cgroup.pathname));
            let dir = parent.join(name);
            fs::create_dir(&dir).unwrap();
            made.0.push(dir.clone());
            for file in ["cpuset.cpus", "cpuset.mems"].iter().filter(|file| parent.join(file).exists()) {
                fs::write(dir.join(file), fs::read(parent.join(file)).unwrap()).unwrap();
            }
        }
        made
    }
}

impl Drop for V1Cgroups {
    fn drop(&mut self) {
        fn remove(dir: &Path) {
            let below = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
            below.filter(|path| path.is_dir()).for_each(|path| remove(&path));
            fs::remove_dir(dir).unwrap_or_else(|error| eprintln!("cannot remove {}: {error}", dir.display()));
        }
        self.0.iter().for_each(|dir| remove(dir));
    }
}
