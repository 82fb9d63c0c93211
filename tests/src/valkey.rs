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
        let mut server = self.lab.command(tools::installed("valkey/bin/valkey-server"));
        server.args("--protected-mode no --dir valkey --appendonly yes --appendfsync no".split(' '));
        let mut server = self.netns.visit(|| server.start()).unwrap();
        server.wait_for("Ready to accept");
        self.server = Some(server);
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
