//! What the keeper does while its sandbox runs.

use std::os::fd::AsFd;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;

use super::Plan;
use super::build::{self, Built, Fenced};
use super::callers::{Callers, Listed};
use super::reload::Loaded;
use crate::audit::{self, Event, Finding, Severity, Writer};
use crate::middleware::TokenIssuer;
use crate::sandbox::error::{Result, SandboxError, Step};
use crate::sandbox::link::{Link, Question};
use crate::sandbox::{Spec, proxy};
use crate::text::Printable;
use crate::trouble::Trouble;
use crate::userfile;

/// How often the kernel's counts of bypass attempts are moved to the log.
const COLLECT_EVERY: Duration = Duration::from_secs(2);

/// Returns once the caller has gone and the sandbox is down.
pub(super) fn tend(built: Built, tokens: Option<&TokenIssuer>, lifeline: &Link) {
    let Built { plan, running, links: proxy::Links { control, questions, events }, callers, parts } = built;
    let listed = ArcSwap::from_pointee(Listed::of(plan.policy.rules.policy(), &plan.agent));
    let result = Writer::start(parts.fence.log.clone()).step("start the event log").and_then(|log| {
        thread::scope(|scope| {
            // If either of these stops, its link closes and the proxy passes nothing more.
            scope.spawn(|| answer(questions, callers, &listed, &plan.spec, tokens));
            scope.spawn(|| relay(events, &log, &plan.spec));
            let mut reloader = Reloader {
                plan: &plan,
                text: plan.policy.text.clone(),
                control,
                listed: &listed,
                log: &log,
                copy: &running.policy_in_force,
            };
            let result = watch(lifeline, &mut reloader, &parts.fence);
            parts.proxy.kill();
            result
        })
    });
    if let Err(error) = result.and_then(|()| build::sweep(&plan.state_dir, &parts.fence.fences)) {
        tracing::error!("sandbox {}: {}", running.id, Printable(error));
    }
}

fn watch(lifeline: &Link, reloader: &mut Reloader, fence: &Fenced) -> Result<()> {
    let (caller, policy_file) = (lifeline.descriptor(), &reloader.plan.policy_file);
    let hangups = SignalFd::new(&Signal::SIGHUP.into()).step("listen for SIGHUP")?;
    let mut saves = policy_file.watch().inspect_err(|error| {
        tracing::warn!(
            "cannot watch the policy ({error}); apply a change with `kill -HUP {}`",
            std::process::id()
        );
    });
    let (mut trouble, mut collected) = (Trouble::new("recording bypass attempts"), Instant::now());
    loop {
        // By the clock, since a workload that saves files beside the policy never lets the wait run out.
        if collected.elapsed() >= COLLECT_EVERY {
            trouble.report(&audit::collect(&fence.fences, &fence.log));
            collected = Instant::now();
        }
        let sources = [caller.as_fd(), hangups.as_fd()].into_iter().chain(saves.iter().map(AsFd::as_fd));
        let mut sources: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match ppoll(&mut sources, Some(COLLECT_EVERY.saturating_sub(collected.elapsed()).into()), None) {
            Err(nix::Error::EINTR) => continue,
            result => result.step("wait")?,
        };
        match sources.iter().position(|source| source.any() == Some(true)) {
            Some(0) => return Ok(()),
            Some(1) => hangups.read_signal().map(|_| reloader.reload(true)).step("read a signal")?,
            Some(_) if saves.as_mut().is_ok_and(|saves| saves.include(policy_file)) => reloader.reload(false),
            _ => {}
        }
    }
}

struct Reloader<'a> {
    plan: &'a Plan,
    /// The policy that is in force.
    text: String,
    copy: &'a Path,
    control: Link,
    listed: &'a ArcSwap<Listed>,
    log: &'a Writer,
}

impl Reloader<'_> {
    fn reload(&mut self, vouched: bool) {
        let Plan { policy_file, policy, spec, .. } = self.plan;
        let finding =
            match policy_file.reload(policy.rules.policy(), vouched).and_then(|loaded| self.apply(loaded)) {
                Ok(()) => {
                    let title = format!("applied the network rules of {}", policy_file.path.display());
                    tracing::info!("sandbox {}: {}", spec.id, Printable(&title));
                    let remedy = "Nothing, if this change was meant.".into();
                    Finding { code: "policy_applied", severity: Severity::Informational, title, remedy }
                }
                Err(error) => {
                    let title = format!("the old rules stay in force: {error}");
                    tracing::warn!("sandbox {}: {}", spec.id, Printable(&title));
                    let remedy = "Correct the policy and save it again, or restart the sandbox.".into();
                    Finding { code: "policy_refused", severity: Severity::Medium, title, remedy }
                }
            };
        self.log.send(Event::finding(Some(&spec.id), finding));
    }

    fn apply(&mut self, Loaded { text, rules }: Loaded) -> Result<()> {
        if text == self.text {
            return Ok(());
        }
        userfile::replace(self.copy, text.as_bytes(), 0o600).step("keep a copy of the policy")?;
        self.listed.store(Listed::of(rules.policy(), &self.plan.agent).into());
        let taken =
            self.control.send(&text).and_then(|()| self.control.receive::<bool>()).step("reach the proxy")?;
        self.text = text;
        taken.ok_or_else(|| SandboxError::Host("the proxy refused the policy".into()))
    }
}

fn answer(
    mut proxy: Link,
    mut callers: Callers,
    listed: &ArcSwap<Listed>,
    spec: &Spec,
    tokens: Option<&TokenIssuer>,
) {
    while let Ok(question) = proxy.receive() {
        let sent = match question {
            Question::Caller { port } => proxy.send(&callers.identify(port, &listed.load())),
            Question::Token { middleware } => {
                proxy.send(&tokens.and_then(|issuer| spec.token(issuer, &middleware)))
            }
        };
        if sent.is_err() {
            return;
        }
    }
}

/// The proxy may speak only of its own sandbox.
fn relay(mut proxy: Link, log: &Writer, spec: &Spec) {
    while let Some(event) =
        proxy.receive::<Event>().ok().filter(|event| event.sandbox() == Some(spec.id.as_str()))
    {
        log.send(event);
    }
}
