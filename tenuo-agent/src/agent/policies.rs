//! Follows each sandbox's OpenShell policy, and audits it against the trust policy.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::config::{Config, OWN_DIR, OpenShell};
use super::keeper::{Message, Serial};
use super::open_policies::{OpenPolicies, has_lost_sight};
use super::sandbox::Sandbox;
use crate::authority::policy::{self as trust, LivePolicy};
use crate::fence::Origin;
use crate::openshell::policy::{self, Policy, PolicyError};
use crate::proof::policy::Protected;
use crate::proof::{PolicyPart, Verdict};
use crate::sandbox_id::SandboxId;
use crate::text::error_chain;
use crate::userfile;

/// A change is noticed within this time plus a turn at the CLI and its answer.
const POLL: Duration = Duration::from_secs(5);
const CLI_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_QUEUE: Duration = Duration::from_secs(4);
const CLIS_AT_ONCE: usize = 4;
/// An embedded sandbox is fenced a moment before it can be found.
const EMBEDDED_START: Duration = Duration::from_millis(500);
/// How long the addresses of an audit are believed.
const RESOLVE_AGAIN: Duration = Duration::from_secs(60);
/// How often the open policies of sandboxes that left the trust policy are forgotten.
const PRUNE: Duration = Duration::from_secs(60);

/// A sandbox's policy part.
#[derive(Clone, PartialEq)]
pub struct Audited {
    pub part: PolicyPart,
    /// Whether calls of this sandbox can be allowed at all.
    pub is_trusted: bool,
}

/// The trust policy, under the same rules as in the middleware, so that both have the same one in force.
pub struct Trust(Arc<LivePolicy>);

impl Trust {
    pub fn open(config: &Config, state_dir: &Path) -> Result<Option<Self>, super::Error> {
        let open = |(source, sees_results)| LivePolicy::open(source, &state_dir.join(OWN_DIR), sees_results);
        Ok(config.enforced_trust()?.map(open).transpose()?.map(|policy| Self(Arc::new(policy))))
    }

    async fn follow(self, current: watch::Sender<Option<Arc<trust::Policy>>>, open: OpenPolicies) {
        let publish = || {
            let now = self.0.current();
            current.send_if_modified(|known| {
                known.replace(now.clone()).is_none_or(|old| !Arc::ptr_eq(&old, &now))
            });
        };
        let prune = async {
            let mut unlisted = HashSet::new();
            loop {
                sleep(PRUNE).await;
                let policy = self.0.current();
                unlisted = open.prune(|id| policy.sandbox(id).is_some(), &unlisted);
            }
        };
        tokio::join!(self.0.follow(publish), prune);
    }
}

pub struct Policies(Arc<Shared>);

struct Shared {
    openshell: OpenShell,
    /// Whether any call depends on a proof from this host.
    is_needed: bool,
    state_dir: PathBuf,
    trust: watch::Sender<Option<Arc<trust::Policy>>>,
    clis: Semaphore,
    inbox: mpsc::Sender<Message>,
}

impl Policies {
    pub fn start(
        config: &Config,
        trust: Option<Trust>,
        state_dir: PathBuf,
        inbox: mpsc::Sender<Message>,
    ) -> Self {
        let current = watch::Sender::new(trust.as_ref().map(|trust| trust.0.current()));
        if let Some(trust) = trust {
            tokio::spawn(trust.follow(current.clone(), OpenPolicies::new(&state_dir)));
        }
        let is_needed = config.middleware.is_some() || config.publish.is_some();
        let (openshell, clis) = (config.openshell.clone(), Semaphore::new(CLIS_AT_ONCE));
        Self(Arc::new(Shared { openshell, is_needed, state_dir, trust: current, clis, inbox }))
    }

