//! Reads the counters that every process publishes for its models.

use std::io;

pub use schwann_runtime::counters::{
    CounterValues, Counters, Latencies, MemoryCategory, ModelCounters, ModelInfo, ProcessInfo,
    ResourceUsage, RunStatus, Totals,
};

/// Reads the counters of all models that this user has open, in any process of this machine.
pub fn counters() -> io::Result<Counters> {
    schwann_runtime::counters::read_counters()
}
