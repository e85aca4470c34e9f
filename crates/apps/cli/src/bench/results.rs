//! What a benchmark has found. Its JSON is public, so fields can be added and never changed.

use schwann::report::{Roof, csv};
use serde::Serialize;
use serde_json::{Value, json};

use super::accuracy::Scores;
use crate::inputs::InputReport;
use crate::table::{self, Align};

#[derive(Serialize)]
pub struct Report<'a> {
    #[serde(flatten)]
    pub inputs: InputReport<'a>,
    pub device: String,
    pub isa: String,
    /// Of all cores, for `--matmul`.
    #[serde(flatten)]
    pub roof: Option<Roof>,
    pub results: Vec<Row>,
    /// The settings that could not run, each with its error.
    pub failures: Vec<String>,
    pub max_latency_seconds: Option<f64>,
    /// The place of the result with the most inferences a second, of those whose p99 is within
    /// that.
    pub best: Option<usize>,
}

/// One setting, as it really was.
#[derive(Serialize)]
pub struct Row {
    pub precision: String,
    pub threads: usize,
    pub replicas: usize,
    pub stages: usize,
    pub workers: usize,
    pub batch: usize,
    /// Without the cache; absent for an artifact.
    pub compile_seconds: Option<f64>,
    pub load_seconds: f64,
    pub first_run_seconds: f64,
    pub warm_up_runs: usize,
    pub warm_up_seconds: f64,
    pub runs: usize,
    /// An inference is one row of a batch.
    pub inferences_per_second: f64,
    pub gflops: f64,
    pub p0_seconds: f64,
    pub p50_seconds: f64,
    pub p90_seconds: f64,
    pub p95_seconds: f64,
    pub p99_seconds: f64,
    pub p100_seconds: f64,
    pub cost_per_million: Option<f64>,
    pub accuracy: Scores,
}

pub fn best(results: &[Row], max_latency: Option<f64>) -> Option<usize> {
    let within = results
        .iter()
        .enumerate()
        .filter(|(_, row)| max_latency.is_none_or(|limit| row.p99_seconds <= limit));
    within
        .max_by(|(_, a), (_, b)| a.inferences_per_second.total_cmp(&b.inferences_per_second))
        .map(|(place, _)| place)
}

impl Report<'_> {
    pub fn csv(&self) -> String {
        let flat = |row: &Row| {
            let mut flat = json!(row).as_object().cloned().unwrap_or_default();
            flat.shift_remove("accuracy");
            flat.extend(
                row.accuracy
                    .0
                    .iter()
                    .map(|(name, &score)| (format!("accuracy_{name}"), score.into())),
            );
            Value::Object(flat)
        };
        csv::table(&self.results.iter().map(flat).collect::<Vec<_>>())
    }

    pub fn lines(&self) -> Vec<String> {
        let mut facts: Vec<_> = self
            .inputs
            .fields()
            .chain([("device", self.device.clone()), ("isa", self.isa.clone())])
            .collect();
        facts.extend(self.roof.map(|roof| ("machine", table::roof(roof))));
        let cells: Vec<Vec<(&str, String)>> = self.results.iter().map(Row::cells).collect();
        // What is the same for all is said once.
        let varies = |column: usize| cells.iter().any(|row| row[column] != cells[0][column]);
        let (columns, shared): (Vec<usize>, Vec<usize>) =
            (0..cells[0].len()).partition(|&column| varies(column));
        facts.extend(shared.into_iter().map(|column| cells[0][column].clone()));
        let heading = columns
            .iter()
            .map(|&column| cells[0][column].0.into())
            .collect();
        let rows = cells.iter().map(|row| {
            columns
                .iter()
                .map(|&column| row[column].1.clone())
                .collect()
        });
        let rows = table::columns_of(
            &vec![Align::Right; columns.len()],
            [heading].into_iter().chain(rows),
        );

        let limit = self
            .max_latency_seconds
            .map(|limit| format!(" with a p99 within {}", table::time(limit)))
            .unwrap_or_default();
        let verdict = match self.best.map(|best| &self.results[best]) {
            Some(row) => {
                let settings = row
                    .cells()
                    .into_iter()
                    .take(6)
                    .map(|(name, value)| format!("{name} {value}"));
                format!(
                    "The best{limit}: {}",
                    settings.collect::<Vec<_>>().join(", ")
                )
            }
            None => format!("There is no setting{limit}"),
        };
        let is_choice = cells.len() > 1 || self.max_latency_seconds.is_some();
        let parts = [
            Some(table::fields(facts)),
            (cells.len() > 1).then_some(rows),
            is_choice.then(|| vec![verdict]),
        ];
        parts
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(&String::new())
    }
}

impl Row {
    /// The settings come first.
    fn cells(&self) -> Vec<(&str, String)> {
        let counts = [
            ("threads", self.threads),
            ("replicas", self.replicas),
            ("stages", self.stages),
            ("workers", self.workers),
            ("batch", self.batch),
        ];
        let mut cells = vec![("precision", self.precision.clone())];
        cells.extend(counts.map(|(name, count)| (name, count.to_string())));
        cells.extend(
            self.compile_seconds
                .map(|seconds| ("compile", table::time(seconds))),
        );
        let start = [
            ("load", self.load_seconds),
            ("first run", self.first_run_seconds),
            ("warm-up", self.warm_up_seconds),
        ];
        cells.extend(start.map(|(name, seconds)| (name, table::time(seconds))));
        cells.extend([
            ("runs", self.runs.to_string()),
            ("inferences/s", format!("{:.1}", self.inferences_per_second)),
        ]);
        cells.push(("GFLOP/s", format!("{:.1}", self.gflops)));
        let latencies = [
            ("p50", self.p50_seconds),
            ("p90", self.p90_seconds),
            ("p99", self.p99_seconds),
            ("p100", self.p100_seconds),
        ];
        cells.extend(latencies.map(|(name, seconds)| (name, table::time(seconds))));
        cells.extend(
            self.cost_per_million
                .map(|cost| ("cost/million", format!("{cost:.4}"))),
        );
        let scores = self.accuracy.0.iter().map(|(name, score)| {
            (
                if name == "precision" {
                    "class precision"
                } else {
                    &**name
                },
                format!("{score:.4}"),
            )
        });
        cells.into_iter().chain(scores).collect()
    }
}
