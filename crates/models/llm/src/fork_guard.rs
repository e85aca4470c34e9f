//! Keeps a forked child away from locks that a thread of its parent may hold. That thread does not
//! exist in the child, so waiting for it would never end.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::Error;

/// Counts the threads that are using some shared state. The low half of the word is the count, and
/// the high half the id of their process.
#[derive(Default)]
pub struct ForkGuard(AtomicU64);

/// Counts its thread until it is dropped.
pub struct Entered<'a>(&'a ForkGuard);

impl ForkGuard {
    /// Fails, now and for ever, if threads of another process are counted.
    pub fn enter(&self) -> Result<Entered<'_>, Error> {
        let process = u64::from(std::process::id());
        let add_thread = |word: u64| {
            let threads = word & u64::from(u32::MAX);
            (threads == 0 || word >> 32 == process).then_some(process << 32 | (threads + 1))
        };
        match self
            .0
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, add_thread)
        {
            Ok(_) => Ok(Entered(self)),
            Err(_) => Err(Error::Forked),
        }
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::Release);
    }
}
