//! The CPU, its NUMA nodes and the memory, as the operating system reports them.

use std::collections::BTreeMap;

use schwann_os::machine;
use schwann_runtime::topology::{Cores, Topology, allowed};
use serde::Serialize;

/// A NUMA node, as far as this process may use it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NumaNode {
    /// The system's number for the node.
    pub node: usize,
    /// Its cores, as a list such as `0-15`.
    pub cores: String,
    /// The number of its cores, counting SMT siblings once.
    pub physical_cores: usize,
    /// Its local memory.
    pub memory: Memory,
}

/// The memory of a machine or a NUMA node.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// The installed memory.
    pub total_bytes: u64,
    /// What the system could not give to a new process.
    pub used_bytes: u64,
}

/// How a core has spent its time since the machine started.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CoreTime {
    /// The time for which it was not idle.
    pub busy_seconds: f64,
    /// All of its time.
    pub seconds: f64,
}

impl Memory {
    fn new(usage: machine::MemoryUsage) -> Self {
        Self {
            total_bytes: usage.total_bytes,
            used_bytes: usage.used_bytes,
        }
    }
}

impl NumaNode {
    fn new(node: usize, cores: &Cores, memory: Memory) -> Self {
        Self {
            node,
            cores: cores.to_string(),
            physical_cores: Topology::of_this_machine(cores).physical_count(),
            memory,
        }
    }
}

/// The model name of the CPU, or else its architecture.
pub fn cpu_name() -> String {
    machine::cpu_name().unwrap_or_else(|| std::env::consts::ARCH.into())
}

/// The NUMA nodes with cores that this process may use. A machine without NUMA is one node.
pub fn numa_nodes() -> Vec<NumaNode> {
    let allowed = allowed();
    let mut nodes = Vec::new();
    for node in machine::numa_nodes() {
        let cores = node.cores.iter().copied();
        let cores: Cores = cores.filter(|core| allowed.contains(core)).collect();
        if !cores.is_empty() {
            nodes.push(NumaNode::new(node.id, &cores, Memory::new(node.memory)));
        }
    }
    if nodes.is_empty() {
        nodes.push(NumaNode::new(0, &allowed, memory()));
    }
    nodes
}

/// The memory of this machine. It is zero if the system does not tell.
pub fn memory() -> Memory {
    Memory::new(machine::memory())
}

/// The times of the cores that this process may use, by their numbers. Only Linux reports them;
/// elsewhere the map is empty.
pub fn core_times() -> BTreeMap<usize, CoreTime> {
    let allowed = allowed();
    let mut times = BTreeMap::new();
    for (core, time) in machine::core_times() {
        if allowed.contains(&core) {
            let time = CoreTime {
                busy_seconds: time.busy_seconds,
                seconds: time.total_seconds,
            };
            times.insert(core, time);
        }
    }
    times
}

/// The files that describe the operating system and its limits, for a bug report: the absolute path
/// of each, and its text. They hold no secrets. Only Linux has such files.
pub fn diagnostic_files() -> Vec<(&'static str, String)> {
    let paths = machine::DIAGNOSTIC_FILES.iter();
    paths
        .filter_map(|&path| Some((path, std::fs::read_to_string(path).ok()?)))
        .collect()
}
