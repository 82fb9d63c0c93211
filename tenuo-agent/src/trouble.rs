//! Logs when something that is tried again and again stops or starts working, and not in between.

use std::error::Error;

use crate::text::error_chain;

pub struct Trouble {
    what: String,
    is_failing: bool,
}

impl Trouble {
    pub fn new(what: impl Into<String>) -> Self {
        Self { what: what.into(), is_failing: false }
    }

    pub fn report<T, E: Error + 'static>(&mut self, result: &Result<T, E>) {
        self.report_any(result.as_ref().map(drop).map_err(|error| error as _));
    }

    pub fn report_any(&mut self, result: Result<(), &(dyn Error + 'static)>) {
        match result {
            Err(error) if !self.is_failing => {
                tracing::error!("{} is failing: {}", self.what, error_chain(error))
            }
            Ok(()) if self.is_failing => tracing::info!("{} works again", self.what),
            _ => {}
        }
        self.is_failing = result.is_err();
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing
    }
}
