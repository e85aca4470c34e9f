//! Reads the counters that every process publishes for its models.

use std::io;

pub use schwann_runtime::counters::{
    Category as MemoryCategory, Census as Counters, Identity as ModelInfo, Latencies,
    Live as ModelCounters, Owner as ProcessInfo, Reading as CounterValues, ResourceUsage,
    Status as RunStatus, Totals,
};

/// Reads the counters of all models that this user has open, in any process of this machine.
pub fn counters() -> io::Result<Counters> {
    schwann_runtime::counters::census()
}
