//! The side that counts: a model's handle to its counters.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::folder::ModelFile;
use super::latency::bucket_of;
use super::shared::SharedCounters;
use super::{MemoryCategory, ModelInfo, RunStatus};

/// The counters of one model. Clones share them, and they count nothing until they are published.
#[derive(Clone, Default)]
pub struct Meter(Arc<OnceLock<Published>>);

struct Published {
    info: ModelInfo,
    /// `None` if counters are off, or if the file could not be created.
    file: Option<ModelFile>,
}

/// Memory that is charged to a model's counters until this is dropped.
pub struct Charge {
    meter: Meter,
    category: MemoryCategory,
    bytes: u64,
}

impl Meter {
    /// Makes the model visible to `schwann top` and the other monitors, until the last clone is
    /// dropped. A failure is silent, since the model runs as well without; the monitors then report
    /// what is wrong with the folder.
    pub fn publish(&self, info: ModelInfo) {
        let is_off = std::env::var_os("SCHWANN_COUNTERS")
            .is_some_and(|value| value == "off" || value == "0");
        let file = if is_off {
            None
        } else {
            ModelFile::create(&info).ok()
        };
        _ = self.0.set(Published { info, file });
    }

    /// The description that the model was published with.
    pub fn info(&self) -> Option<&ModelInfo> {
        self.0.get().map(|published| &published.info)
    }

    /// Counts a run that took `time`. Only a completed run adds to the latencies.
    pub fn ran(&self, status: RunStatus, time: Duration) {
        let Some(counters) = self.counters() else {
            return;
        };
        counters.runs[status as usize].fetch_add(1, Relaxed);
        if status == RunStatus::Completed {
            counters.latencies[bucket_of(time)].fetch_add(1, Relaxed);
            counters
                .nanoseconds
                .fetch_add(time.as_nanos() as u64, Relaxed);
        }
    }

    /// Counts floating-point operations in matmuls.
    pub fn computed(&self, flops: u64) {
        if let Some(counters) = self.counters().filter(|_| flops > 0) {
            counters.flops.fetch_add(flops, Relaxed);
        }
    }

    /// Opens a charge for memory of `category`. It starts at zero bytes.
    pub fn charge(&self, category: MemoryCategory) -> Charge {
        Charge {
            meter: self.clone(),
            category,
            bytes: 0,
        }
    }

    fn counters(&self) -> Option<&SharedCounters> {
        Some(self.0.get()?.file.as_ref()?.mapping.counters())
    }
}

impl Charge {
    /// Raises the charge to `bytes`, if it is lower.
    pub fn raise_to(&mut self, bytes: usize) {
        if let Some(counters) = self.meter.counters().filter(|_| bytes as u64 > self.bytes) {
            counters.memory[self.category as usize].fetch_add(bytes as u64 - self.bytes, Relaxed);
            self.bytes = bytes as u64;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some(counters) = self.meter.counters() {
            // It saturates, since a forked child also gives back what its parent was charged.
            _ = counters.memory[self.category as usize]
                .fetch_update(Relaxed, Relaxed, |all| Some(all.saturating_sub(self.bytes)));
        }
    }
}
