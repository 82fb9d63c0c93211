//! Docker and Podman, through the API that they share.
//!
//! An engine says only that a container has started. Its links and its end are followed in the kernel,
//! so a sandbox stays known while its engine is away.

mod container;
mod follow;
mod layout;
mod socket;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bollard::Docker;
use bollard::errors::Error;
use bollard::query_parameters::{EventsOptions, ListContainersOptions};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;

use super::{Change, Key, Runtime, RuntimeState};
use crate::fence::Origin;
use container::{Container, ID_LABEL};
pub use socket::Socket;

/// How soon an engine that is away is tried again.
const RETRY: Duration = Duration::from_millis(250);
const REQUEST_TIMEOUT_SECONDS: u64 = 10;
/// How many containers are inspected at once.
const CONCURRENCY: usize = 32;

pub fn start(docker: &[Socket], podman: &[Socket], changes: &UnboundedSender<Change>) {
    let followed = Arc::default();
    for (origin, sockets) in [(Origin::Docker, docker), (Origin::Podman, podman)] {
        for socket in sockets.iter().cloned() {
            let (changes, followed) = (changes.clone(), Arc::clone(&followed));
            tokio::spawn(Engine { origin, socket, changes, followed, state: Arc::default() }.watch());
        }
    }
}

#[derive(Clone)]
struct Engine {
    origin: Origin,
    socket: Socket,
    changes: UnboundedSender<Change>,
    /// All engines share it, because Podman may also answer at Docker's socket.
    followed: Arc<Mutex<HashSet<Key>>>,
    state: Arc<Mutex<Option<RuntimeState>>>,
}

impl Engine {
    async fn watch(self) {
        loop {
            self.report(match self.session().await {
                Ok(()) => RuntimeState::Lost("it closed its event stream".into()),
                Err(Error::SocketNotFoundError(_)) => RuntimeState::Absent,
                Err(error) => RuntimeState::Lost(root_cause(&error)),
            });
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Takes in what runs and what starts, until the engine fails.
    async fn session(&self) -> Result<(), Error> {
        let client = Docker::connect_with_unix(
            self.socket.as_str(),
            REQUEST_TIMEOUT_SECONDS,
            bollard::API_DEFAULT_VERSION,
        )?;
        let client = client.negotiate_version().await?;
        // The client cannot tell when a subscription is in place, so the stream replays from before the list.
        let events = client.events(Some(EventsOptions {
            since: Some((chrono::Utc::now().timestamp() - 1).to_string()),
            filters: filters(&[("type", "container"), ("event", "start"), ("label", ID_LABEL)]),
            ..Default::default()
        }));
        let starts = events.try_for_each_concurrent(CONCURRENCY, async |event| {
            let Some(id) = event.actor.and_then(|actor| actor.id) else { return Ok(()) };
            self.admit(&client, id).await
        });
        tokio::select! {
            result = starts => result,
            Err(error) = self.catch_up(&client) => Err(error),
        }
    }

    async fn catch_up(&self, client: &Docker) -> Result<(), Error> {
        // Podman lists a paused container only among all.
        let options = ListContainersOptions {
            all: true,
            filters: filters(&[("label", ID_LABEL)]),
            ..Default::default()
        };
        let listed = client.list_containers(Some(options)).await?;
        let ids: Vec<_> = listed.into_iter().filter_map(|container| container.id).collect();
        // One container's failure must not hide the others.
        let admitted = stream::iter(ids).map(|id| self.admit(client, id)).buffer_unordered(CONCURRENCY);
        admitted.collect::<Vec<_>>().await.into_iter().collect::<Result<(), _>>()?;
        self.report(RuntimeState::Watching);
        Ok(())
    }

    /// Starts to follow a container if it is a running sandbox, and waits for its first sighting.
    async fn admit(&self, client: &Docker, id: String) -> Result<(), Error> {
        let seen_at = Instant::now();
        let Some(container) = Container::inspect(client, &id).await? else { return Ok(()) };
        if self.followed.lock().insert(container.key()) {
            tracing::debug!("{}: its engine described it in {:?}", container.sandbox, seen_at.elapsed());
            let sighted = follow::spawn(self.clone(), client.clone(), container, seen_at);
            // A container can stall a look at its files, which must hold up no other.
            let _ = tokio::time::timeout(Duration::from_secs(REQUEST_TIMEOUT_SECONDS), sighted).await;
        }
        Ok(())
    }

    fn report(&self, state: RuntimeState) {
        if self.state.lock().replace(state.clone()).as_ref() != Some(&state) {
            let address = self.socket.as_str().into();
            self.send(Change::Runtime(Runtime { origin: self.origin, address, state }));
        }
    }

    fn send(&self, change: Change) {
        // Nobody listens once the agent is stopping.
        let _ = self.changes.send(change);
    }
}

fn filters(pairs: &[(&str, &str)]) -> Option<HashMap<String, Vec<String>>> {
    Some(pairs.iter().map(|&(name, value)| (name.into(), vec![value.into()])).collect())
}

/// The client's own messages name only the layer that failed.
fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
