//! The host agent behind `tenuo-agent run`. See `docs/agent.md`.
//!
//! One thread, the keeper, owns the fences and decides everything. Discovery, the prover, the policy
//! audits and the confined middleware tell it what they find, and get the proofs in force back.

mod admin;
mod child;
pub mod config;
mod config_line;
pub mod confined;
mod findings;
mod granted;
mod keeper;
mod links;
mod open_policies;
pub mod policies;
mod prover;
mod sandbox;
pub mod status;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

pub use child::exit_status as child_exit_status;
pub use config::Config;
use keeper::{Keeper, Message};

use crate::audit::{self, Log, Writer};
use crate::fence::{self, Fences};
use crate::proof::relay::Publisher;
use crate::proof::{self, Host, NodeKey};
use crate::sys::netns::NetNs;
use crate::trouble::Trouble;
use crate::{discovery, keys, statefile};

/// How often the kernel's counts of attempts are moved into the log.
const COLLECT: Duration = Duration::from_millis(500);
const RELEASE_MEMORY: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] config::ConfigError),
    #[error(transparent)]
    Trust(#[from] crate::authority::policy::PolicyError),
    #[error("the middleware did not start; the lines above say why")]
    Middleware,
    #[error(transparent)]
    Fence(#[from] fence::Error),
    #[error(transparent)]
    State(#[from] statefile::StateError),
    #[error(transparent)]
    Key(#[from] keys::KeyError),
    #[error("cannot start the agent")]
    Start(#[from] io::Error),
}

/// Why the agent stopped. Its fences stay up either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Stop,
    /// `SIGHUP` came, and the configuration on disk is good.
    Reload,
}

/// Where the agent works.
pub struct Places {
    pub state_dir: PathBuf,
    pub pin_dir: PathBuf,
}

/// Runs until a signal. The caller must have one thread.
pub fn run(config: Config, places: &Places) -> Result<Ending, Error> {
    let fences = Arc::new(Fences::open(&places.pin_dir)?);
    let _only_agent = status::claim(&places.state_dir)?;
    let host = Host::probe();
    let node = Arc::new(NodeKey::open(&places.state_dir)?);
    let trust = policies::Trust::open(&config, &places.state_dir)?;
    let publishing = config.publish.as_ref().map(config::Publish::settings).transpose()?;
    fences.prepare()?;
    // Each sandbox takes a few descriptors, and there may be thousands.
    crate::sys::process::raise_descriptor_limit()?;

    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let entered = runtime.enter();
    let (inbox, messages) = mpsc::channel();
    let (in_force, proofs) = watch::channel(proof::relay::InForce::default());
    let (status, statuses) = watch::channel(Arc::default());
    let (health, healths) = watch::channel(child::Health::default());
    let log = Log::open(&places.state_dir).with_budget(config.events_budget_mib.get() << 20);
    let events = Arc::new(Writer::start(log.clone())?);

    forward_signals(config.path.clone(), &places.state_dir, inbox.clone())?;
    let (changes, mut discovered) = tokio::sync::mpsc::unbounded_channel();
    discovery::start(&config.discovery, &fences.list()?, &changes);
    let to_keeper = inbox.clone();
    tokio::spawn(async move {
        while let Some(change) = discovered.recv().await {
            let _ = to_keeper.send(Message::Discovered(change));
        }
    });
    let fails_to_publish = Arc::<AtomicBool>::default();
    if let Some(settings) = publishing {
        let (node, is_failing) = (node.clone(), fails_to_publish.clone());
        tokio::spawn(Publisher { settings, node, gate: config.gate, is_failing }.run(proofs.clone()));
    }
    let child = config.middleware.as_ref().map(|_| {
        let link = child::Link { proofs, health, events: events.clone(), inbox: inbox.clone() };
        tokio::spawn(child::supervise(config.clone(), places.state_dir.clone(), link))
    });
    tokio::spawn(admin::serve(
        config.admin_listen,
        statuses,
        healths.clone(),
        events.clone(),
        fails_to_publish,
    ));
    collect_forever(fences.clone(), log.clone())?;
    tokio::spawn(async {
        loop {
            tokio::time::sleep(RELEASE_MEMORY).await;
            tokio::task::spawn_blocking(crate::sys::heap::release_free_pages);
        }
    });

    let services = keeper::Services {
        prover: prover::start(fences.clone(), inbox.clone())?,
        policies: policies::Policies::start(&config, trust, places.state_dir.clone(), inbox.clone()),
        state_dir: places.state_dir.clone(),
        fences: fences.clone(),
        home: NetNs::current()?,
        health: healths,
        events,
        host,
        node,
        inbox,
        in_force,
        status,
    };
    // The keeper's end closes the channel of proofs, on which the middleware stops.
    let ending = Keeper::new(&config, services).run(&messages);
    drop(entered);
    if let Some(child) = child {
        let _ = runtime.block_on(child);
    }
    runtime.shutdown_timeout(Duration::from_secs(1));
    Trouble::new("collecting attempts").report(&audit::collect(&fences, &log));
    ending
}

fn forward_signals(
    config: Option<PathBuf>,
    state_dir: &Path,
    inbox: mpsc::Sender<Message>,
) -> io::Result<()> {
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let (mut signals, inbox, config) = (signal(kind)?, inbox.clone(), config.clone());
        let state_dir = state_dir.to_owned();
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                let (inbox, config, state_dir) = (inbox.clone(), config.clone(), state_dir.clone());
                // The runtime's one worker also renews the middleware's lease.
                tokio::task::spawn_blocking(move || {
                    let ending = match kind == SignalKind::hangup() {
                        true => Config::load(config.as_deref())
                            .and_then(|it| it.check(&state_dir))
                            .map(|()| Ending::Reload),
                        false => Ok(Ending::Stop),
                    };
                    match ending {
                        Ok(ending) => drop(inbox.send(Message::End(Ok(ending)))),
                        Err(error) => tracing::error!("not reloading: {}", crate::text::error_chain(&error)),
                    }
                });
            }
        });
    }
    Ok(())
}

fn collect_forever(fences: Arc<Fences>, log: Log) -> Result<(), Error> {
    let mut diagnostics = fences.diagnostics()?;
    std::thread::Builder::new().name("collect".into()).spawn(move || {
        let mut trouble = Trouble::new("collecting attempts");
        loop {
            trouble.report(&audit::collect(&fences, &log));
            diagnostics.flush();
            std::thread::sleep(COLLECT);
        }
    })?;
    Ok(())
}
