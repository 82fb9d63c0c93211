//! A real control plane inside a lab.

use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};
use tenuo_tests::{Background, Lab, Run, eventually, ip, tools};

pub const SERVER: &str = "https://192.0.2.1:6443";

pub struct Cluster<'a> {
    pub lab: &'a Lab,
    pub api_server: Option<Background>,
    daemons: Vec<Background>,
    _turn: MutexGuard<'static, ()>,
}

impl<'a> Cluster<'a> {
    /// Starts etcd and the API server, and makes the namespace `openshell`.
    pub fn start(lab: &'a Lab) -> Self {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        for dir in ["/run", "/var/lib", "/var/log"] {
            mount(Some("tmpfs"), dir, Some("tmpfs"), MsFlags::empty(), Some("mode=755")).unwrap();
        }
        // The bridge has no ports. It gives the node an address, and Service addresses a route.
        ip(
            "link add node0 type bridge; addr add 192.0.2.1/24 dev node0; link set node0 up; route add default dev node0",
        );
        lab.write("tokens.csv", "admin-token,admin,admin,system:masters\n");
        write_kubeconfig(lab, "admin.json", "admin-token");
        let etcd = tool(lab, "etcd --data-dir /var/lib/etcd").start();
        let mut cluster = Self { lab, api_server: None, daemons: vec![etcd], _turn: turn };
        cluster.start_api_server();
        cluster.kubectl("create namespace openshell").run().ok();
        cluster
    }

    pub fn start_api_server(&mut self) {
        let command = "kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 192.0.2.1 \
            --cert-dir pki --token-auth-file tokens.csv --authorization-mode RBAC --allow-privileged \
            --service-cluster-ip-range 10.96.0.0/24 --kubelet-preferred-address-types InternalIP \
            --service-account-issuer https://lab.invalid --service-account-key-file pki/apiserver.key \
            --service-account-signing-key-file pki/apiserver.key";
        if !self.lab.path("pki").exists() {
            let keys = "req -x509 -newkey rsa:2048 -nodes -keyout pki/apiserver.key -out pki/apiserver.crt \
                -subj /CN=lab -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:192.0.2.1,IP:10.96.0.1";
            std::fs::create_dir(self.lab.path("pki")).unwrap();
            tool(self.lab, &format!("openssl {keys}")).run().ok();
        }
        self.api_server = Some(tool(self.lab, command).start());
        patiently("the API server", || self.succeeds("get --raw /readyz"));
    }

    /// Starts what turns Services into address translation, and DaemonSets and Deployments into pods.
    pub fn start_controllers(&mut self) {
        self.lab.write("Corefile", "cluster.local {\nkubernetes {\nkubeconfig admin.json lab\n}\n}\n");
        let common = "--kubeconfig admin.json --leader-elect=false --secure-port 0";
        let controllers = "serviceaccount,root-ca-cert-publisher,endpointslice,daemonset,deployment,replicaset,\
                           statefulset,nodelifecycle,persistentvolume-binder,garbagecollector";
        let commands = [
            format!(
                "kube-controller-manager {common} --root-ca-file pki/apiserver.crt --controllers {controllers}"
            ),
            format!("kube-scheduler {common}"),
            "coredns".into(),
            // The size of the connection table is a machine-wide setting, and 0 leaves it alone.
            "kube-proxy --kubeconfig admin.json --hostname-override node --proxy-mode nftables \
             --conntrack-max-per-core 0 --oom-score-adj 0"
                .into(),
        ];
        self.daemons.extend(commands.iter().map(|command| tool(self.lab, command).start()));
        patiently("a service account", || self.succeeds("get serviceaccount default"));
    }

    pub fn kubectl(&self, arguments: &str) -> Command {
        tool(self.lab, &format!("kubectl {arguments}"))
    }

    pub fn succeeds(&self, arguments: &str) -> bool {
        self.kubectl(arguments).run().status == Some(0)
    }

    #[track_caller]
    pub fn create(&self, objects: &[Value]) {
        self.lab
            .write("objects.json", json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string());
        self.kubectl("create --filename objects.json").run().ok();
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        self.kubectl(&format!("get {what} --output json")).run().ok().json()
    }

    /// Waits until a pod runs, and gives its address.
    pub fn running(&self, pod: &str) -> String {
        self.kubectl(&format!("wait --for condition=Ready --timeout 3m pod/{pod}")).run().ok();
        self.get(&format!("pod/{pod}"))["status"]["podIP"].as_str().unwrap().into()
    }
}

pub fn write_kubeconfig(lab: &Lab, name: &str, token: &str) {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": {"server": SERVER, "certificate-authority": "pki/apiserver.crt"}}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": "openshell"}}],
        "current-context": "lab",
    });
    lab.write(name, config.to_string());
}

/// A command line, split at white space, that finds the cluster's programs and acts as its administrator.
pub fn tool(lab: &Lab, line: &str) -> Command {
    let dirs = ["kubernetes/bin", "docker/usr/sbin", "docker/usr/bin"].map(tools::installed);
    let system = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(Into::into);
    let mut words = line.split_whitespace();
    let mut command = lab.command(words.next().unwrap());
    command.args(words).env("PATH", std::env::join_paths(dirs.into_iter().chain(system)).unwrap());
    command.env("KUBECONFIG", lab.path("admin.json"));
    command
}

/// As `eventually`, for conditions that take a process to check.
#[track_caller]
pub fn patiently(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || {
        holds().then_some(()).or_else(|| {
            std::thread::sleep(std::time::Duration::from_millis(300));
            None
        })
    });
}
