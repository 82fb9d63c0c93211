//! Whether this replica should get calls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustls::pki_types::UnixTime;

use super::tls::Identity;
use crate::authority::Authority;

/// A listener that keeps failing is tried many times within this.
const LATELY: Duration = Duration::from_secs(1);

pub struct Readiness {
    pub(super) authority: Arc<Authority>,
    identity: Option<Identity>,
    /// A time and no flag, since nothing would clear a flag once callers stay away.
    failed_to_accept: Mutex<Option<Instant>>,
}

impl Readiness {
    pub(super) fn new(authority: Arc<Authority>, identity: Option<Identity>) -> Self {
        Self { authority, identity, failed_to_accept: Mutex::default() }
    }

    /// Why it should not, if it should not.
    pub fn check(&self) -> Result<(), String> {
        self.authority.readiness()?;
        if self.failed_to_accept.lock().is_some_and(|at| at.elapsed() < LATELY) {
            return Err("no connection can be taken; raise the limit on open files".into());
        }
        self.identity.as_ref().map_or(Ok(()), |identity| identity.check_dates(UnixTime::now()))
    }

    pub(super) fn note_failure_to_accept(&self) {
        *self.failed_to_accept.lock() = Some(Instant::now());
    }
}
