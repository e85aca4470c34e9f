//! Processes on macOS and Windows, as `sysinfo` describes them.

use std::path::{Path, PathBuf};

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

use super::{Process, ProcessStats};

pub fn name(process: Process) -> Option<String> {
    query(process, |found| found.name().to_string_lossy().into())
}

pub fn stats(process: Process) -> Option<ProcessStats> {
    query(process, |found| ProcessStats {
        start_time: found.start_time(),
        cpu_seconds: found.accumulated_cpu_time() as f64 / 1e3,
        resident_bytes: found.memory(),
    })
}

pub fn parent_executable() -> Option<PathBuf> {
    let parent = query(Process::Current, sysinfo::Process::parent)??;
    query(Process::Id(parent.as_u32()), |found| {
        found.exe().map(Path::to_path_buf)
    })?
}

fn query<T>(process: Process, read: impl FnOnce(&sysinfo::Process) -> T) -> Option<T> {
    let pid = Pid::from_u32(match process {
        Process::Current => std::process::id(),
        Process::Id(pid) => pid,
    });
    let wanted = ProcessRefreshKind::nothing()
        .with_cpu()
        .with_memory()
        .with_exe(UpdateKind::Always);
    let mut system = System::new();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), true, wanted);
    system.process(pid).map(read)
}
