//! The executor: runs plans, on the host's thread pool and on a device.
//!
//! A [`Store`] holds a model's weights and what prepacks have made of them. An [`Executable`] joins
//! a plan to a store. For each run it binds every host segment to the sizes at hand, which fixes
//! the kernels' jobs and the address of every temporary, and then lets the threads of its
//! [`Placement`] go through the steps together.
//!
//! The runtime knows no hardware. The host's kernels come from a [`kernel::KernelLibrary`], and
//! segments for an accelerator go to a [`Device`].

mod arena;
mod binding;
mod collective;
mod context;
mod control;
pub mod counters;
mod device;
mod device_state;
mod error;
mod executable;
pub mod float_mode;
pub mod kernel;
mod launch;
mod memory;
mod memory_plan;
mod offload;
mod outputs;
mod placed;
mod placement;
mod recent;
mod run;
mod step_jobs;
mod store;
mod thread_pool;
pub mod topology;
mod uploads;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use arena::Arena;
pub use binding::Demand;
pub use context::{ExecutionContext, Machine};
pub use control::{Cancellation, HostBuffer, RunControl, StepTime};
pub use device::{
    Access, Allocation, Device, DeviceBuffer, DeviceMemory, DeviceSegment, Dispatch, ForeignMemory,
    Inspector, RunHooks,
};
pub use device_state::Mirror;
pub use error::RunError;
pub use executable::Executable;
pub use memory::{Workspaces, zeroed_buffer};
pub use placed::{DeviceOutputs, DeviceTensor, OutputAllocator, Placed};
pub use placement::Placement;
pub use store::{BytesRead, Store};
pub use thread_pool::{PoolGuard, for_each, on_openmp};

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
