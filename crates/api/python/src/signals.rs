//! Lets Python's signal handlers run while Rust works, so that Ctrl-C stops it.

use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::error::failure;

/// Polls for signals, and keeps the exception that a handler raised. Clones share that exception.
#[derive(Clone, Default)]
pub struct Signals(Arc<Mutex<LastCheck>>);

#[derive(Default)]
struct LastCheck {
    checked: Option<Instant>,
    raised: Option<PyErr>,
}

impl Signals {
    /// Runs the handlers of the signals that have come, and tells whether one raised an exception.
    pub fn check(&self) -> bool {
        let raised = Python::attach(|py| py.check_signals()).err();
        let has_raised = raised.is_some();
        *self.state() = LastCheck {
            checked: Some(Instant::now()),
            raised,
        };
        has_raised
    }

    /// Checks at most every 100 ms, for callers that ask often. Getting the GIL from a busy thread
    /// takes longer than a token does.
    pub fn check_periodically(&self) -> bool {
        const INTERVAL: Duration = Duration::from_millis(100);
        let is_due = self
            .state()
            .checked
            .is_none_or(|time| time.elapsed() >= INTERVAL);
        is_due && self.check()
    }

    /// The exception for work that failed: a handler's, if that stopped it.
    pub fn explain(&self, error: impl Display) -> PyErr {
        self.state().raised.take().unwrap_or_else(|| failure(error))
    }

    fn state(&self) -> MutexGuard<'_, LastCheck> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
