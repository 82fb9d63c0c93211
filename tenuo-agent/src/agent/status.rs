//! The host at a glance. A running agent keeps it in a file; without one, it is read from the kernel.

use std::fmt;
use std::fs::{self, File, TryLockError};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::discovery::Runtime;
use crate::fence::{Counters, Mode, Origin, Record, Unfenced};
use crate::proof::{Claims, Verdict};
use crate::sandbox_id::SandboxId;
use crate::statefile::{self, StateError, Stored};
use crate::userfile::FileError;

const FILE: &str = "status.json";
const LOCK: &str = "agent.lock";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// `None` if no agent runs.
    pub agent: Option<Agent>,
    pub sandboxes: Vec<Row>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Agent {
    pub pid: u32,
    pub mode: Mode,
    pub middleware: Option<Middleware>,
    pub runtimes: Vec<Runtime>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Middleware {
    pub listen: SocketAddr,
    /// Why it is not ready.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub id: SandboxId,
    pub name: Option<String>,
    pub origin: Origin,
    pub state: State,
    pub topology: Option<String>,
    pub mode: Option<Mode>,
    /// The verdicts are `None` while a proof is being made.
    pub verdict: Option<Verdict>,
    pub kernel: Option<Verdict>,
    pub policy: Option<Verdict>,
    /// Whether the gate is open; `None` if there is no gate.
    pub calls_allowed: Option<bool>,
    pub denied: u64,
    pub housekeeping: u64,
    pub unrecorded: u64,
    pub unfenced: Option<Unfenced>,
    /// From the runtime's event until the fence was up.
    pub fenced_in_us: Option<u64>,
    /// What keeps the verdict from `closed`, and what to do about it.
    pub problems: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Fenced,
    Waiting,
    Unfenced,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Row {
    pub fn new(
        id: SandboxId,
        origin: Origin,
        state: State,
        record: Option<&Record>,
        claims: Option<&Claims>,
        counters: Counters,
    ) -> Self {
        Self {
            id,
            name: None,
            origin,
            state,
            topology: record.map(|record| record.topology.name().into()),
            mode: record.map(|record| record.mode),
            verdict: claims.map(|claims| claims.verdict),
            kernel: claims.map(|claims| claims.kernel.verdict),
            policy: claims.map(|claims| claims.policy.verdict),
            calls_allowed: None,
            denied: counters.denied,
            housekeeping: counters.housekeeping,
            unrecorded: counters.unrecorded,
            unfenced: record.map(|record| record.unfenced),
            fenced_in_us: None,
            problems: claims.map(Claims::problems).unwrap_or_default(),
        }
    }
}

impl Stored for Status {
    const FORMAT: &str = "tenuo-agent.status.v1";
}

impl Status {
    /// What the agent of this state folder last reported; `None` if none runs, or it has not reported yet.
    pub fn of_running_agent(state_dir: &Path) -> io::Result<Option<Self>> {
        let read = || match File::open(state_dir.join(LOCK))?.try_lock_shared() {
            Err(TryLockError::WouldBlock) => match statefile::read(&state_dir.join(FILE)) {
                Err(StateError::File(FileError::Read { source, .. })) => Err(source),
                status => status.map_err(io::Error::other),
            },
            result => result.map(|()| None).map_err(io::Error::from),
        };
        read().or_else(
            |error: io::Error| if error.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(error) },
        )
    }

    /// The id of the one sandbox that has this name, unless another has it as its id.
    pub fn id_named(&self, name: &SandboxId) -> Option<&SandboxId> {
        let is_it =
            |row: &&Row| row.name.as_ref().is_some_and(|it| it.rsplit('/').next() == Some(name.as_str()));
        let mut named = self.sandboxes.iter().filter(is_it);
        let only = named.next().filter(|_| named.next().is_none())?;
        self.sandboxes.iter().all(|row| row.id != *name).then_some(&only.id)
    }

    /// It is worth nothing after a crash, so it is not synced.
    pub(super) fn store(&self, state_dir: &Path) -> io::Result<()> {
        let new = state_dir.join(FILE).with_extension("new");
        fs::write(&new, statefile::to_json(self)?)?;
        fs::set_permissions(&new, fs::Permissions::from_mode(0o640))?;
        fs::rename(new, state_dir.join(FILE))
    }
}

/// Makes the caller the state folder's only agent, until the result is dropped.
pub(super) fn claim(state_dir: &Path) -> Result<File, StateError> {
    // The middleware's user must get through it to its own folders.
    let open_up = || {
        fs::DirBuilder::new().recursive(true).mode(0o755).create(state_dir)?;
        fs::set_permissions(
            state_dir,
            fs::Permissions::from_mode(fs::metadata(state_dir)?.permissions().mode() | 0o011),
        )
    };
    open_up().map_err(statefile::write_error(state_dir))?;
    // `status` takes the lock for a moment to see whether an agent has it.
    let lock = statefile::lock(&state_dir.join(LOCK)).or_else(|_| {
        std::thread::sleep(std::time::Duration::from_millis(50));
        statefile::lock(&state_dir.join(LOCK))
    })?;
    let _ = fs::remove_file(state_dir.join(FILE));
    Ok(lock)
}
