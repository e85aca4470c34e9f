//! Counters that a process publishes for each of its models, with no daemon.
//!
//! Each open model has a small file in a folder that only its user can read. The model's [`Meter`]
//! maps the file, counts there with atomic additions, and holds a lock on it. A file without a lock
//! belongs to a model that was closed or whose process died. The next process that scans the folder
//! adds that file to the [`Totals`] and removes it. [`read_counters`] reads all counters, for
//! `schwann top` and `schwann monitor`.

mod folder;
mod latency;
mod meter;
mod process;
mod shared;

use std::collections::BTreeMap;

pub use folder::{Counters, ModelCounters, read_counters};
pub use latency::Latencies;
pub use meter::{Charge, Meter};
pub use process::{ProcessInfo, ResourceUsage};
use serde::{Deserialize, Serialize};

/// The description that a model publishes with its counters. Other releases read it too, so fields
/// may be added, but never changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelInfo {
    /// The name that users know the model by.
    pub name: String,
    /// The precision that it computes in.
    pub precision: String,
    /// `cpu`, or a GPU with its number and name.
    pub device: String,
    /// The instruction set that its kernels use.
    pub isa: String,
    /// The most threads that work for it at once.
    pub threads: usize,
    /// The cores that it is pinned to; empty if it is not pinned.
    pub cores: String,
}

/// How a run ended. The discriminant is the index of a counter in the shared file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunStatus {
    /// The run gave its outputs.
    Completed,
    /// The inputs did not suit the model.
    IncorrectInput,
    /// The run passed its deadline.
    TimedOut,
    /// The check for NaN found one.
    NumericalError,
    /// The run failed for any other reason.
    Failed,
}

impl RunStatus {
    /// Every status, with its name in metrics and JSON.
    pub const NAMES: [(Self, &str); 5] = [
        (Self::Completed, "completed"),
        (Self::IncorrectInput, "incorrect_input"),
        (Self::TimedOut, "timed_out"),
        (Self::NumericalError, "numerical_error"),
        (Self::Failed, "failed"),
    ];
}

/// What a model's memory is for. The discriminant is the index of a counter in the shared file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MemoryCategory {
    /// Weights, both plain and prepacked.
    Weights,
    /// The pages of the KV cache that have been used.
    KvCache,
    /// The temporaries that are kept between runs.
    Scratch,
    /// The weights and the KV cache in a GPU's memory. The other categories are the host's.
    Gpu,
}

impl MemoryCategory {
    /// Every category, with its name in metrics and JSON.
    pub const NAMES: [(Self, &str); 4] = [
        (Self::Weights, "weights"),
        (Self::KvCache, "kv_cache"),
        (Self::Scratch, "scratch"),
        (Self::Gpu, "gpu"),
    ];
}

/// The sums of counters over many models.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    /// The number of models that have been opened.
    pub models: u64,
    /// The number of runs, by how they ended.
    pub runs: BTreeMap<RunStatus, u64>,
    /// The floating-point operations in matmuls.
    pub flops: f64,
}

/// The counters of one model at one moment.
#[derive(Clone, Debug)]
pub struct CounterValues {
    /// The number of runs since the model was opened, by how they ended.
    pub runs: BTreeMap<RunStatus, u64>,
    /// The floating-point operations in the matmuls of those runs.
    pub flops: u64,
    /// The latencies of the completed runs.
    pub latencies: Latencies,
    /// The bytes in use, by category.
    pub memory: BTreeMap<MemoryCategory, u64>,
}

impl Totals {
    fn add(&mut self, values: &CounterValues) {
        self.models += 1;
        self.flops += values.flops as f64;
        for (&status, count) in &values.runs {
            *self.runs.entry(status).or_default() += count;
        }
    }
}
