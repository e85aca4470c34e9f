//! The machine: its name, its CPU's topology, its memory and its load.
//!
//! Linux reports all of these. On macOS and Windows the machine counts as one NUMA node of equal
//! cores without SMT, and there are no times for single cores.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "other.rs")]
mod sys;
mod sysfs;

use std::collections::BTreeMap;

pub use sysfs::{CoreLocation, locate_cores, locate_cores_in};

use crate::Cores;

/// The size and the use of some memory.
#[derive(Clone, Copy, Debug)]
pub struct MemoryUsage {
    /// All of the memory.
    pub total_bytes: u64,
    /// The part that the system could not give to a new process.
    pub used_bytes: u64,
}

/// A NUMA node.
#[derive(Clone, Debug)]
pub struct NumaNode {
    /// The system's number for the node.
    pub id: usize,
    /// All of the node's cores, whether or not this process may use them.
    pub cores: Cores,
    /// The node's local memory.
    pub memory: MemoryUsage,
}

/// How a core has spent its time since the machine started.
#[derive(Clone, Copy, Debug, Default)]
pub struct CoreTime {
    /// The time in which it was neither idle nor waiting for I/O.
    pub busy_seconds: f64,
    /// All of the time.
    pub total_seconds: f64,
}

/// The machine's host name.
pub fn host_name() -> String {
    sys::host_name()
}

/// The CPU's model name, if the system reports one.
pub fn cpu_name() -> Option<String> {
    sys::cpu_name()
}

/// The memory of the whole machine.
pub fn memory() -> MemoryUsage {
    sys::memory()
}

/// The NUMA nodes that have cores. The list is empty unless the machine has several nodes.
pub fn numa_nodes() -> Vec<NumaNode> {
    sys::numa_nodes()
}

/// The times of all cores, by the number of the core.
pub fn core_times() -> BTreeMap<usize, CoreTime> {
    sys::core_times()
}

/// The paths of the text files that describe the system and its limits, for a bug report. They hold
/// no secrets, and some may not exist.
pub const DIAGNOSTIC_FILES: &[&str] = sys::DIAGNOSTIC_FILES;
