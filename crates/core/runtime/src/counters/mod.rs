//! Counters that a process publishes for each of its models, with no daemon.
//!
//! Each model has a small file in a folder that only its user can read. It maps the file and counts
//! there with atomic additions, and holds a lock on it. A file without a lock is that of a model
//! which has gone, in whatever way; whoever comes next adds it to the [`Totals`] and removes it.

mod cells;
mod folder;
mod latency;
mod meter;
mod owner;

use std::collections::BTreeMap;

pub use folder::{Census, Live, census};
pub use latency::Latencies;
pub use meter::{Charge, Meter};
pub use owner::{Owner, ResourceUsage};
use serde::{Deserialize, Serialize};

/// What a model says of itself. Readers of other releases may meet it, so a field can be added and
/// never changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    /// What people know it by.
    pub name: String,
    /// Its arithmetic.
    pub precision: String,
    /// Its instruction set.
    pub isa: String,
    /// The most threads that work for it at once.
    pub threads: usize,
    /// The cores that it is kept to; empty if it runs anywhere.
    pub cores: String,
}

/// How a run ended. The order is that of the cells in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// It gave its outputs.
    Completed,
    /// Its inputs did not suit the model.
    IncorrectInput,
    /// It took too long.
    TimedOut,
    /// It gave NaN, and that is checked.
    NumericalError,
    /// Anything else.
    Failed,
}

impl Status {
    /// All, with their names.
    pub const NAMES: [(Self, &str); 5] = [
        (Self::Completed, "completed"),
        (Self::IncorrectInput, "incorrect_input"),
        (Self::TimedOut, "timed_out"),
        (Self::NumericalError, "numerical_error"),
        (Self::Failed, "failed"),
    ];
}

/// What a model's memory is for. The order is that of the cells in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Category {
    /// Plain and packed.
    Weights,
    /// The pages that have been used.
    KvCache,
    /// The temporaries that are kept between runs.
    Scratch,
}

impl Category {
    /// All, with their names.
    pub const NAMES: [(Self, &str); 3] = [
        (Self::Weights, "weights"),
        (Self::KvCache, "kv_cache"),
        (Self::Scratch, "scratch"),
    ];
}

/// Sums over models.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    /// Those that have been opened.
    pub models: u64,
    /// Their runs.
    pub runs: BTreeMap<Status, u64>,
    /// Their arithmetic in matrix products.
    pub flops: f64,
}

/// The counters of one model at one moment.
#[derive(Clone, Debug)]
pub struct Reading {
    /// Since it was opened.
    pub runs: BTreeMap<Status, u64>,
    /// Their arithmetic in matrix products.
    pub flops: u64,
    /// Of those that completed.
    pub latencies: Latencies,
    /// In bytes.
    pub memory: BTreeMap<Category, u64>,
}

impl Totals {
    fn add(&mut self, reading: &Reading) {
        self.models += 1;
        self.flops += reading.flops as f64;
        for (&status, count) in reading.runs.iter() {
            *self.runs.entry(status).or_default() += count;
        }
    }
}
