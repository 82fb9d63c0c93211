use std::fs;

use tenuo_agent::sys::netns::NetNs;

use crate::{Background, Lab, Run, ip, tools};

/// A Valkey in a namespace of its own, which stores each write before it answers.
pub struct Valkey<'a> {
    lab: &'a Lab,
    netns: NetNs,
    server: Option<Background>,
}

impl<'a> Valkey<'a> {
    pub const URL: &'static str = "redis://10.88.0.2";

    /// Another, at 127.0.0.1:6379 of the lab, which stores nothing.
    pub fn on_loopback(lab: &Lab) -> Background {
        launch(lab, "--bind 127.0.0.1")
    }

    pub fn new(lab: &'a Lab) -> Self {
        let mut valkey = Self { lab, netns: NetNs::create().unwrap(), server: None };
        valkey.start();
        let pid = valkey.server.as_ref().unwrap().pid();
        ip(&format!("link add valkey type veth peer name eth0 netns {pid}"));
        ip("addr add 10.88.0.1/24 dev valkey; link set valkey up");
        valkey.netns.visit(|| ip("link set eth0 up")).unwrap();
        valkey.set_reachable(true);
        valkey
    }

    pub fn start(&mut self) {
        fs::create_dir_all(self.lab.path("valkey")).unwrap();
        let flags = "--protected-mode no --dir valkey --appendonly yes --appendfsync no";
        self.server = Some(self.netns.visit(|| launch(self.lab, flags)).unwrap());
    }

    pub fn kill(&mut self) {
        self.server = None;
    }

    pub fn erase(&self) {
        fs::remove_dir_all(self.lab.path("valkey")).unwrap();
    }

    /// Without its address it drops every packet, and tells nobody.
    pub fn set_reachable(&self, is_reachable: bool) {
        let change = if is_reachable { "add" } else { "del" };
        self.netns.visit(|| ip(&format!("addr {change} 10.88.0.2/24 dev eth0"))).unwrap();
    }
}

fn launch(lab: &Lab, flags: &str) -> Background {
    let mut server = lab.command(tools::installed("valkey/bin/valkey-server"));
    let mut server = server.args(["--save", ""]).args(flags.split(' ')).start();
    server.wait_for("Ready to accept");
    server
}
