//! The worker threads, which all models of a process share.
//!
//! A run borrows idle workers once, for its whole length. Afterwards they spin briefly, in case another run
//! follows, and then park. They are not pinned, so they stay within whatever affinity the process was given, and
//! several processes do not pile up on the same cores.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU8};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::{available_cores, lock};

/// Long enough to bridge the caller's work between two requests; waking a parked thread costs tens of microseconds.
const SPIN: Duration = Duration::from_micros(500);

type Task<'a> = dyn Fn(usize) + Sync + 'a;

/// Calls `task(0)` on this thread, and `task(1)` up to `task(helpers)` on workers, as far as any are free and
/// start in time. So `task(0)` must be able to do everything alone. Returns when all calls have.
pub(crate) fn with_helpers(helpers: usize, task: &Task) {
    let crew = Crew(if helpers == 0 { SmallVec::new() } else { Pool::current().hire(helpers) });
    // SAFETY: only the lifetime changes, and dropping `crew` waits until no worker can use the task.
    let shared = unsafe { std::mem::transmute::<&Task, &'static Task<'static>>(task) };
    for (worker, seat) in crew.0.iter().zip(1..) {
        // SAFETY: the worker is hired by this thread, and does not read its offer before the state says so.
        unsafe { *worker.desk.offer.get() = Some((shared, seat)) };
        worker.desk.state.store(OFFERED, Release);
        worker.thread.unpark();
    }
    task(0);
}

/// Waits for something that another running thread is about to do.
pub(crate) fn spin_until(mut is_done: impl FnMut() -> bool) {
    /// About 50 microseconds. Past that, the other thread may be waiting for this core.
    const SPINS: u32 = 2000;
    let mut spins = 0;
    while !is_done() {
        if spins < SPINS {
            spins += 1;
            std::hint::spin_loop();
        } else {
            thread::yield_now();
        }
    }
}

const IDLE: u8 = 0;
/// A caller has the worker, which is not running its task: not yet, or no longer.
const HIRED: u8 = 1;
const OFFERED: u8 = 2;
const RUNNING: u8 = 3;

#[repr(align(128))]
struct Desk {
    state: AtomicU8,
    offer: UnsafeCell<Option<(&'static Task<'static>, usize)>>,
}

// SAFETY: `offer` is written only in state `HIRED`, by the hirer, and read only in state `RUNNING`, by the worker.
unsafe impl Sync for Desk {}

impl Desk {
    fn advance(&self, from: u8, to: u8) -> bool {
        self.state.load(Relaxed) == from && self.state.compare_exchange(from, to, AcqRel, Relaxed).is_ok()
    }

    fn serve(&self) -> ! {
        loop {
            let idle_since = Instant::now();
            spin_until(|| {
                while self.state.load(Relaxed) != OFFERED && idle_since.elapsed() > SPIN {
                    thread::park();
                }
                self.advance(OFFERED, RUNNING)
            });
            // SAFETY: the state is `RUNNING`.
            if let Some((task, seat)) = unsafe { *self.offer.get() } {
                // The task reports its own failures; the worker must live to release its hirer.
                _ = catch_unwind(AssertUnwindSafe(|| task(seat)));
            }
            self.state.store(HIRED, Release);
        }
    }
}

#[derive(Clone)]
struct Worker {
    desk: Arc<Desk>,
    thread: Thread,
}

/// Hired workers, which are released on drop.
struct Crew(SmallVec<[Worker; 16]>);

impl Drop for Crew {
    fn drop(&mut self) {
        for worker in &self.0 {
            spin_until(|| worker.desk.advance(OFFERED, IDLE) || worker.desk.advance(HIRED, IDLE));
        }
    }
}

struct Pool {
    process: u32,
    cores: usize,
    workers: Mutex<Vec<Worker>>,
}

impl Pool {
    /// The pool of this process. Threads do not survive a fork, so a child abandons its parent's and makes its own.
    fn current() -> &'static Pool {
        static POOL: AtomicPtr<Pool> = AtomicPtr::new(std::ptr::null_mut());
        loop {
            let known = POOL.load(Acquire);
            // SAFETY: the pointer is null or comes from a box that is never freed.
            if let Some(pool) = unsafe { known.as_ref() }.filter(|pool| pool.process == std::process::id()) {
                return pool;
            }
            let fresh = Pool { process: std::process::id(), cores: available_cores(), workers: Mutex::default() };
            _ = POOL.compare_exchange(known, Box::into_raw(Box::new(fresh)), AcqRel, Acquire);
        }
    }

    fn hire(&self, wanted: usize) -> SmallVec<[Worker; 16]> {
        let mut workers = lock(&self.workers);
        let idle = workers.iter().filter(|worker| worker.desk.advance(IDLE, HIRED));
        let mut hired: SmallVec<[Worker; 16]> = idle.take(wanted).cloned().collect();
        // Concurrent runs get workers of their own only while there are cores for them.
        while hired.len() < wanted && workers.len() < wanted.max(self.cores - 1) {
            let desk = Arc::new(Desk { state: AtomicU8::new(HIRED), offer: UnsafeCell::new(None) });
            let own = desk.clone();
            // If no thread can be made, the run goes on with fewer.
            let Ok(handle) = thread::Builder::new().name("schwann".into()).spawn(move || own.serve()) else { break };
            workers.push(Worker { desk, thread: handle.thread().clone() });
            hired.extend(workers.last().cloned());
        }
        hired
    }
}