    /// Tells the keeper the sandbox's policy part, and each change of it, until the result is dropped.
    pub fn follow(&self, serial: Serial, sandbox: &Sandbox) -> AbortOnDropHandle<()> {
        let (shared, id, name) = (self.0.clone(), sandbox.id.clone(), sandbox.name.clone());
        if sandbox.origin != Origin::Command && sandbox.key.is_none() {
            // Without its name the policy would be `unknown`, which lets calls through whatever it says.
            let part = PolicyPart::unknown("its runtime has not reported it since the agent started");
            let _ =
                shared.inbox.send(Message::Audited(serial, Box::new(Audited { part, is_trusted: false })));
            return AbortOnDropHandle::new(tokio::spawn(async {}));
        }
        let mut follower = Follower { serial, last: None, audited: None };
        AbortOnDropHandle::new(tokio::spawn(async move {
            let mut trust = shared.trust.subscribe();
            loop {
                let policy = trust.borrow_and_update().clone();
                let audited = follower.audit(&shared, policy.as_deref(), &id, name.as_deref()).await;
                follower.tell(&shared, audited);
                // The trust policy changes with each new sandbox, which is no reason to run the CLI for all.
                let servers = |trust: &Option<Arc<trust::Policy>>| protected(trust.as_ref()?, &id);
                let audited = servers(&policy);
                let _ = timeout(POLL, trust.wait_for(|now| servers(now) != audited)).await;
            }
        }))
    }
}

struct Follower {
    serial: Serial,
    last: Option<Audited>,
    /// What the last audit was of, and when.
    audited: Option<(Arc<Policy>, Option<BTreeSet<Protected>>, Instant)>,
}

impl Follower {
    fn tell(&mut self, shared: &Shared, audited: Audited) {
        if self.last.replace(audited.clone()).as_ref() != Some(&audited) {
            let _ = shared.inbox.send(Message::Audited(self.serial, Box::new(audited)));
        }
    }

    /// Waits for a turn at the CLI. A `closed` that grows old meanwhile is withdrawn.
    async fn turn<'a>(&mut self, shared: &'a Shared) -> Option<SemaphorePermit<'a>> {
        let mut turn = pin!(shared.clis.acquire());
        if let Ok(turn) = timeout(MAX_QUEUE, &mut turn).await {
            return turn.ok();
        }
        if self.last.as_ref().is_some_and(|last| last.part.verdict == Verdict::Closed) {
            let why =
                "OpenShell's CLI cannot keep up with this host's sandboxes; run fewer, or check its gateway";
            self.audited = None;
            self.tell(shared, Audited { part: PolicyPart::unknown(why), is_trusted: true });
        }
        turn.await.ok()
    }

    async fn audit(
        &mut self,
        shared: &Shared,
        trust: Option<&trust::Policy>,
        id: &SandboxId,
        name: Option<&str>,
    ) -> Audited {
        let protected = match trust.map(|trust| protected(trust, id)) {
            Some(Some(protected)) => Some(protected),
            None if shared.is_needed => None,
            unlisted => {
                self.audited = None;
                let why = match unlisted {
                    Some(_) => {
                        "the trust policy does not list this sandbox; add it with `tenuo-agent policy add`"
                    }
                    None => "no trust policy is configured, so no server is protected",
                };
                return Audited { part: PolicyPart::unknown(why), is_trusted: false };
            }
        };
        let last = self.last.as_ref().filter(|last| last.is_trusted).map(|last| last.part.clone());
        let open = OpenPolicies::new(&shared.state_dir);
        let last = last.or_else(|| open.recall(id));
        let was = last.clone();
        let fetch = async {
            if self.last.is_none() && name.is_none() {
                let _ = timeout(EMBEDDED_START, embedded(&shared.state_dir, id)).await;
            }
            let is_asked = name.is_some() && shared.openshell.policy_file.is_none();
            let _turn = if is_asked { self.turn(shared).await } else { None };
            fetch(&shared.openshell, &shared.state_dir, id, name).await
        };
        let part = match (fetch.await, last) {
            (Ok((_, policy)), Some(last)) if self.is_current(&policy, &protected) => last,
            (Ok((source, policy)), last) => {
                let registration = shared.openshell.middleware_name.clone();
                self.audited = Some((policy.clone(), protected.clone(), Instant::now()));
                let copy = policy.clone();
                let audit =
                    spawn_blocking(move || PolicyPart::of(source, &copy, protected, &registration, false));
                let part = audit.await.unwrap_or_else(|error| PolicyPart::unknown(error.to_string()));
                last.filter(|last| has_lost_sight(last, &part, &policy)).unwrap_or(part)
            }
            // Losing sight of an open policy must not open the gate.
            (Err(_), Some(last)) if last.verdict == Verdict::Open => last,
            (Err(why), _) => {
                self.audited = None;
                PolicyPart::unknown(why)
            }
        };
        open.note(id, &part, was.as_ref() != Some(&part)).await;
        Audited { part, is_trusted: true }
    }

    fn is_current(&self, policy: &Policy, protected: &Option<BTreeSet<Protected>>) -> bool {
        self.audited.as_ref().is_some_and(|(was, were, at)| {
            **was == *policy && were == protected && at.elapsed() < RESOLVE_AGAIN
        })
    }
}

