//! Follows one run of one container, from its first sighting to its end.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bollard::Docker;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::Engine;
use super::container::{Container, Kind};
use super::layout::Place;
use crate::discovery::{Change, Layout, Sighting};
use crate::sys::link_events::LinkEvents;
use crate::sys::pidfd::PidFd;

/// How soon a container that could not be looked into is tried again.
const RETRY: Duration = Duration::from_secs(1);
/// A sandbox that keeps changing its links gets this many looks at once, and then one for each `PAUSE`.
const FREE_LOOKS: u64 = 64;
const PAUSE: Duration = Duration::from_millis(100);

/// The result resolves at the first sighting, or when there will be none.
pub fn spawn(
    engine: Engine,
    client: Docker,
    container: Container,
    seen_at: Instant,
) -> oneshot::Receiver<()> {
    let (unsighted, sighted) = oneshot::channel();
    tokio::spawn(Follower { engine, client, container, seen_at, unsighted: Some(unsighted) }.run());
    sighted
}

struct Follower {
    engine: Engine,
    client: Docker,
    container: Container,
    seen_at: Instant,
    unsighted: Option<oneshot::Sender<()>>,
}

impl Follower {
    async fn run(mut self) {
        let mut failures = 0;
        while let Err(error) = self.until_end().await {
            // The first failure is usually a process that has ended before its engine noticed.
            failures += 1;
            if failures == 2 {
                let pid = self.container.pid;
                self.present(Layout::Unrecognised(format!(
                    "cannot look into its process {pid}: {error}; \
                     the agent must run on the engine's machine, in the host's PID namespace"
                )));
            }
            tokio::time::sleep(RETRY).await;
            let has_ended = match Container::inspect(&self.client, &self.container.id).await {
                Ok(now) => now.is_none_or(|now| now.pid != self.container.pid),
                // No later event would bring it back.
                Err(_) => !Path::new(&format!("/proc/{}", self.container.pid)).exists(),
            };
            if has_ended {
                break;
            }
        }
        if self.unsighted.is_none() {
            self.engine.send(Change::Gone(self.container.key()));
        }
        self.engine.followed.lock().remove(&self.container.key());
    }

    async fn until_end(&mut self) -> io::Result<()> {
        let process = PidFd::open(self.container.pid)?;
        if let Kind::Unrecognised(reason) = &self.container.kind {
            self.present(Layout::Unrecognised(reason.clone()));
        } else {
            let place = Place::of(&self.container)?;
            if process.has_ended() {
                return Ok(());
            }
            if self.container.kind == Kind::Workload {
                self.present(Layout::Known(place.into_workload()));
            } else {
                tokio::select! {
                    () = process.ended() => {}
                    result = self.await_nested(Arc::new(place)) => result?,
                }
            }
        }
        process.ended().await;
        Ok(())
    }

    /// Looks for the nested workload whenever the supervisor's links change, until it is there.
    async fn await_nested(&mut self, place: Arc<Place>) -> io::Result<()> {
        let events = LinkEvents::subscribe(&place.netns)?;
        for looks in 0.. {
            let place = Arc::clone(&place);
            if let Some(layout) = spawn_blocking(move || place.nested()).await?? {
                let is_known = matches!(layout, Layout::Known(_));
                self.present(layout);
                if is_known {
                    break;
                }
                // The search for its namespace also finds nothing while descriptors are short.
                tokio::time::sleep(RETRY).await;
                continue;
            }
            if looks == 0 {
                self.present(Layout::Waiting(
                    "its supervisor has not made the workload's network yet".into(),
                ));
            } else if looks >= FREE_LOOKS {
                tokio::time::sleep(PAUSE).await;
            }
            events.changed().await;
            self.seen_at = Instant::now();
        }
        Ok(())
    }

    fn present(&mut self, layout: Layout) {
        let Container { sandbox: id, name, workspace, .. } = self.container.clone();
        let (key, origin, seen_at) = (self.container.key(), self.engine.origin, self.seen_at);
        let sighting = Sighting { key, id, origin, name, workspace, seen_at, layout };
        self.engine.send(Change::Present(Box::new(sighting)));
        self.unsighted = None;
    }
}
