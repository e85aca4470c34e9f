//! Runs plans on the CPU.
//!
//! A [`Store`] holds a model's weights and what recipes made of them. An [`Executable`] joins a plan to a store.
//! For each run it binds every segment to the sizes at hand, which fixes the kernels' jobs and the place of every
//! temporary, and then lets the threads of its [`Placement`] walk through the steps together.

mod arena;
mod binding;
mod control;
mod executable;
mod launch;
mod memory;
mod openmp;
mod placement;
mod pool;
mod readahead;
mod run;
mod schedule;
mod store;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use binding::Demand;
pub use control::{Control, Lent, Limits, StepTime};
pub use executable::Executable;
pub use memory::{Workspaces, lend_zeros};
pub use openmp::on_openmp;
pub use placement::Placement;
pub use pool::{Membership, for_each};
use schwann_counters::Meter;
use schwann_ir::ops::Operators;
use schwann_kernels::Isa;
use schwann_ranks::Rank;
pub use store::{Store, Weight};

/// What a plan runs on.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// The instruction set.
    pub isa: Isa,
    /// The most threads for one run, the caller's included.
    pub threads: usize,
}

/// All that a plan needs of its surroundings.
#[derive(Clone)]
pub struct Host {
    /// That of each stage of each replica.
    pub machine: Machine,
    /// The cores.
    pub placement: Arc<Placement>,
    /// The code of its custom operators.
    pub operators: Operators,
    /// Counts its arithmetic and its temporaries.
    pub meter: Meter,
    /// Its end of the job, if it is one of several ranks.
    pub rank: Option<Arc<Rank>>,
}

impl Host {
    /// The threads of all stages and replicas together.
    pub fn threads(&self) -> usize {
        self.machine.threads * self.placement.width()
    }
}

impl From<Machine> for Host {
    fn from(machine: Machine) -> Self {
        Self {
            machine,
            placement: Arc::default(),
            operators: Operators::default(),
            meter: Meter::default(),
            rank: None,
        }
    }
}

/// The cores that this process may use at once, given its affinity mask and its cgroup's quota.
pub fn available_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Locks `mutex`. What these mutexes guard is valid at every moment, so a panic elsewhere does not spoil it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Locks a cache, unless that takes long: in a forked child, the thread that holds the lock may not exist.
fn try_lock<T>(cache: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    const ATTEMPTS: usize = 200;
    (0..ATTEMPTS).find_map(|_| cache.try_lock().inspect_err(|_| std::hint::spin_loop()).ok())
}
