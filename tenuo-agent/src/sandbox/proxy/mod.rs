//! The proxy: the only way out of a sandbox. It runs confined, and dials from the caller's namespace.

pub mod credentials;
mod exchange;
pub mod framing;
mod middleware;
mod payload;
mod refusal;
mod session;
mod tls;
mod tunnel;
mod upstream;

use std::io;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::Pid;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, watch};

use self::middleware::Middlewares;
use self::payload::Room;
pub use self::refusal::Refusal;
use self::session::Session;
use self::tls::Tls;
pub use self::upstream::Destination;
use super::error::{Result, Step};
use super::link::{Link, Question};
use super::rules::{Provided, Rules};
use super::spec::{Credential, Spec};
use crate::audit::Event;
use crate::confine::{Access, Confinement, Grant, Profile, User};
use crate::openshell::policy::{MAX_BYTES, Policy};
use crate::sandbox_id::SandboxId;
use crate::sys::process::{self, Fork};

/// More connections than this wait to be accepted.
const MAX_CONNECTIONS: usize = 1024;
/// For a request's head, an idle connection's next request, and a body that must be read whole.
const PATIENCE: Duration = Duration::from_secs(30);

/// A request's or a response's body, streamed or whole.
type Body = http_body_util::combinators::UnsyncBoxBody<bytes::Bytes, hyper::Error>;

/// One side's ends of the links between the keeper and the proxy.
pub(super) struct Links {
    /// The proxy sends a `Result<String>` with its CA. Then it gets each new policy, and answers with a `bool`.
    pub control: Link,
    pub questions: Link,
    pub events: Link,
}

struct Proxy {
    id: SandboxId,
    rules: watch::Receiver<Arc<Rules>>,
    /// Each with its secret.
    credentials: Vec<(Credential, String)>,
    room: Room,
    middlewares: Middlewares,
    tls: Tls,
    questions: Arc<Mutex<Link>>,
    events: Link,
}

/// Starts the proxy's process. `roots` are the PEM certificates that it trusts.
pub(super) fn start(
    spec: &Spec,
    rules: &Arc<Rules>,
    roots: &[u8],
    listener: TcpListener,
) -> Result<(Pid, Links)> {
    let (control, questions, events) = (Link::pair()?, Link::pair()?, Link::pair()?);
    let ours = Links { control: control.0, questions: questions.0, events: events.0 };
    let Links { control, questions, events } =
        Links { control: control.1, questions: questions.1, events: events.1 };
    let ends = [control.descriptor(), questions.descriptor(), events.descriptor()];
    let secrets: Vec<_> = spec.credential_files().collect();
    let keep = ends.iter().map(AsFd::as_fd).chain(secrets.iter().map(AsFd::as_fd));
    let keep: Vec<_> = keep.chain([listener.as_fd()]).collect();
    let child = Fork::keeping(&keep).run(|| {
        let prepare = || -> Result<_> {
            let read = |credential: &Credential| Ok((credential.clone(), credential.read_secret()?));
            let credentials = spec.credentials.iter().map(read).collect::<Result<_>>()?;
            confine()?;
            Ok((credentials, Tls::new(&spec.id, roots).step("make the sandbox's CA")?))
        };
        let prepared = prepare();
        let sent = control.send(&prepared.as_ref().map(|(_, tls)| tls.ca_pem()));
        let (Ok((credentials, tls)), Ok(())) = (prepared, sent) else { return 1 };
        let (publish, rules) = watch::channel(rules.clone());
        let provided = spec.provided();
        std::thread::spawn(move || take_policies(control, &provided, &publish));
        let (id, questions) = (spec.id.clone(), Arc::new(questions.into()));
        let proxy = Proxy {
            id,
            rules,
            credentials,
            room: Room::new(),
            middlewares: Middlewares::new(&spec.middlewares),
            tls,
            questions,
            events,
        };
        let Err(error) = listener.try_clone().and_then(|listener| Arc::new(proxy).serve(listener));
        tracing::error!("the sandbox's proxy has stopped: {error}");
        1
    });
    Ok((child.step("start the proxy")?, ours))
}

/// It reads only what resolving a name takes.
fn confine() -> Result<()> {
    process::raise_descriptor_limit().step("raise the limit on open files")?;
    // A rule is tied to a file, and resolv.conf is often replaced, so its folder gets the rule.
    let resolver =
        Path::new("/etc/resolv.conf").canonicalize().ok().and_then(|file| Some(file.parent()?.to_owned()));
    let folders = resolver.into_iter().chain(["/etc".into()]).filter(|folder| folder.exists());
    let grants = folders.map(|folder| Grant::new(folder, Access::Read)).collect();
    super::keeper::confine_child(&Confinement { user: User::NOBODY, grants, profile: Profile::Service })
}

fn take_policies(mut control: Link, provided: &Provided, publish: &watch::Sender<Arc<Rules>>) {
    // JSON spells a byte with up to six.
    while let Ok(text) = control.receive_up_to::<String>(6 * MAX_BYTES) {
        let rules = Policy::parse(&text).ok().and_then(|policy| Rules::compile(policy, provided).ok());
        if control.send(&rules.map(|rules| publish.send_replace(rules)).is_some()).is_err() {
            return;
        }
    }
}

impl Proxy {
    fn serve(self: Arc<Self>, listener: TcpListener) -> io::Result<!> {
        listener.set_nonblocking(true)?;
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(64).build()?;
        runtime.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
            loop {
                let place = places.clone().acquire_owned().await.map_err(io::Error::other)?;
                match listener.accept().await {
                    Ok((stream, peer)) => {
                        drop(tokio::spawn(Session::accept(self.clone(), stream, peer.port(), place)))
                    }
                    // Out of descriptors or memory, which closing connections will cure.
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        })
    }

    fn rules(&self) -> Arc<Rules> {
        self.rules.borrow().clone()
    }

    async fn ask<T: DeserializeOwned + Send + 'static>(&self, question: Question) -> io::Result<T> {
        let questions = self.questions.clone();
        let ask = move || {
            let mut keeper = questions.lock();
            keeper.send(&question).and_then(|()| keeper.receive())
        };
        tokio::task::spawn_blocking(ask).await?
    }

    /// Blocks while the log is far behind, so that nothing passes unrecorded.
    fn record(&self, event: &Event) {
        if self.events.send(event).is_err() {
            std::process::exit(1);
        }
    }
}
