//! The process that has opened a model.

use std::env;

use schwann_os::process::Process;
use serde::{Deserialize, Serialize};

/// A process, as it was when it opened a model.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessInfo {
    /// The process id.
    pub pid: u32,
    /// When the process started; on Linux, in clock ticks since boot.
    pub start_ticks: u64,
    /// The name of its program. The arguments are left out, since they may hold secrets.
    pub command: String,
    /// The value of `SCHWANN_PROCESS_TAG`, or an empty string.
    pub tag: String,
    /// The release of schwann that it runs.
    pub version: String,
}

/// The CPU time and the memory that a process uses.
#[derive(Clone, Copy, Debug)]
pub struct ResourceUsage {
    /// User and system time since the process started.
    pub cpu_seconds: f64,
    /// The resident set size of the whole process.
    pub resident_bytes: u64,
}

impl ProcessInfo {
    pub(super) fn current() -> Self {
        Self {
            pid: std::process::id(),
            start_ticks: Process::Current.stats().map_or(0, |stats| stats.start_time),
            command: Process::Current.name().unwrap_or_default(),
            tag: env::var("SCHWANN_PROCESS_TAG").unwrap_or_default(),
            version: env!("CARGO_PKG_VERSION").into(),
        }
    }

    /// The id and the start time, which together identify the process. It can change its name and
    /// its tag, and a process of another container can have the same id.
    pub fn key(&self) -> (u32, u64) {
        (self.pid, self.start_ticks)
    }

    /// The process's usage now. `None` if it has ended, or if its id means another process in this
    /// container.
    pub fn usage(&self) -> Option<ResourceUsage> {
        let stats = Process::Id(self.pid).stats()?;
        (stats.start_time == self.start_ticks).then_some(ResourceUsage {
            cpu_seconds: stats.cpu_seconds,
            resident_bytes: stats.resident_bytes,
        })
    }
}
