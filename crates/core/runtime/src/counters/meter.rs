//! The writing end.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::counters::cells::{Cells, Mapped};
use crate::counters::latency::bucket_of;
use crate::counters::{Category, Identity, Status, folder};

/// The counters of one model. Clones share them, and they count nothing until they are published.
#[derive(Clone, Default)]
pub struct Meter(Arc<OnceLock<Published>>);

struct Published {
    identity: Identity,
    /// Absent if counters are off or cannot be had.
    file: Option<(Mapped, File)>,
}

/// Memory that counts until this is dropped.
pub struct Charge {
    meter: Meter,
    category: Category,
    bytes: u64,
}

impl Meter {
    /// Shows the model to `schwann top` and its kin, until the last clone is dropped. A model runs
    /// as well without, so a failure is silent; those tools then tell of the folder.
    pub fn publish(&self, identity: Identity) {
        let is_off = std::env::var_os("SCHWANN_COUNTERS")
            .is_some_and(|value| value == "off" || value == "0");
        _ = self.0.set(Published {
            file: (!is_off).then(|| folder::add(&identity).ok()).flatten(),
            identity,
        });
    }

    /// What it was published as.
    pub fn identity(&self) -> Option<&Identity> {
        self.0.get().map(|published| &published.identity)
    }

    /// Counts a run.
    pub fn ran(&self, status: Status, time: Duration) {
        let Some(cells) = self.cells() else { return };
        cells.runs[status as usize].fetch_add(1, Relaxed);
        if status == Status::Completed {
            cells.latencies[bucket_of(time)].fetch_add(1, Relaxed);
            cells.nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed);
        }
    }

    /// Counts arithmetic.
    pub fn computed(&self, flops: u64) {
        if let Some(cells) = self.cells().filter(|_| flops > 0) {
            cells.flops.fetch_add(flops, Relaxed);
        }
    }

    /// No bytes yet.
    pub fn charge(&self, category: Category) -> Charge {
        Charge {
            meter: self.clone(),
            category,
            bytes: 0,
        }
    }

    fn cells(&self) -> Option<&Cells> {
        self.0.get()?.file.as_ref().map(|(cells, _)| &**cells)
    }
}

impl Charge {
    /// Makes it at least `bytes`.
    pub fn raise_to(&mut self, bytes: usize) {
        if let Some(cells) = self.meter.cells().filter(|_| bytes as u64 > self.bytes) {
            cells.memory[self.category as usize].fetch_add(bytes as u64 - self.bytes, Relaxed);
            self.bytes = bytes as u64;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some(cells) = self.meter.cells() {
            // A forked child gives back what its parent was charged.
            _ = cells.memory[self.category as usize]
                .fetch_update(Relaxed, Relaxed, |all| Some(all.saturating_sub(self.bytes)));
        }
    }
}
