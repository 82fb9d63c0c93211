//! What the signing proxy adds to a call.

use std::net::TcpStream;

use tenuo::meta_envelope::encode_warrant_chain;
use tenuo_tests::{Lab, Run, eventually};

use crate::Options;
use crate::calls::{Issuer, Kind};
use crate::http::{self, Connection};
use crate::samples::{interleave, seconds};
use crate::table::{Row, Target, Unit};

const SERVER: &str = "127.0.0.1:8080";
const PROXY: &str = "127.0.0.1:7415";

pub fn proxy(lab: &Lab, options: &Options) {
    http::serve(SERVER);
    let issuer = Issuer::generate();
    for (name, kind, depth) in
        [("depth 1", Kind::Plain, 1), ("depth 8", Kind::Plain, 8), ("regex constraint", Kind::Regex, 1)]
    {
        let holder = issuer.holder(kind, depth);
        let key = lab.write("holder.key", holder.key.secret_key_bytes());
        std::fs::set_permissions(&key, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
        lab.write("warrant", encode_warrant_chain(&holder.chain).unwrap());
        let flags = format!("--key holder.key --warrant-file warrant --listen {PROXY}");
        let _proxy = lab.agent(&format!("holder proxy {flags} --upstream http://{SERVER}/mcp")).start();
        eventually("the proxy to listen", || TcpStream::connect(PROXY).ok());
        let mut connections = [PROXY, SERVER].map(Connection::open);
        let [through, direct] = interleave(options.scaled(50), |side| {
            let call = |_| {
                let body = issuer.unsigned(0).to_string();
                let head = "POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json";
                let request = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
                seconds(|| assert_eq!(connections[side].exchange(&request), b"{}"))
            };
            (0..100).map(call).collect()
        });
        let path = format!("Signing proxy, added per call, {name}");
        Row::new(&path, Unit::Seconds, &through.added_to(&direct)).print(Target::None);
    }
}
