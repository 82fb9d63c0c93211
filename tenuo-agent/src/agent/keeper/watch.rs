//! Keeps the fences whole.

use std::time::Instant;

use super::{Keeper, Serial};
use crate::agent::findings;
use crate::agent::sandbox::State;
use crate::fence::Fault;
use crate::text::error_chain;

impl Keeper {
    pub(super) fn glance(&mut self) {
        let restored = self.services.fences.restore_pins();
        if let Ok(names @ [_, ..]) = restored.as_deref() {
            self.raise(None, findings::pins_restored(names));
        }
        let result = restored.and(self.adopt());
        self.troubles[0].report(result.as_ref().copied().map_err(|error| error as _));
        for serial in self.serials() {
            self.inspect(serial, false);
        }
    }

    /// Reads a fence back and repairs it. `with_links` also looks for links that it does not know.
    pub(super) fn inspect(&mut self, serial: Serial, with_links: bool) {
        let Some(sandbox) = self.sandboxes.get_mut(&serial) else { return };
        let (State::Fenced(guarded), fences) = (&mut sandbox.state, &self.services.fences) else { return };
        // Only the full reading sees some faults go away.
        let with_links = with_links || !guarded.faults.is_empty();
        let reading = if with_links { fences.read(&guarded.fence) } else { fences.glance(&guarded.fence) };
        let faults = match reading {
            Ok(reading) => reading.faults,
            // A fence that cannot be read is not known to be whole.
            Err(error) => vec![Fault::Unreadable(error_chain(&error).0)],
        };
        if faults.is_empty() {
            guarded.last_whole = Instant::now();
        }
        if faults.is_empty() && guarded.faults.is_empty() {
            return;
        }
        let (id, is_news) = (sandbox.id.clone(), faults != guarded.faults);
        if faults.contains(&Fault::Removed) {
            if let State::Fenced(guarded) =
                std::mem::replace(&mut sandbox.state, State::Waiting(String::new()))
            {
                sandbox.state = State::Removed(Box::new(guarded.fence));
            }
            sandbox.doubt();
            // `exec` removes its fence when its sandbox has ended, which is worth no finding.
            self.release_if_ended(serial);
            self.update(serial, |_| ());
            return;
        }
        if is_news {
            // The gate closes before the repair, which may take a while.
            sandbox.doubt();
            self.advance_gate();
        }
        let Some(State::Fenced(guarded)) = self.sandboxes.get_mut(&serial).map(|sandbox| &mut sandbox.state)
        else {
            return;
        };
        // A sandbox that is ending loses its cgroup and links first, which is no tampering.
        let is_ending = guarded.fence.neighbours().is_ok_and(|all| all.is_empty());
        let is_tampering = is_news && faults.iter().any(|fault| !matches!(fault, Fault::Uncovered { .. }));
        if is_ending || (Instant::now() < guarded.next_repair && !faults.is_empty() && !is_tampering) {
            guarded.faults = faults;
            return;
        }
        let (fences, recorded) = (&self.services.fences, guarded.fence.record.clone());
        let began = Instant::now();
        let repaired = fences.repair(&mut guarded.fence).and_then(|()| fences.read(&guarded.fence));
        guarded.faults = repaired.map_or_else(|_| faults.clone(), |reading| reading.faults);
        let (is_whole, gap) = (guarded.faults.is_empty(), guarded.last_whole.elapsed());
        guarded.next_repair = if is_whole { began } else { Instant::now() + began.elapsed() * 50 };
        // `fence add` may have changed the rule, which the repair has now read.
        let was_changed = faults == [Fault::WrongRule] && recorded.rule() != guarded.fence.record.rule();
        if is_whole && !was_changed {
            guarded.last_whole = Instant::now();
            // The finding records the gap even if the record cannot.
            let _ = fences.note_gap(&mut guarded.fence, gap);
        }
        if !faults.is_empty() && !was_changed && (is_news || is_whole) {
            self.raise(Some(&id), findings::of_faults(&faults, is_whole, Some(gap)));
        }
        if is_news || is_whole {
            self.update(serial, |sandbox| sandbox.doubt());
        }
    }

    /// The slower chores: fencing that failed, and sandboxes that have ended.
    pub(super) fn tidy(&mut self) {
        for serial in self.serials() {
            self.release_if_ended(serial);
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
