//! Thread pools. All models that run on the same cores share a pool, which ends with the last of
//! them.
//!
//! A caller leases idle workers once for a whole list of steps (`workers`), and goes through the
//! steps with them, with work stealing and a barrier (`schedule`). Afterwards the workers spin
//! briefly, in case another run follows, and then park. They are pinned to the pool's set of cores,
//! if it has one, but never to a single core.

mod openmp;
mod prefetch;
mod schedule;
mod steps;
mod sync;
mod workers;

use std::cell::RefCell;
use std::mem::{self, ManuallyDrop};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use openmp::OpenMp;
pub use openmp::on_openmp;
pub(crate) use schedule::{StepInfo, WorkItem};
use schwann_os::affinity::{AffinityGuard, pin};
pub(crate) use steps::run_steps;
use workers::{Lease, Task, Workers};

use crate::topology::Cores;
use crate::{available_cores, lock, try_lock};

thread_local! {
    /// The pool that this thread has entered. It has no destructor, so that it stays usable while
    /// the program exits; each [`PoolGuard`] restores the previous value.
    static CURRENT: RefCell<ManuallyDrop<Option<Arc<ThreadPool>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

/// Calls `task(0)` on this thread, and `task(1)` to `task(workers)` on workers of the current pool,
/// as far as any are idle and start in time. So `task(0)` must be able to do everything alone.
/// Returns when all calls have returned.
fn parallel_region(workers: usize, task: &Task) {
    if workers == 0 {
        return task(0);
    }
    // OpenMP's threads cannot be pinned to a pool's cores.
    if let Some(openmp) = OpenMp::with_workers(workers)
        && CURRENT.with_borrow(|pool| pool.as_ref().is_some_and(|pool| pool.cores.is_none()))
    {
        return openmp.run(workers, task);
    }
    let lease = CURRENT.with_borrow(|pool| match &**pool {
        Some(pool) => pool.acquire(workers),
        None => Lease::default(),
    });
    lease.run(task);
}

/// Calls `work` for each of `items`, on this thread and on workers of the current pool, with up to
/// `threads` threads in all. A panic is resumed on this thread.
pub fn for_each<T>(threads: usize, items: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let max_items = items.size_hint().1.unwrap_or(usize::MAX);
    let workers = threads.min(max_items).saturating_sub(1);
    let items = Mutex::new(items);
    let next_item = || lock(&items).next();
    let panic = Mutex::new(None);
    parallel_region(workers, &|_| {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            while let Some(item) = next_item() {
                work(item);
            }
        }));
        if let Err(caught) = outcome {
            *lock(&panic) = Some(caught);
        }
    });
    if let Some(panic) = lock(&panic).take() {
        resume_unwind(panic);
    }
}

/// The worker threads of one set of cores.
pub(crate) struct ThreadPool {
    /// `None` if the pool runs wherever the process may.
    pub cores: Option<Cores>,
    workers: Mutex<Option<ProcessWorkers>>,
}

/// Workers with the process that spawned them, since threads do not survive a fork.
struct ProcessWorkers {
    process_id: u32,
    workers: Workers,
}

/// While it lives, its thread is pinned to a pool's cores, and gets workers from that pool.
pub struct PoolGuard {
    previous: Option<Arc<ThreadPool>>,
    _affinity: Option<AffinityGuard>,
}

impl ThreadPool {
    /// The pool that all users of `cores` share.
    pub fn on(cores: Option<Cores>) -> Arc<Self> {
        static POOLS: Mutex<Vec<Weak<ThreadPool>>> = Mutex::new(Vec::new());
        let Some(mut pools) = try_lock(&POOLS) else {
            return Self::new(cores);
        };
        pools.retain(|pool| pool.strong_count() > 0);
        let mut live = pools.iter().filter_map(Weak::upgrade);
        if let Some(pool) = live.find(|pool| pool.cores == cores) {
            return pool;
        }
        let pool = Self::new(cores);
        pools.push(Arc::downgrade(&pool));
        pool
    }

    fn new(cores: Option<Cores>) -> Arc<Self> {
        Arc::new(Self {
            cores,
            workers: Mutex::new(None),
        })
    }

    /// Makes this the calling thread's current pool.
    pub fn enter(self: &Arc<Self>) -> PoolGuard {
        PoolGuard {
            previous: make_current(Some(self.clone())),
            _affinity: self.cores.as_ref().map(pin),
        }
    }

    /// Leases up to `wanted` workers. The caller is on the pool's cores, so new workers are too.
    fn acquire(&self, wanted: usize) -> Lease {
        let Some(mut workers) = try_lock(&self.workers) else {
            return Lease::default();
        };
        abandon_if_forked(&mut workers);
        let own = workers.get_or_insert_with(|| ProcessWorkers {
            process_id: process::id(),
            workers: Workers::new(available_cores() - 1),
        });
        own.workers.acquire(wanted)
    }
}

/// Forgets workers that belong to the parent process: joining them would never return.
fn abandon_if_forked(workers: &mut Option<ProcessWorkers>) {
    mem::forget(workers.take_if(|workers| workers.process_id != process::id()));
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        let workers = self.workers.get_mut();
        abandon_if_forked(workers.unwrap_or_else(PoisonError::into_inner));
    }
}

impl Drop for PoolGuard {
    fn drop(&mut self) {
        make_current(self.previous.take());
    }
}

/// Sets this thread's current pool, and returns the previous one.
fn make_current(pool: Option<Arc<ThreadPool>>) -> Option<Arc<ThreadPool>> {
    ManuallyDrop::into_inner(CURRENT.replace(ManuallyDrop::new(pool)))
}
