//! What the machine and this user's models are doing: a [`Snapshot`] of all counters, a [`Report`]
//! of what happened between two, and the [`metrics`] that Prometheus scrapes.
#![forbid(unsafe_code)]

mod metrics;
mod report;
mod system;

use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

pub use metrics::metrics;
pub use report::{CoreReport, ModelReport, ModelState, ProcessReport, Report};
use schwann_runtime::counters::{Census, ResourceUsage};
use system::CoreTime;
pub use system::{Memory, Node, cpu_name, nodes};

/// All counters at one moment.
pub struct Snapshot {
    taken: Instant,
    census: Census,
    /// By the key of a process, for those that can be seen from here.
    usage: BTreeMap<(u32, u64), ResourceUsage>,
    cores: BTreeMap<usize, CoreTime>,
    memory: Memory,
}

impl Snapshot {
    /// It fails only if the counters cannot be read. What the system does not tell is left out.
    pub fn take() -> io::Result<Self> {
        let census = schwann_runtime::counters::census()?;
        let usage = census
            .processes()
            .map(|models| &models[0].owner)
            .filter_map(|owner| Some((owner.key(), owner.usage()?)))
            .collect();
        Ok(Self {
            taken: Instant::now(),
            census,
            usage,
            cores: system::core_times(),
            memory: Memory::of_machine(),
        })
    }
}
