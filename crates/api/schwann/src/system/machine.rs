//! The CPU, its NUMA nodes and the memory, as the operating system reports them.

use std::collections::BTreeMap;
use std::fs;

use rustix::param::clock_ticks_per_second;
use schwann_runtime::topology::{Cores, Topology};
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

fn text(path: impl AsRef<std::path::Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn field<'t>(text: &'t str, name: &str) -> Option<&'t str> {
    text.lines()
        .find_map(|line| {
            line.split_once(':')
                .filter(|(key, _)| key.trim_end().ends_with(name))
        })
        .map(|(_, value)| value.trim())
}

fn bytes(text: &str, name: &str) -> Option<u64> {
    Some(
        field(text, name)?
            .strip_suffix(" kB")?
            .parse::<u64>()
            .ok()?
            * 1024,
    )
}

/// The model name of the CPU, or else its architecture.
pub fn cpu_name() -> String {
    field(&text("/proc/cpuinfo"), "model name")
        .unwrap_or(std::env::consts::ARCH)
        .into()
}

/// The NUMA nodes with cores that this process may use. A machine without NUMA is one node.
pub fn numa_nodes() -> Vec<NumaNode> {
    let allowed = schwann_runtime::topology::allowed();
    let described = |node, cores: &Cores, memory| NumaNode {
        node,
        cores: cores.to_string(),
        physical_cores: Topology::of_this_machine(cores).physical_count(),
        memory,
    };
    let online = Cores::parse(&text("/sys/devices/system/node/online"))
        .filter(|nodes| nodes.len() > 1)
        .unwrap_or_default();
    let nodes = online.iter().filter_map(|&node| {
        let [cores, memory] = ["cpulist", "meminfo"]
            .map(|file| text(format!("/sys/devices/system/node/node{node}/{file}")));
        let cores: Cores = Cores::parse(&cores)?
            .iter()
            .copied()
            .filter(|core| allowed.contains(core))
            .collect();
        let [total_bytes, free, cached] =
            ["MemTotal", "MemFree", "FilePages"].map(|name| bytes(&memory, name).unwrap_or(0));
        let memory = Memory {
            total_bytes,
            used_bytes: total_bytes.saturating_sub(free + cached),
        };
        (!cores.is_empty()).then(|| described(node, &cores, memory))
    });
    Some(nodes.collect::<Vec<_>>())
        .filter(|all| !all.is_empty())
        .unwrap_or_else(|| vec![described(0, &allowed, memory())])
}

/// The memory of this machine. It is zero if the system does not tell.
pub fn memory() -> Memory {
    let memory = text("/proc/meminfo");
    let [total_bytes, available] =
        ["MemTotal", "MemAvailable"].map(|name| bytes(&memory, name).unwrap_or(0));
    Memory {
        total_bytes,
        used_bytes: total_bytes.saturating_sub(available),
    }
}

/// The times of the cores that this process may use, by their numbers.
pub fn core_times() -> BTreeMap<usize, CoreTime> {
    const IDLE: [usize; 2] = [3, 4];
    /// The later ones are parts of these.
    const KINDS: usize = 8;
    let allowed = schwann_runtime::topology::allowed();
    let tick = 1.0 / clock_ticks_per_second() as f64;
    let core = |line: &str| {
        let (core, times) = line.strip_prefix("cpu")?.split_once(' ')?;
        let times: Vec<f64> = times
            .split_whitespace()
            .take(KINDS)
            .filter_map(|ticks| ticks.parse().ok())
            .collect();
        let all = times.iter().sum::<f64>();
        let idle = IDLE.iter().filter_map(|&kind| times.get(kind)).sum::<f64>();
        Some((
            core.parse().ok().filter(|core| allowed.contains(core))?,
            CoreTime {
                busy_seconds: (all - idle) * tick,
                seconds: all * tick,
            },
        ))
    };
    text("/proc/stat").lines().filter_map(core).collect()
}
