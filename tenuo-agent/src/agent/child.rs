//! Starts the confined middleware, keeps it running, and talks to it over its stdin and stdout.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, ChildStdout, Command};
use tokio::sync::watch;

use super::granted::Granted;
use super::keeper::Message;
use super::{Config, Error, findings};
use crate::audit::{Event, Writer};
use crate::authority::OpenError;
use crate::middleware::ServeError;
use crate::proof::relay::InForce;
use crate::proof::{ClaimsHash, Proof};
use crate::text::Printable;

const MAX_LINE: u64 = 1 << 20;
/// The pause before a new start. It doubles with each that fails.
const RESTART: Duration = Duration::from_millis(500);
const MAX_RESTART: Duration = Duration::from_secs(4);
/// The child's exit status when its configuration is good, and the disk or the replay store is not.
const TRY_AGAIN: u8 = 3;
/// The child lets calls in progress finish, and writes a last checkpoint.
const GRACE: Duration = Duration::from_secs(5);

/// One JSON line to the child. Each also renews the gate's lease.
#[derive(Default, Serialize, Deserialize)]
pub struct Order {
    /// Proofs that the child has not been sent yet.
    pub new: Vec<Arc<Proof>>,
    /// `None` if they are the same as before.
    pub in_force: Option<Vec<ClaimsHash>>,
}

/// One JSON line from the child.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Event(Box<Event>),
    Health(Health),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Health {
    pub is_running: bool,
    /// Why it should get no calls.
    pub problem: Option<String>,
    /// In Prometheus's text format.
    pub metrics: String,
}

impl Default for Health {
    fn default() -> Self {
        Self { is_running: false, problem: Some("it is not running".into()), metrics: String::new() }
    }
}

pub struct Link {
    pub proofs: watch::Receiver<InForce>,
    pub health: watch::Sender<Health>,
    pub events: Arc<Writer>,
    pub inbox: mpsc::Sender<Message>,
}

/// Ends when the keeper does, or if the child's first start fails for a cause that will not pass.
pub async fn supervise(config: Config, state_dir: PathBuf, mut link: Link) {
    let (mut has_run, mut pause) = (false, RESTART);
    loop {
        let mut replaced = None;
        let ending = run_once(&config, &state_dir, &mut link, &mut replaced).await;
        let was_running = link.health.send_replace(Health::default()).is_running;
        has_run |= was_running;
        if link.proofs.has_changed().is_err() {
            return;
        }
        if let Some(path) = replaced {
            tracing::info!("{} was replaced, so the middleware is started again", Printable(path.display()));
            continue;
        }
        let may_pass = |status: &ExitStatus| status.code().is_none_or(|code| code == i32::from(TRY_AGAIN));
        if !has_run && !ending.as_ref().is_ok_and(may_pass) {
            let _ = link.inbox.send(Message::End(Err(Error::Middleware)));
            return;
        }
        let how = ending.map_or_else(|error| error.to_string(), |status| status.to_string());
        tracing::error!("the middleware ended ({how}), and is started again");
        if was_running {
            link.events.send(Event::finding(None, findings::middleware_ended(&how)));
        }
        pause = if was_running { RESTART } else { MAX_RESTART.min(2 * pause) };
        tokio::time::sleep(pause).await;
    }
}

/// The status that the child ends with after this error.
pub fn exit_status(error: &(dyn std::error::Error + 'static)) -> u8 {
    let is_shortage = |cause: &(dyn std::error::Error + 'static)| {
        let code = cause.downcast_ref().and_then(io::Error::raw_os_error);
        let kind = cause.downcast_ref().map(io::Error::kind);
        matches!(code, Some(libc::EMFILE | libc::ENFILE))
            || matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
    };
    let is_store =
        matches!(error.downcast_ref(), Some(ServeError::Open(OpenError::Replay(it))) if it.may_pass());
    let mut causes = std::iter::successors(Some(error), |&error| error.source());
    if is_store || causes.any(is_shortage) { TRY_AGAIN } else { 2 }
}

/// It ends the child if a file that the child is tied to is `replaced`.
async fn run_once(
    config: &Config,
    state_dir: &Path,
    link: &mut Link,
    replaced: &mut Option<PathBuf>,
) -> io::Result<ExitStatus> {
    let granted = Granted::now(config);
    let mut command = Command::new("/proc/self/exe");
    command.arg0("tenuo-agent").args(["run", "--confined-middleware", "--mode"]);
    command.arg(format!("{:?}", config.mode)).arg("--config").args(&config.path);
    command.env("TENUO_STATE_DIR", state_dir).env_remove("NOTIFY_SOCKET");
    // In a group of its own, so that only we end it when the terminal is interrupted.
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).kill_on_drop(true).spawn()?;
    let (stdin, stdout) = child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
    let listen = listen(stdout, &link.health, &link.events, &link.inbox);
    tokio::pin!(listen);
    tokio::select! {
        result = &mut listen => result?,
        path = granted.replacement(config, state_dir, &link.health) => {
            *replaced = Some(path);
            tokio::time::timeout(GRACE, listen).await??
        }
        _ = order(stdin, &mut link.proofs) => tokio::time::timeout(GRACE, listen).await??,
    }
    tokio::time::timeout(GRACE, child.wait()).await?
}

async fn order(mut child: ChildStdin, proofs: &mut watch::Receiver<InForce>) -> io::Result<()> {
    let mut sent = HashSet::new();
    while proofs.changed().await.is_ok() {
        let in_force = proofs.borrow_and_update().clone();
        let hashes: HashSet<_> = in_force.iter().map(|proof| proof.seal.claims_hash).collect();
        let new = in_force.iter().filter(|proof| !sent.contains(&proof.seal.claims_hash)).cloned().collect();
        let order = Order { new, in_force: (hashes != sent).then(|| hashes.iter().copied().collect()) };
        child.write_all((serde_json::to_string(&order)? + "\n").as_bytes()).await?;
        sent = hashes;
    }
    Ok(())
}

/// The child parses hostile input, so what it says is bounded, and is only ever stored or shown.
async fn listen(
    child: ChildStdout,
    health: &watch::Sender<Health>,
    events: &Writer,
    inbox: &mpsc::Sender<Message>,
) -> io::Result<()> {
    let (mut lines, mut line) = (BufReader::new(child), Vec::new());
    while (&mut lines).take(MAX_LINE).read_until(b'\n', &mut line).await? > 0 {
        match serde_json::from_slice(&line)? {
            Report::Event(event) => events.send(*event),
            Report::Health(now) => {
                if !health.send_replace(now).is_running {
                    let _ = inbox.send(Message::MiddlewareChanged);
                }
            }
        }
        line.clear();
    }
    Ok(())
}
