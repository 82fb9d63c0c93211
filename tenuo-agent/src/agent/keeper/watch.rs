//! Keeps the fences whole.

use std::time::{Duration, Instant};

use super::{Keeper, Serial, Services};
use crate::agent::sandbox::{Guarded, Sandbox, State};
use crate::agent::{findings, links};
use crate::fence::{Fault, Fences};
use crate::text::error_chain;

impl Keeper {
    pub(super) fn glance(&mut self) {
        let restored = self.services.fences.restore_pins();
        if let Ok(names @ [_, ..]) = restored.as_deref() {
            self.raise(None, findings::pins_restored(names));
        }
        let result = restored.and(self.adopt());
        self.troubles.reading.report(&result);
        for serial in self.serials() {
            self.inspect(serial, false);
        }
    }

    /// Reads a fence back and repairs it. `with_links` also looks for links that it does not know.
    pub(super) fn inspect(&mut self, serial: Serial, with_links: bool) {
        let Some(sandbox) = self.sandboxes.get_mut(&serial) else { return };
        let State::Fenced(guarded) = &mut sandbox.state else { return };
        let faults = guarded.read_back(&self.services, with_links);
        if faults.contains(&Fault::Removed) {
            return self.removed(serial);
        }
        let is_news = faults != guarded.faults;
        if is_news {
            // The gate closes before the repair, which may take a while.
            sandbox.doubt();
            self.advance_gate();
        }
        if is_news || !faults.is_empty() {
            self.repair(serial, faults, is_news);
        }
    }

    /// Takes note of a `fence remove`.
    fn removed(&mut self, serial: Serial) {
        let Some(sandbox) = self.sandboxes.get_mut(&serial) else { return };
        sandbox.state = match std::mem::replace(&mut sandbox.state, State::Waiting(String::new())) {
            State::Fenced(guarded) => State::Removed(Box::new(guarded.fence)),
            other => other,
        };
        sandbox.doubt();
        // `exec` removes its fence when its sandbox has ended, which is worth no finding.
        self.release_if_ended(serial);
        self.update(serial, |_| ());
    }

    /// Repairs a fence if that is due, and says what was found. `is_news` if the faults have changed.
    fn repair(&mut self, serial: Serial, faults: Vec<Fault>, is_news: bool) {
        let Some(Sandbox { id, state: State::Fenced(guarded), .. }) = self.sandboxes.get_mut(&serial) else {
            return;
        };
        if !guarded.is_repair_due(&faults, is_news) {
            guarded.faults = faults;
            return;
        }
        let gap = guarded.repair(&self.services.fences, &faults);
        let (id, is_whole) = (id.clone(), guarded.faults.is_empty());
        if is_news || is_whole {
            if gap.is_some() && !faults.is_empty() {
                self.raise(Some(&id), findings::of_faults(&faults, is_whole, gap));
            }
            self.update(serial, Sandbox::doubt);
        }
    }

    /// The slower chores: fencing or watching that failed, and sandboxes that have ended.
    pub(super) fn tidy(&mut self) {
        for serial in self.serials() {
            self.release_if_ended(serial);
            if let Some(State::Fenced(guarded)) = self.sandboxes.get_mut(&serial).map(|it| &mut it.state)
                && guarded.link_watch.is_none()
            {
                guarded.link_watch =
                    links::watch(&guarded.fence.netns, serial, self.services.inbox.clone()).ok();
            }
            if let Some(State::Unfenced(_, target)) = self.sandboxes.get_mut(&serial).map(|it| &mut it.state)
                && let Some(target) = target.take()
            {
                self.fence(serial, target, None);
            }
        }
    }

    fn serials(&self) -> Vec<Serial> {
        self.sandboxes.keys().copied().collect()
    }
}

impl Guarded {
    fn read_back(&mut self, Services { fences, home, .. }: &Services, with_links: bool) -> Vec<Fault> {
        // Only the full reading sees some faults go away.
        let is_full = with_links || !self.faults.is_empty();
        let reading = if is_full { fences.read(&self.fence) } else { fences.glance(&self.fence, home) };
        // A fence that cannot be read is not known to be whole.
        let faults =
            reading.map_or_else(|error| vec![Fault::Unreadable(error_chain(&error).0)], |it| it.faults);
        if faults.is_empty() {
            self.last_whole = Instant::now();
        }
        faults
    }

    fn is_repair_due(&self, faults: &[Fault], is_news: bool) -> bool {
        // A sandbox that is ending loses its cgroup and links first, which is no tampering.
        let is_ending = self.fence.neighbours().is_ok_and(|all| all.is_empty());
        let is_tampering = is_news && faults.iter().any(|fault| !matches!(fault, Fault::Uncovered { .. }));
        !is_ending && (faults.is_empty() || is_tampering || Instant::now() >= self.next_repair)
    }

    /// Keeps the faults that are left. Gives the time since the fence was whole, or `None` if it has
    /// been all along, under a rule that `fence add` changed.
    fn repair(&mut self, fences: &Fences, faults: &[Fault]) -> Option<Duration> {
        let (began, rule) = (Instant::now(), self.fence.record.rule());
        let repaired = fences.repair(&mut self.fence).and_then(|()| fences.read(&self.fence));
        self.faults = repaired.map_or_else(|_| faults.into(), |reading| reading.faults);
        let (is_whole, gap) = (self.faults.is_empty(), self.last_whole.elapsed());
        self.next_repair = if is_whole { began } else { Instant::now() + began.elapsed() * 50 };
        if faults == [Fault::WrongRule] && rule != self.fence.record.rule() {
            return None;
        }
        if is_whole {
            self.last_whole = Instant::now();
            // The finding records the gap even if the record cannot.
            let _ = fences.note_gap(&mut self.fence, gap);
        }
        Some(gap)
    }
}
