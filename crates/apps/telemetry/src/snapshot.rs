//! Reads the counters of the models and of the machine together.

use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

use schwann::system::{self, CoreTime, Counters, CudaCard, Memory, ProcessInfo, ResourceUsage};

/// All counters at one moment.
#[derive(Debug)]
pub struct Snapshot {
    pub(crate) taken: Instant,
    pub(crate) counters: Counters,
    /// The processes that have models and are visible from this container.
    pub(crate) processes: Vec<(ProcessInfo, ResourceUsage)>,
    pub(crate) cores: BTreeMap<usize, CoreTime>,
    pub(crate) memory: Memory,
    pub(crate) cuda_cards: Vec<CudaCard>,
}

impl Snapshot {
    /// Fails only if the models' counters cannot be read. What the operating system does not tell
    /// is left out.
    pub fn take() -> io::Result<Self> {
        let counters = system::counters()?;
        let processes = counters
            .processes()
            .map(|models| &models[0].process)
            .filter_map(|process| Some((process.clone(), process.usage()?)))
            .collect();
        Ok(Self {
            taken: Instant::now(),
            counters,
            processes,
            cores: system::core_times(),
            memory: system::memory(),
            cuda_cards: system::cuda_cards(),
        })
    }

    pub(crate) fn usage_of(&self, process: &ProcessInfo) -> Option<ResourceUsage> {
        self.processes
            .iter()
            .find(|(known, _)| known.key() == process.key())
            .map(|(_, usage)| *usage)
    }
}
