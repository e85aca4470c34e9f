//! The machine, as `/proc` and `/sys` describe it.

use std::collections::BTreeMap;
use std::fs;

use rustix::param::clock_ticks_per_second;

use super::{CoreTime, MemoryUsage, NumaNode};
use crate::Cores;

pub const DIAGNOSTIC_FILES: &[&str] = &[
    "/etc/os-release",
    "/proc/cpuinfo",
    "/proc/meminfo",
    "/proc/self/limits",
    "/proc/sys/kernel/osrelease",
    "/sys/fs/cgroup/cpu.max",
    "/sys/fs/cgroup/cpu/cpu.cfs_quota_us",
    "/sys/fs/cgroup/memory.max",
    "/sys/kernel/mm/transparent_hugepage/enabled",
];

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

pub fn cpu_name() -> Option<String> {
    field(&read("/proc/cpuinfo"), "model name").map(String::from)
}

pub fn memory() -> MemoryUsage {
    let meminfo = read("/proc/meminfo");
    let total_bytes = bytes(&meminfo, "MemTotal");
    MemoryUsage {
        total_bytes,
        used_bytes: total_bytes.saturating_sub(bytes(&meminfo, "MemAvailable")),
    }
}

pub fn numa_nodes() -> Vec<NumaNode> {
    // The list of nodes has the format of a list of cores.
    match Cores::parse(&read("/sys/devices/system/node/online")) {
        Some(ids) if ids.len() > 1 => ids.iter().filter_map(|&id| numa_node(id)).collect(),
        _ => Vec::new(),
    }
}

fn numa_node(id: usize) -> Option<NumaNode> {
    let folder = format!("/sys/devices/system/node/node{id}");
    let cores = Cores::parse(&read(&format!("{folder}/cpulist")))?;
    let meminfo = read(&format!("{folder}/meminfo"));
    let total_bytes = bytes(&meminfo, "MemTotal");
    let available = bytes(&meminfo, "MemFree") + bytes(&meminfo, "FilePages");
    let memory = MemoryUsage {
        total_bytes,
        used_bytes: total_bytes.saturating_sub(available),
    };
    Some(NumaNode { id, cores, memory })
}

pub fn core_times() -> BTreeMap<usize, CoreTime> {
    read("/proc/stat").lines().filter_map(core_time).collect()
}

/// Parses a line of `/proc/stat` such as `cpu3 4705 356 584 3699 23 0 12 0 0 0`.
fn core_time(line: &str) -> Option<(usize, CoreTime)> {
    /// The columns `idle` and `iowait`.
    const IDLE_COLUMNS: [usize; 2] = [3, 4];
    /// The later columns, for guests, are included in these.
    const COLUMNS: usize = 8;
    let (core, columns) = line.strip_prefix("cpu")?.split_once(' ')?;
    let ticks: Vec<f64> = columns
        .split_whitespace()
        .take(COLUMNS)
        .filter_map(|ticks| ticks.parse().ok())
        .collect();
    let total: f64 = ticks.iter().sum();
    let idle: f64 = IDLE_COLUMNS.iter().filter_map(|&at| ticks.get(at)).sum();
    let tick = 1.0 / clock_ticks_per_second() as f64;
    let time = CoreTime {
        busy_seconds: (total - idle) * tick,
        total_seconds: total * tick,
    };
    Some((core.parse().ok()?, time))
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The value in the first line `KEY: VALUE` whose key ends with `name`. A node's keys have a
/// prefix.
fn field<'t>(text: &'t str, name: &str) -> Option<&'t str> {
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(key, _)| key.trim_end().ends_with(name))
        .map(|(_, value)| value.trim())
}

/// A size in a `meminfo` file, or 0 if it is missing.
fn bytes(meminfo: &str, name: &str) -> u64 {
    let kibibytes = field(meminfo, name).and_then(|value| value.strip_suffix(" kB")?.parse().ok());
    kibibytes.unwrap_or(0) * 1024
}
