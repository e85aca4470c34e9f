//! The machine on macOS and Windows, as `sysinfo` describes it.

use std::collections::BTreeMap;

use sysinfo::{CpuRefreshKind, System};

use super::{CoreTime, MemoryUsage, NumaNode};

pub const DIAGNOSTIC_FILES: &[&str] = &[];

pub fn host_name() -> String {
    System::host_name().unwrap_or_default()
}

pub fn cpu_name() -> Option<String> {
    let mut system = System::new();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let name = system.cpus().first()?.brand().trim();
    (!name.is_empty()).then(|| name.into())
}

pub fn memory() -> MemoryUsage {
    let mut system = System::new();
    system.refresh_memory();
    let total_bytes = system.total_memory();
    MemoryUsage {
        total_bytes,
        used_bytes: total_bytes.saturating_sub(system.available_memory()),
    }
}

pub fn numa_nodes() -> Vec<NumaNode> {
    Vec::new()
}

pub fn core_times() -> BTreeMap<usize, CoreTime> {
    BTreeMap::new()
}
