//! The hardware that this process may use, and the counters of the models that run on it.
//!
//! ```
//! use schwann::system;
//!
//! let best = system::instruction_sets().pop().expect("portable code runs anywhere");
//! println!("{} with {best}", system::cpu_name());
//! for node in system::numa_nodes() {
//!     println!("NUMA node {} has the cores {}", node.node, node.cores);
//! }
//! ```

mod counters;
#[cfg(feature = "gpu")]
mod gpu;
mod machine;
mod roofline;

use std::collections::BTreeMap;

pub use counters::{
    CounterValues, Counters, Latencies, MemoryCategory, ModelCounters, ModelInfo, ProcessInfo,
    ResourceUsage, RunStatus, Totals, counters,
};
#[cfg(feature = "gpu")]
pub use gpu::{CudaCard, Gpu, cuda_cards, cuda_obstacle, gpus};
pub use machine::{
    CoreTime, Memory, NumaNode, core_times, cpu_name, diagnostic_files, memory, numa_nodes,
};
pub use roofline::Roofline;
use schwann_runtime::topology::{self, Cores};
use serde::Serialize;

/// The cores that one process has claimed through `SCHWANN_NUM_CORES` or `SCHWANN_VISIBLE_CORES`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CoreClaim {
    /// The process's id, or 0 for a process in another container.
    pub pid: u32,
    /// The system's numbers for the cores, in ascending order. They are serialized as a list such
    /// as `0-3,6`.
    #[serde(serialize_with = "serialize_cores")]
    pub cores: Vec<usize>,
}

fn serialize_cores<S: serde::Serializer>(cores: &[usize], out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&core_list(cores))
}

/// Writes `cores` as Linux does, such as `0-3,6`.
pub fn core_list(cores: &[usize]) -> String {
    Cores::from_iter(cores.iter().copied()).to_string()
}

/// The claims on the cores that this process may use, by ascending process id.
pub fn core_claims() -> Vec<CoreClaim> {
    let mut by_process = BTreeMap::<u32, Vec<usize>>::new();
    for (core, pid) in topology::holders() {
        by_process.entry(pid.unwrap_or(0)).or_default().push(core);
    }
    by_process
        .into_iter()
        .map(|(pid, cores)| CoreClaim { pid, cores })
        .collect()
}

/// The instruction sets that this CPU has, the best last. They are named as
/// [`Options::target`](crate::Options::target) takes them.
pub fn instruction_sets() -> Vec<&'static str> {
    schwann_cpu::Isa::available()
        .into_iter()
        .map(|isa| isa.target().name())
        .collect()
}

/// Bounds the memory that the C library's allocator holds back for threads that have ended. A
/// server whose threads come and go should call it once, before it starts them.
///
/// It limits glibc to one malloc arena for every four cores, unless `MALLOC_ARENA_MAX` is set. With
/// another C library it does nothing.
pub fn limit_malloc_arenas() {
    schwann_os::memory::limit_malloc_arenas();
}
