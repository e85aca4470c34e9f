//! Runs plans.
//!
//! A [`Store`] holds a model's weights and what recipes made of them. An [`Executable`] joins a
//! plan to a store. For each run it binds every segment to the sizes at hand, which fixes the
//! kernels' jobs and the place of every temporary, and then lets the threads of its [`Placement`]
//! walk through the steps together. Segments for a GPU go to a [`Device`].

mod arena;
mod binding;
mod control;
pub mod counters;
mod device;
mod executable;
mod launch;
mod memory;
mod offload;
mod placement;
mod run;
mod store;
mod thread_pool;
pub mod topology;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::counters::Meter;
pub use binding::Demand;
pub use control::{Control, Lent, Limits, StepTime};
pub use device::{Access, Allocation, Device, Dispatch, Inspect, Loaded, Mirror, Watch};
pub use executable::Executable;
pub use memory::{Workspaces, lend_zeros};
pub use placement::Placement;
use schwann_comm::Rank;
use schwann_compiler::{Abilities, Plan, Precision};
use schwann_cpu::Isa;
use schwann_ir::ops::Operators;
use schwann_ir::{Graph, TypeError};
pub use store::{Store, Weight};
pub use thread_pool::{PoolGuard, for_each, on_openmp};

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
pub struct ExecutionContext {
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
    /// The GPU, if it is to use one.
    pub device: Option<Arc<dyn Device>>,
    /// The artifact that its weights are mapped from.
    pub weights_file: Option<schwann_os::Watch>,
}

impl ExecutionContext {
    /// `graph` after the passes that pay here. A GPU would have to stop to learn how much padding
    /// there is, so it keeps that.
    pub fn optimize(&self, graph: &Graph) -> Result<Graph, TypeError> {
        if self.device.is_some() {
            schwann_compiler::simplify(graph)
        } else {
            schwann_compiler::optimize(graph)
        }
    }

    /// The plan for running `graph` here.
    pub fn plan(&self, graph: &Graph, precision: &Precision) -> Plan {
        match self.gpu() {
            Some(gpu) => Plan::for_gpu(graph, self.machine.isa.target(), precision, gpu),
            None => Plan::new(graph, self.machine.isa.target(), precision),
        }
    }

    /// What its GPU can do, if it has one.
    pub fn gpu(&self) -> Option<Abilities> {
        self.device.as_ref().map(|device| device.abilities())
    }

    /// `cpu`, or the name of its GPU.
    pub fn device_name(&self) -> String {
        self.device
            .as_ref()
            .map_or("cpu".into(), |device| device.name())
    }

    /// What its arithmetic depends on: the name of its GPU, or else its instruction set.
    pub fn processor(&self) -> String {
        self.device
            .as_ref()
            .map_or(self.machine.isa.target().name().into(), |device| {
                device.name()
            })
    }

    /// The threads of all stages and replicas together.
    pub fn threads(&self) -> usize {
        self.machine.threads * self.placement.width()
    }
}

impl From<Machine> for ExecutionContext {
    fn from(machine: Machine) -> Self {
        Self {
            machine,
            placement: Arc::default(),
            operators: Operators::default(),
            meter: Meter::default(),
            rank: None,
            device: None,
            weights_file: None,
        }
    }
}

/// The cores that this process may use at once, given its affinity mask and its cgroup's quota.
pub fn available_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Locks `mutex`. What these mutexes guard is valid at every moment, so a panic elsewhere does not
/// spoil it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Locks a cache, unless that takes long: in a forked child, the thread that holds the lock may not
/// exist.
fn try_lock<T>(cache: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    const ATTEMPTS: usize = 200;
    (0..ATTEMPTS).find_map(|_| {
        cache
            .try_lock()
            .inspect_err(|_| std::hint::spin_loop())
            .ok()
    })
}
