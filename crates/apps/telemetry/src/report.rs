//! What happened in one period. Its JSON is public, so fields can be added and never changed.

use std::collections::BTreeMap;
use std::time::SystemTime;

use schwann_runtime::counters::{Category, Identity, Live, Owner, Status, Totals};
use serde::Serialize;

use crate::{Memory, Snapshot};

const PERCENTILES: [u64; 7] = [0, 1, 25, 50, 75, 99, 100];

/// Rates are over the period, and all else is as at its end.
#[derive(Debug, Serialize)]
pub struct Report {
    /// Its end, in seconds since 1970.
    pub time: f64,
    /// In seconds.
    pub period: f64,
    /// Those that the reporting process may use.
    pub cores: Vec<CoreReport>,
    /// The machine's.
    pub memory: Memory,
    /// Those that have models.
    pub processes: Vec<ProcessReport>,
    /// Of all models, also those that have gone.
    pub totals: Totals,
}

/// One core.
#[derive(Debug, Serialize)]
pub struct CoreReport {
    /// The system's number for it.
    pub core: usize,
    /// The share of its time that any process used.
    pub utilization: f64,
    /// The process that has claimed it; 0 for one of another container.
    pub claimed_by: Option<u32>,
}

/// One process.
#[derive(Debug, Serialize)]
pub struct ProcessReport {
    /// Who it is.
    #[serde(flatten)]
    pub owner: Owner,
    /// The cores that it kept busy.
    pub cpu_usage: Option<f64>,
    /// All of its memory.
    pub resident_bytes: Option<u64>,
    /// Those that it has open.
    pub models: Vec<ModelReport>,
}

/// One model.
#[derive(Debug, Serialize)]
pub struct ModelReport {
    /// At the end of the period.
    #[serde(flatten)]
    pub state: ModelState,
    /// Of those that completed.
    pub runs_per_second: f64,
    /// In matrix products.
    pub gflops: f64,
    /// By percentile, such as `p50`; empty if no run completed.
    pub latency_seconds: BTreeMap<String, f64>,
}

/// What can be told of a model without a period.
#[derive(Debug, Serialize)]
pub struct ModelState {
    /// No other has it.
    pub id: String,
    /// What it is.
    #[serde(flatten)]
    pub identity: Identity,
    /// Since it was opened.
    pub runs: BTreeMap<Status, u64>,
    /// Likewise.
    pub flops: u64,
    /// By category.
    pub memory_bytes: BTreeMap<Category, u64>,
}

impl Report {
    /// Of the time from `before` to `now`. A model that is new counts from its opening.
    pub fn new(before: &Snapshot, now: &Snapshot) -> Self {
        let period = (now.taken - before.taken).as_secs_f64();
        let rate = |change: f64, time: f64| {
            if time > 0.0 {
                (change / time).max(0.0)
            } else {
                0.0
            }
        };
        let holders = schwann_runtime::topology::holders();
        let cores = now.cores.iter().map(|(&core, time)| {
            let then = before.cores.get(&core).unwrap_or(time);
            let utilization = rate(
                time.busy_seconds - then.busy_seconds,
                time.seconds - then.seconds,
            )
            .min(1.0);
            CoreReport {
                core,
                utilization,
                claimed_by: holders
                    .get(&core)
                    .map(|pid| pid.map_or(0, |pid| pid as u32)),
            }
        });
        let model = |Live {
                         id,
                         identity,
                         reading,
                         ..
                     }: &Live| {
            let then = before
                .census
                .live
                .iter()
                .find(|model| model.id == *id)
                .map(|model| &model.reading);
            let latencies = then.map_or(reading.latencies.clone(), |then| {
                reading.latencies.since(&then.latencies)
            });
            let percentile =
                |&percent: &u64| Some((format!("p{percent}"), latencies.percentile(percent)?));
            ModelReport {
                state: ModelState {
                    id: id.clone(),
                    identity: identity.clone(),
                    runs: reading.runs.clone(),
                    flops: reading.flops,
                    memory_bytes: reading.memory.clone(),
                },
                runs_per_second: rate(latencies.count() as f64, period),
                gflops: rate(
                    reading
                        .flops
                        .wrapping_sub(then.map_or(0, |then| then.flops)) as f64
                        / 1e9,
                    period,
                ),
                latency_seconds: PERCENTILES.iter().filter_map(percentile).collect(),
            }
        };
        let processes = now.census.processes().map(|models| {
            let owner = models[0].owner.clone();
            let usage = now.usage.get(&owner.key());
            let then = before.usage.get(&owner.key());
            ProcessReport {
                owner,
                cpu_usage: usage
                    .zip(then)
                    .map(|(usage, then)| rate(usage.cpu_seconds - then.cpu_seconds, period)),
                resident_bytes: usage.map(|usage| usage.resident_bytes),
                models: models.iter().map(model).collect(),
            }
        });
        Self {
            time: SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_secs_f64(),
            period,
            cores: cores.collect(),
            memory: now.memory,
            processes: processes.collect(),
            totals: now.census.totals.clone(),
        }
    }
}

impl ProcessReport {
    /// The memory of all its models in `category`.
    pub fn bytes(&self, category: Category) -> u64 {
        self.models
            .iter()
            .map(|model| model.state.memory_bytes[&category])
            .sum()
    }
}

impl ModelState {
    /// The runs that completed, and the others.
    pub fn outcomes(&self) -> [u64; 2] {
        let completed = self.runs[&Status::Completed];
        [completed, self.runs.values().sum::<u64>() - completed]
    }
}
