//! A workload for tests: it tries what it is told to, and prints `ok` or the name of the error.
//!
//! Each argument is one command. With none, commands come from stdin, one a line.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::socket::{MsgFlags, sendto};
use socket2::{Domain, Protocol, Socket, Type};
use tenuo_agent::sys::bpf::PinnedLink;

const PAYLOAD: &[u8] = b"tenuo-probe";
/// Only a dropped packet makes a probe wait this long.
const PATIENCE: Duration = Duration::from_secs(2);
static BROKEN: AtomicBool = AtomicBool::new(false);
thread_local! {
    static HELD: std::cell::Cell<Option<PinnedLink>> = const { std::cell::Cell::new(None) };
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let commands: Box<dyn Iterator<Item = String>> = match arguments.is_empty() {
        true => Box::new(io::stdin().lines().map_while(Result::ok)),
        false => Box::new(arguments.into_iter()),
    };
    let mut kept = Vec::new();
    for command in commands {
        match run(&command.split(' ').collect::<Vec<_>>(), &mut kept) {
            Ok(()) => println!("ok"),
            Err(error) => match error.raw_os_error() {
                Some(errno) => println!("{:?}", nix::Error::from_raw(errno)),
                None => println!("{:?}", error.kind()),
            },
        }
    }
}

fn run(words: &[&str], kept: &mut Vec<Socket>) -> io::Result<()> {
    let at = |text: &str| text.parse::<SocketAddr>().unwrap();
    let udp = |to: SocketAddr| UdpSocket::bind(if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" });
    match *words {
        ["tcp", to] => TcpStream::connect_timeout(&at(to), PATIENCE)?.write_all(PAYLOAD),
        // Sends a request, given in hex, and succeeds if the answer is a 200.
        ["http", to, request] => {
            let (mut stream, mut answer) = (TcpStream::connect(at(to))?, Vec::new());
            stream.write_all(&const_hex::decode(request).unwrap())?;
            stream.read_to_end(&mut answer)?;
            answer.starts_with(b"HTTP/1.1 200").ok_or(io::ErrorKind::PermissionDenied.into())
        }
        ["udp", to] => udp(at(to))?.send_to(PAYLOAD, at(to)).map(drop),
        ["udp-connect", to] => udp(at(to))?.connect(at(to)),
        ["raw", protocol, to] => {
            let protocol = Protocol::from(protocol.parse::<i32>().unwrap());
            Socket::new(Domain::for_address(at(to)), Type::RAW, Some(protocol))?
                .send_to(PAYLOAD, &at(to).into())
                .map(drop)
        }
        ["frame", link, bytes] => {
            let mut links = nix::ifaddrs::getifaddrs()?.filter(|entry| entry.interface_name == link);
            let link = links.find_map(|entry| entry.address?.as_link_addr().copied()).unwrap();
            let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
            Ok(sendto(socket.as_raw_fd(), &const_hex::decode(bytes).unwrap(), &link, MsgFlags::empty())
                .map(drop)?)
        }
        ["keep-udp", to] => {
            let socket = udp(at(to))?;
            socket.connect(at(to))?;
            kept.push(socket.into());
            Ok(())
        }
        ["keep-tcp", to] => TcpStream::connect(at(to)).map(|stream| kept.push(stream.into())),
        ["send-kept"] => kept.iter().try_for_each(|socket| socket.send(PAYLOAD).map(drop)),
        ["listen", on] => TcpListener::bind(at(on)).map(|listener| kept.push(listener.into())),
        // Sends the payload to whoever connects, for ever.
        ["greet", on] => TcpListener::bind(at(on))?.incoming().try_for_each(|peer| peer?.write_all(PAYLOAD)),
        // Sends `count` datagrams, spread over `ports` ports, whatever becomes of them.
        ["flood", count, ports, to] => {
            let (socket, to, ports) = (udp(at(to))?, at(to), ports.parse::<u64>().unwrap());
            for index in 0..count.parse::<u64>().unwrap() {
                let _ = socket.send_to(PAYLOAD, (to.ip(), to.port() + (index % ports) as u16));
            }
            Ok(())
        }
        // Repeats a command from now on.
        ["repeat", ref command @ ..] => {
            let command = command.join(" ");
            std::thread::spawn(move || {
                loop {
                    let _ = run(&command.split(' ').collect::<Vec<_>>(), &mut Vec::new());
                    std::thread::sleep(Duration::from_micros(200));
                }
            });
            Ok(())
        }
        ["echo", on] => {
            let listener = TcpListener::bind(at(on))?;
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    std::thread::spawn(move || io::copy(&mut &stream, &mut &stream));
                }
            });
            Ok(())
        }
        // Talks with an `echo` from now on, over one connection. `talking` says whether all such still do.
        ["talk", to] => {
            let mut stream = TcpStream::connect(at(to))?;
            stream.set_read_timeout(Some(10 * PATIENCE))?;
            std::thread::spawn(move || {
                while stream.write_all(b".").and_then(|()| stream.read_exact(&mut [0])).is_ok() {
                    std::thread::sleep(Duration::from_millis(1));
                }
                BROKEN.store(true, Ordering::Relaxed);
            });
            Ok(())
        }
        ["talking"] if BROKEN.load(Ordering::Relaxed) => Err(io::ErrorKind::BrokenPipe.into()),
        ["talking"] => Ok(()),
        // Becomes an ordinary user, with no capabilities and no way to get any.
        ["confine"] => tenuo_agent::confine::User { uid: 1500, gid: 1500 }.assume(),
        ["chroot", dir] => Ok(nix::unistd::chroot(dir)?),
        // Takes on the confinement of the agent's child, with this folder as its own.
        ["become-middleware", own] => {
            let user = tenuo_agent::confine::User { uid: 60_707, gid: 60_707 };
            tenuo_agent::agent::confined::confinement(user, &[own.into()]).apply().map_err(io::Error::other)
        }
        ["read", path] => std::fs::read(path).map(drop),
        ["append", path] => std::fs::File::options().append(true).open(path).map(drop),
        ["fork"] => tenuo_agent::sys::process::Fork::PLAIN.run(|| 0).map(drop),
        ["spawn", program] => std::process::Command::new(program).status().map(drop),
        ["exec", program] => {
            Err(std::os::unix::process::CommandExt::exec(&mut std::process::Command::new(program)))
        }
        ["load-program"] => match aya::sys::is_program_supported(aya::programs::ProgramType::SchedClassifier)
        {
            Err(aya::programs::ProgramError::SyscallError(error)) => Err(error.io_error),
            result => result.map(|loads| assert!(loads)).map_err(io::Error::other),
        },
        ["hold", pin] => PinnedLink::open(pin.as_ref()).map(|link| HELD.set(Some(link))),
        ["detach-held"] => HELD.take().unwrap().detach(),
        ["enter", pid] => tenuo_agent::sys::netns::NetNs::of_process(pid.parse().unwrap())?.enter(),
        ["unix", path] => std::os::unix::net::UnixStream::connect(path)?.write_all(PAYLOAD),
        ["write-stderr"] => io::stderr().write_all(PAYLOAD),
        ["keep-vsock"] => Socket::new(Domain::VSOCK, Type::STREAM, None).map(|socket| kept.push(socket)),
        // Leaves them to a thread that has a table of descriptors to itself.
        ["hide-kept"] => {
            let (done, hidden) = std::sync::mpsc::channel();
            std::thread::spawn(move || {
                done.send(nix::sched::unshare(nix::sched::CloneFlags::CLONE_FILES)).unwrap();
                std::thread::sleep(std::time::Duration::MAX);
            });
            Ok(hidden.recv().unwrap().map(|()| kept.clear())?)
        }
        ["rename-badly"] => Ok(nix::sys::prctl::set_name(c"\xff")?),
        ["stay"] => loop {
            std::thread::park();
        },
        _ => panic!("unknown command {words:?}"),
    }
}
