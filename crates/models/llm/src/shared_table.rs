//! Lets the threads of all streams share one request table.
//!
//! One waiting thread at a time runs a step, and then leaves the new chunks in an outbox. The
//! others take theirs from there without the table's lock, so the next step need not wait until
//! each of them has woken up.

use std::collections::HashMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use parking_lot::FairMutex;

use crate::Error;
use crate::fork_guard::ForkGuard;
use crate::request_table::{Progress, RequestId, RequestTable, Submission};

pub struct SharedTable {
    /// The lock is fair, so a new request joins the batch within a step or so.
    table: FairMutex<RequestTable>,
    outbox: Mutex<Outbox>,
    step_ended: Condvar,
    /// Entered before any of the locks is taken.
    pub fork_guard: ForkGuard,
}

#[derive(Default)]
struct Outbox {
    progress: HashMap<RequestId, Progress>,
    /// How many steps have ended.
    steps: u64,
    is_stepping: bool,
}

/// A request, as its stream knows it.
pub struct Ticket {
    id: RequestId,
    /// How many steps had ended when the request was last polled.
    steps_seen: u64,
}

/// A thread's turn to run a step. It ends after a panic too.
struct Turn<'a>(&'a SharedTable);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut outbox = self.0.outbox();
        outbox.is_stepping = false;
        drop(outbox);
        self.0.step_ended.notify_all();
    }
}

impl SharedTable {
    pub fn new(table: RequestTable) -> Self {
        Self {
            table: FairMutex::new(table),
            outbox: Mutex::default(),
            step_ended: Condvar::new(),
            fork_guard: ForkGuard::default(),
        }
    }

    /// Calls `work` between two steps.
    pub fn with_table<T>(&self, work: impl FnOnce(&mut RequestTable) -> T) -> Result<T, Error> {
        let _entered = self.fork_guard.enter()?;
        Ok(work(&mut self.table.lock()))
    }

    /// Adds a request. It stays until it is removed, or until a poll has reported its end.
    pub fn submit(
        &self,
        prompts: Vec<Submission>,
        outputs_per_prompt: usize,
    ) -> Result<Ticket, Error> {
        let _entered = self.fork_guard.enter()?;
        let mut table = self.table.lock();
        let id = table.submit(prompts, outputs_per_prompt)?;
        // A request without prompts has ended already.
        let steps_seen = self.publish(&mut table).steps;
        Ok(Ticket { id, steps_seen })
    }

    /// Takes the new chunks of a request. If there is nothing to report, and no step has ended
    /// since the request was last polled, it first runs a step or waits for the one that is running.
    pub fn poll(&self, ticket: &mut Ticket) -> Result<Progress, Error> {
        let _entered = self.fork_guard.enter()?;
        let has_no_news = |outbox: &Outbox| {
            outbox.steps == ticket.steps_seen && !outbox.progress.contains_key(&ticket.id)
        };
        let mut outbox = self
            .step_ended
            .wait_while(self.outbox(), |outbox| {
                outbox.is_stepping && has_no_news(outbox)
            })
            .unwrap_or_else(PoisonError::into_inner);
        if has_no_news(&outbox) {
            outbox.is_stepping = true;
            drop(outbox);
            self.step_for(ticket.id);
            outbox = self.outbox();
        }
        ticket.steps_seen = outbox.steps;
        Ok(outbox.progress.remove(&ticket.id).unwrap_or_default())
    }

    /// Cancels a request and frees its sequences.
    pub fn remove(&self, ticket: Ticket) {
        let Ok(_entered) = self.fork_guard.enter() else {
            return;
        };
        self.table.lock().remove(ticket.id);
        self.outbox().progress.remove(&ticket.id);
    }

    fn step_for(&self, id: RequestId) {
        let _turn = Turn(self);
        let mut table = self.table.lock();
        table.step_for(id);
        self.publish(&mut table).steps += 1;
    }

    /// Moves the progress of all requests to the outbox.
    fn publish(&self, table: &mut RequestTable) -> MutexGuard<'_, Outbox> {
        let mut outbox = self.outbox();
        table.report(|id, mut new| {
            let progress = outbox.progress.entry(id).or_default();
            progress.chunks.append(&mut new.chunks);
            progress.draft_stats += new.draft_stats;
            progress.end = new.end;
        });
        outbox
    }

    fn outbox(&self) -> MutexGuard<'_, Outbox> {
        self.outbox.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