async fn embedded(state_dir: &Path, id: &SandboxId) {
    while matches!(crate::sandbox::find(state_dir, id), Ok(None)) {
        sleep(Duration::from_millis(10)).await;
    }
}

/// The servers that a trust policy protects for a sandbox; `None` if it does not list the sandbox.
pub fn protected(trust: &trust::Policy, id: &SandboxId) -> Option<BTreeSet<Protected>> {
    Some(trust.sandbox(id)?.entry.destinations.iter().map(Protected::from).collect())
}

/// A sandbox's effective policy and where it came from, or why it cannot be had.
pub async fn fetch(
    openshell: &OpenShell,
    state_dir: &Path,
    id: &SandboxId,
    name: Option<&str>,
) -> Result<(String, Arc<Policy>), String> {
    let failed = |error: &(dyn std::error::Error + 'static)| {
        format!("OpenShell's policy cannot be read: {}", error_chain(error).0)
    };
    let read = |path: &Path| read_shared(path).map_err(|error| failed(&error));
    if let Some(embedded) = crate::sandbox::find(state_dir, id).ok().flatten() {
        return Ok((
            format!("the policy in force, from {}", embedded.policy_file.display()),
            read(&embedded.policy_in_force)?,
        ));
    }
    if let Some(path) = &openshell.policy_file {
        return Ok((format!("the file {}", path.display()), read(path)?));
    }
    let name =
        name.ok_or("no OpenShell policy was given, and the sandbox has no name to ask OpenShell for one")?;
    let cli = openshell.cli().map_err(|error| failed(&error))?;
    let policy = timeout(CLI_TIMEOUT, cli.policy(name, id)).await.map_err(|error| failed(&error))?;
    let policy = policy.map_err(|error| failed(&error))?;
    Ok((format!("the effective policy of {name}, from OpenShell"), policy.into()))
}

/// Reads a policy's file each time, and parses it only if no sandbox has a policy of that text.
fn read_shared(path: &Path) -> Result<Arc<Policy>, PolicyError> {
    static PARSED: Mutex<BTreeMap<String, Weak<Policy>>> = Mutex::new(BTreeMap::new());
    let text = userfile::read_text(path, policy::MAX_BYTES)?;
    let mut parsed = PARSED.lock();
    if let Some(known) = parsed.get(&text).and_then(Weak::upgrade) {
        return Ok(known);
    }
    let policy = Policy::parse(&text).map_err(|source| PolicyError::Invalid { path: path.into(), source })?;
    let policy = Arc::new(policy);
    parsed.retain(|_, policy| policy.strong_count() > 0);
    parsed.insert(text, Arc::downgrade(&policy));
    Ok(policy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_closed_that_waits_too_long_for_the_cli_is_withdrawn_and_an_open_is_not() {
        let told = async |verdict, free_turns| {
            let (inbox, messages) = mpsc::channel();
            let shared = Shared {
                openshell: OpenShell::default(),
                is_needed: true,
                state_dir: PathBuf::new(),
                trust: watch::Sender::new(None),
                clis: Semaphore::new(free_turns),
                inbox,
            };
            let last = Audited { part: PolicyPart { verdict, ..PolicyPart::unknown("") }, is_trusted: true };
            let mut follower = Follower { serial: 0, last: Some(last), audited: None };
            let mut turn = pin!(follower.turn(&shared));
            // Its own timer is started first, and so is due when this one is.
            if futures_util::poll!(&mut turn).is_pending() {
                sleep(MAX_QUEUE).await;
                assert!(futures_util::poll!(&mut turn).is_pending());
            }
            let Ok(Message::Audited(_, audited)) = messages.try_recv() else { return None };
            Some(audited.part.verdict)
        };
        let all = tokio::join!(told(Verdict::Closed, 1), told(Verdict::Closed, 0), told(Verdict::Open, 0));
        assert_eq!(all, (None, Some(Verdict::Unknown), None));
    }
}
