//! What happened in one period. The JSON is public, so fields can be added and never changed.

use std::collections::BTreeMap;
use std::time::SystemTime;

use schwann::system::{
    self, CudaCard, Memory, MemoryCategory, ModelCounters, ModelInfo, ProcessInfo, RunStatus,
    Totals,
};
use serde::Serialize;

use crate::Snapshot;

const PERCENTILES: [u64; 7] = [0, 1, 25, 50, 75, 99, 100];

/// The activity between two snapshots. Rates are over the period, and all else is as at its end.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The end of the period, in seconds since 1970.
    pub time: f64,
    /// The length of the period, in seconds.
    pub period: f64,
    /// The cores that the reporting process may use.
    pub cores: Vec<CoreReport>,
    /// The machine's memory.
    pub memory: Memory,
    /// NVIDIA's cards.
    pub cuda_cards: Vec<CudaCard>,
    /// The processes that have models open.
    pub processes: Vec<ProcessReport>,
    /// Sums over all models, including closed ones.
    pub totals: Totals,
}

/// The activity of one core.
#[derive(Debug, Serialize)]
pub struct CoreReport {
    /// The system's number for the core.
    pub core: usize,
    /// The share of the period in which any process used it.
    pub utilization: f64,
    /// The id of the process that has claimed it; 0 for a process in another container.
    pub claimed_by: Option<u32>,
}

/// The activity of one process.
#[derive(Debug, Serialize)]
pub struct ProcessReport {
    /// Which process it is.
    #[serde(flatten)]
    pub info: ProcessInfo,
    /// The mean number of cores that it kept busy.
    pub cpu_usage: Option<f64>,
    /// Its resident set size.
    pub resident_bytes: Option<u64>,
    /// The models that it has open.
    pub models: Vec<ModelReport>,
}

/// The activity of one model.
#[derive(Debug, Serialize)]
pub struct ModelReport {
    /// Its counters at the end of the period.
    #[serde(flatten)]
    pub state: ModelState,
    /// The rate of completed runs.
    pub runs_per_second: f64,
    /// The rate of its arithmetic in matmuls.
    pub gflops: f64,
    /// Latencies by percentile, such as `p50`; empty if no run completed.
    pub latency_seconds: BTreeMap<String, f64>,
}

/// What one snapshot tells of a model.
#[derive(Debug, Serialize)]
pub struct ModelState {
    /// Unique among all models.
    pub id: String,
    /// Its name and settings.
    #[serde(flatten)]
    pub info: ModelInfo,
    /// Its runs since it was opened, by how they ended.
    pub runs: BTreeMap<RunStatus, u64>,
    /// Its arithmetic in matmuls since it was opened.
    pub flops: u64,
    /// Its memory, by category.
    pub memory_bytes: BTreeMap<MemoryCategory, u64>,
}

/// Two snapshots, the earlier first.
struct Period<'a> {
    start: &'a Snapshot,
    end: &'a Snapshot,
}

impl Report {
    /// The activity from `start` to `end`. A model that was opened between them counts from its
    /// opening.
    pub fn new(start: &Snapshot, end: &Snapshot) -> Self {
        let period = Period { start, end };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            time: now.as_secs_f64(),
            period: period.seconds(),
            cores: period.cores(),
            memory: end.memory,
            cuda_cards: end.cuda_cards.clone(),
            processes: end
                .counters
                .processes()
                .map(|models| period.process(models))
                .collect(),
            totals: end.counters.totals.clone(),
        }
    }
}

impl Period<'_> {
    fn seconds(&self) -> f64 {
        (self.end.taken - self.start.taken).as_secs_f64()
    }

    fn cores(&self) -> Vec<CoreReport> {
        let claims = system::core_claims();
        let mut cores = Vec::new();
        for (&core, end) in &self.end.cores {
            let start = self.start.cores.get(&core).unwrap_or(end);
            let busy_seconds = end.busy_seconds - start.busy_seconds;
            let claim = claims.iter().find(|claim| claim.cores.contains(&core));
            cores.push(CoreReport {
                core,
                utilization: rate(busy_seconds, end.seconds - start.seconds).min(1.0),
                claimed_by: claim.map(|claim| claim.pid),
            });
        }
        cores
    }

    /// The report of the one process that has all these `models`.
    fn process(&self, models: &[ModelCounters]) -> ProcessReport {
        let info = &models[0].process;
        let start = self.start.usage_of(info);
        let end = self.end.usage_of(info);
        ProcessReport {
            info: info.clone(),
            cpu_usage: start
                .zip(end)
                .map(|(start, end)| rate(end.cpu_seconds - start.cpu_seconds, self.seconds())),
            resident_bytes: end.map(|usage| usage.resident_bytes),
            models: models.iter().map(|model| self.model(model)).collect(),
        }
    }

    fn model(&self, model: &ModelCounters) -> ModelReport {
        let end = &model.values;
        let earlier_models = &self.start.counters.live;
        let (latencies, flops) = match earlier_models.iter().find(|other| other.id == model.id) {
            Some(earlier) => (
                end.latencies.since(&earlier.values.latencies),
                end.flops.wrapping_sub(earlier.values.flops),
            ),
            None => (end.latencies.clone(), end.flops),
        };
        ModelReport {
            state: ModelState {
                id: model.id.clone(),
                info: model.info.clone(),
                runs: end.runs.clone(),
                flops: end.flops,
                memory_bytes: end.memory.clone(),
            },
            runs_per_second: rate(latencies.count() as f64, self.seconds()),
            gflops: rate(flops as f64 / 1e9, self.seconds()),
            latency_seconds: PERCENTILES
                .into_iter()
                .filter_map(|percent| Some((format!("p{percent}"), latencies.percentile(percent)?)))
                .collect(),
        }
    }
}

fn rate(change: f64, seconds: f64) -> f64 {
    if seconds > 0.0 {
        (change / seconds).max(0.0)
    } else {
        0.0
    }
}

impl ProcessReport {
    /// The memory of all the process's models in `category`.
    pub fn bytes(&self, category: MemoryCategory) -> u64 {
        self.models
            .iter()
            .map(|model| model.state.memory_bytes[&category])
            .sum()
    }
}

impl ModelState {
    /// The number of runs that gave their outputs.
    pub fn completed_runs(&self) -> u64 {
        self.runs[&RunStatus::Completed]
    }

    /// The number of runs that ended in any other way.
    pub fn failed_runs(&self) -> u64 {
        self.runs.values().sum::<u64>() - self.completed_runs()
    }

    /// The model's memory in all categories, on the host and on its GPU.
    pub fn total_bytes(&self) -> u64 {
        self.memory_bytes.values().sum()
    }

    /// The device as the option names it, such as `cuda:0`. It is empty for a model of a release
    /// that does not tell.
    pub fn device(&self) -> &str {
        self.info.device.split(' ').next().unwrap_or_default()
    }
}
