//! Worker threads, and the lock-free hand-over of a task to them.
//!
//! Each worker shares a [`WorkerSlot`] with its callers. The slot's state says who may touch it:
//!
//! ```text
//! IDLE    -> LEASED     the caller acquires the worker
//! LEASED  -> OFFERED    the caller has written the task, and unparks the worker
//! OFFERED -> RUNNING    the worker starts the task
//! RUNNING -> LEASED     the worker has finished the task
//! LEASED  -> IDLE       the caller releases the worker
//! OFFERED -> IDLE       the caller withdraws a task that the worker has not started
//! IDLE    -> SHUT_DOWN  the pool is dropped
//! ```
//!
//! So a caller waits for workers that are running its task, but never for one that is waking up.
#![allow(unsafe_code)]

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::time::Duration;

use smallvec::SmallVec;

use super::sync::{self, AtomicU8, Instant, JoinHandle, Thread, UnsafeCell};

/// How long an idle worker spins before it parks. It bridges the caller's work between two
/// requests; waking a parked thread costs tens of microseconds.
const SPIN_TIME: Duration = Duration::from_micros(500);

/// What all threads of a parallel region run. It takes the thread id, which is 0 for the caller.
pub(super) type Task<'a> = dyn Fn(usize) + Sync + 'a;

/// Waits for something that another running thread is about to do.
pub(super) fn spin_until(mut is_done: impl FnMut() -> bool) {
    /// About 50 microseconds. Past that, the other thread may be waiting for this core.
    const SPINS: u32 = 2000;
    let mut spins = 0;
    while !is_done() {
        if spins < SPINS {
            spins += 1;
            sync::spin_loop();
        } else {
            sync::yield_now();
        }
    }
}

const IDLE: u8 = 0;
const LEASED: u8 = 1;
const OFFERED: u8 = 2;
const RUNNING: u8 = 3;
const SHUT_DOWN: u8 = 4;

#[derive(Clone, Copy)]
struct Offer {
    task: &'static Task<'static>,
    thread_id: usize,
}

/// The mailbox of one worker, on cache lines of its own.
#[repr(align(128))]
struct WorkerSlot {
    state: AtomicU8,
    offer: UnsafeCell<Option<Offer>>,
}

// SAFETY: `offer` is written only in state `LEASED`, by the holder of the lease, and read only in
// state `RUNNING`, by the worker.
unsafe impl Sync for WorkerSlot {}

impl WorkerSlot {
    /// Changes the state, if it is `from`. The plain load keeps a spinning thread from taking the
    /// cache line for writing.
    fn transition(&self, from: u8, to: u8) -> bool {
        self.state.load(Relaxed) == from
            && self
                .state
                .compare_exchange(from, to, AcqRel, Relaxed)
                .is_ok()
    }

    /// The main loop of the worker thread.
    fn serve(&self) {
        loop {
            let idle_since = Instant::now();
            spin_until(|| {
                while matches!(self.state.load(Relaxed), IDLE | LEASED)
                    && idle_since.elapsed() > SPIN_TIME
                {
                    sync::park();
                }
                self.transition(OFFERED, RUNNING) || self.state.load(Relaxed) == SHUT_DOWN
            });
            if self.state.load(Relaxed) == SHUT_DOWN {
                return;
            }
            // SAFETY: the state is `RUNNING`.
            if let Some(Offer { task, thread_id }) = self.offer.with(|offer| unsafe { *offer }) {
                // The task reports its own failures. The worker must survive to end the lease.
                _ = catch_unwind(AssertUnwindSafe(|| task(thread_id)));
            }
            self.state.store(LEASED, Release);
        }
    }
}

#[derive(Clone)]
struct Worker {
    slot: Arc<WorkerSlot>,
    thread: Thread,
}

/// Workers that one caller has to itself. Dropping the lease makes them idle again.
#[derive(Default)]
pub(super) struct Lease(SmallVec<[Worker; 16]>);

impl Lease {
    /// Calls `task(0)` on this thread, and offers `task(1)`, `task(2)` and so on to the workers.
    /// Returns when every call that started has returned.
    pub fn run(self, task: &Task) {
        // SAFETY: only the lifetime changes, and dropping `self` waits until no worker can use the
        // task.
        let shared = unsafe { mem::transmute::<&Task, &'static Task<'static>>(task) };
        for (worker, thread_id) in self.0.iter().zip(1..) {
            let offer = Some(Offer {
                task: shared,
                thread_id,
            });
            // SAFETY: the state is `LEASED`, and this thread holds the lease.
            worker.slot.offer.with_mut(|slot| unsafe { *slot = offer });
            worker.slot.state.store(OFFERED, Release);
            worker.thread.unpark();
        }
        task(0);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        for Worker { slot, .. } in &self.0 {
            spin_until(|| slot.transition(OFFERED, IDLE) || slot.transition(LEASED, IDLE));
        }
    }
}

/// The threads of a pool, spawned on demand. Dropping it joins them, so no lease may be left.
pub(super) struct Workers {
    workers: Vec<Worker>,
    handles: Vec<JoinHandle<()>>,
    /// The cores that the callers leave. Concurrent callers get workers of their own only up to
    /// this number.
    spare_cores: usize,
}

impl Workers {
    pub fn new(spare_cores: usize) -> Self {
        Self {
            workers: Vec::new(),
            handles: Vec::new(),
            spare_cores,
        }
    }

    /// Leases up to `wanted` workers: idle ones first, then new ones. A new worker inherits the
    /// caller's CPU affinity.
    pub fn acquire(&mut self, wanted: usize) -> Lease {
        let idle = self
            .workers
            .iter()
            .filter(|worker| worker.slot.transition(IDLE, LEASED));
        let mut lease = Lease(idle.take(wanted).cloned().collect());
        while lease.0.len() < wanted && self.workers.len() < wanted.max(self.spare_cores) {
            // If the system refuses a thread, the run goes on with fewer.
            let Some(worker) = self.spawn_leased() else {
                break;
            };
            lease.0.push(worker);
        }
        lease
    }

    fn spawn_leased(&mut self) -> Option<Worker> {
        let slot = Arc::new(WorkerSlot {
            state: AtomicU8::new(LEASED),
            offer: UnsafeCell::new(None),
        });
        let served = slot.clone();
        let handle = sync::Builder::new()
            .name("schwann".into())
            .spawn(move || served.serve())
            .ok()?;
        let worker = Worker {
            slot,
            thread: handle.thread().clone(),
        };
        self.workers.push(worker.clone());
        self.handles.push(handle);
        Some(worker)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        for worker in &self.workers {
            worker.slot.state.store(SHUT_DOWN, Release);
            worker.thread.unpark();
        }
        for handle in self.handles.drain(..) {
            _ = handle.join();
        }
    }
}
