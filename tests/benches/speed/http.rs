//! The least HTTP server and client, so that what lies between them is what is measured.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use tenuo_tests::Lab;

use crate::samples::seconds;
use crate::shell::Shell;

/// The argument that makes the benchmark a client that takes orders on stdin.
pub const ROLE: &str = "--http-client";

/// Answers every request on `address` from now on.
pub fn serve(address: &str) {
    let listener = TcpListener::bind(address).unwrap();
    // Enough for the connections that the proxies keep open.
    for _ in 0..64 {
        let listener = listener.try_clone().unwrap();
        std::thread::spawn(move || {
            for mut peer in listener.incoming().flatten().map(Connection::new) {
                let answer =
                    b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}";
                while peer.read().and_then(|_| peer.0.get_mut().write_all(answer)).is_ok() {}
            }
        });
    }
}

/// Starts `program`, which is the benchmark or a copy of it, as a client.
pub fn client(lab: &Lab, launcher: &mut Command, program: &Path) -> Shell {
    Shell::start(lab, launcher, &format!("exec {program:?} {ROLE}"))
}

/// Has a client time `count` of `what`: `requests` on one connection, or `connections` with one request.
pub fn order(client: &mut Shell, what: &str, address: &str, count: usize) -> Vec<f64> {
    let answer = client.ask(&format!("{what} {address} {count}"));
    let times: Vec<f64> = answer.split(' ').filter_map(|time| time.parse().ok()).collect();
    assert_eq!(times.len(), count, "the client said {answer:?}");
    times
}

/// Goes through a CONNECT tunnel if the environment names a proxy.
pub fn obey() {
    let proxy = std::env::var("HTTP_PROXY").ok();
    for order in io::stdin().lines().map_while(Result::ok) {
        let [what, address, count] = order.split(' ').collect::<Vec<_>>()[..] else { panic!("{order}") };
        let open = || match &proxy {
            None => Connection::open(address),
            Some(proxy) => {
                let mut tunnel = Connection::open(proxy.trim_start_matches("http://"));
                tunnel.exchange(&format!("CONNECT {address} HTTP/1.1\r\nhost: {address}\r\n\r\n"));
                tunnel
            }
        };
        let request = format!("GET /item HTTP/1.1\r\nhost: {address}\r\n\r\n");
        let mut kept = (what == "requests").then(open);
        let once = |_| match &mut kept {
            Some(connection) => seconds(|| drop(connection.exchange(&request))),
            None => seconds(|| drop(open().exchange(&request))),
        };
        let times: Vec<_> = (0..count.parse().unwrap()).map(once).map(|time| time.to_string()).collect();
        println!("{}", times.join(" "));
    }
}

pub struct Connection(BufReader<TcpStream>);

impl Connection {
    pub fn open(address: &str) -> Self {
        Self::new(TcpStream::connect(address).unwrap())
    }

    fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    /// Gives the body of the answer, which must be a 200.
    pub fn exchange(&mut self, request: &str) -> Vec<u8> {
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        let (head, body) = self.read().unwrap();
        assert!(head.starts_with("http/1.1 200"), "{head}{}", String::from_utf8_lossy(&body));
        body
    }

    /// One message's head, in lower case, and its body.
    fn read(&mut self) -> io::Result<(String, Vec<u8>)> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if self.0.read_line(&mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        head.make_ascii_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        self.0.read_exact(&mut body)?;
        Ok((head, body))
    }
}
