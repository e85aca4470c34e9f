//! What a benchmark has found. Its JSON is public, so fields can be added and never changed.

use schwann::system::Roofline;
use serde::Serialize;
use serde_json::json;

use super::accuracy::Scores;
use crate::inputs::InputReport;
use crate::table::{self, Align, Columns};

#[derive(Serialize)]
pub struct BenchReport<'a> {
    #[serde(flatten)]
    pub inputs: InputReport<'a>,
    pub device: String,
    pub isa: String,
    /// The limits of all cores that were used; only with `--matmul`.
    #[serde(flatten)]
    pub roofline: Option<Roofline>,
    pub results: Vec<Measurement>,
    /// The settings that could not run, each with its error.
    pub failures: Vec<String>,
    pub max_latency_seconds: Option<f64>,
    /// The index of the result with the most inferences a second, among those whose p99 is within
    /// `max_latency_seconds`.
    pub best: Option<usize>,
}

/// The speed of one setting, with the parameters that were really in effect.
#[derive(Serialize)]
pub struct Measurement {
    pub precision: String,
    pub threads: usize,
    pub replicas: usize,
    pub stages: usize,
    pub workers: usize,
    pub batch: usize,
    /// The time to compile without the cache; absent for an artifact.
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

/// The index of the result with the highest throughput whose p99 is within `max_latency`.
pub fn best(results: &[Measurement], max_latency: Option<f64>) -> Option<usize> {
    results
        .iter()
        .enumerate()
        .filter(|(_, result)| max_latency.is_none_or(|limit| result.p99_seconds <= limit))
        .max_by(|(_, a), (_, b)| a.inferences_per_second.total_cmp(&b.inferences_per_second))
        .map(|(index, _)| index)
}

/// The paragraphs for one or more `results`. What is the same in all of them is said once, after
/// `fields`, and the rest goes into a table.
pub fn tabulate<'a>(
    mut fields: Vec<(&'a str, String)>,
    results: &[Vec<(&'a str, String)>],
) -> Vec<Vec<String>> {
    let mut headings = Vec::new();
    let mut rows = vec![Vec::new(); results.len()];
    for (column, field) in results[0].iter().enumerate() {
        if results.iter().all(|result| result[column] == *field) {
            fields.push(field.clone());
            continue;
        }
        headings.push(field.0.to_string());
        for (row, result) in rows.iter_mut().zip(results) {
            row.push(result[column].1.clone());
        }
    }

    let mut parts = vec![table::fields(fields)];
    if results.len() > 1 {
        let mut columns = Columns::new(vec![Align::Right; headings.len()]);
        parts.push(columns.lay_out([headings].into_iter().chain(rows)));
    }
    parts
}

impl BenchReport<'_> {
    /// The results, with a column for each accuracy score.
    pub fn csv(&self) -> String {
        let mut rows = Vec::new();
        for result in &self.results {
            let mut row = json!(result).as_object().cloned().unwrap_or_default();
            row.shift_remove("accuracy");
            for (name, &score) in &result.accuracy.0 {
                row.insert(format!("accuracy_{name}"), score.into());
            }
            rows.push(row);
        }
        schwann::text::csv(&rows)
    }

    pub fn lines(&self) -> Vec<String> {
        let mut fields: Vec<_> = self.inputs.fields().collect();
        fields.push(("device", self.device.clone()));
        fields.push(("isa", self.isa.clone()));
        if let Some(roofline) = self.roofline {
            fields.push(("machine", roofline.to_string()));
        }
        let results: Vec<_> = self.results.iter().map(Measurement::fields).collect();
        let mut parts = tabulate(fields, &results);
        if results.len() > 1 || self.max_latency_seconds.is_some() {
            parts.push(vec![self.verdict()]);
        }
        table::paragraphs(parts)
    }

    fn verdict(&self) -> String {
        let condition = match self.max_latency_seconds {
            Some(limit) => format!(" with a p99 within {}", table::time(limit)),
            None => String::new(),
        };
        let Some(best) = self.best else {
            return format!("There is no setting{condition}");
        };
        let parameters = self.results[best].parameters();
        let words = parameters.map(|(name, value)| format!("{name} {value}"));
        format!("The best{condition}: {}", words.join(", "))
    }
}

impl Measurement {
    /// The threads of all replicas and stages together.
    pub fn total_threads(&self) -> usize {
        self.threads * self.replicas * self.stages
    }

    fn parameters(&self) -> [(&str, String); 6] {
        [
            ("precision", self.precision.clone()),
            ("threads", self.threads.to_string()),
            ("replicas", self.replicas.to_string()),
            ("stages", self.stages.to_string()),
            ("workers", self.workers.to_string()),
            ("batch", self.batch.to_string()),
        ]
    }

    /// The parameters and then the findings, each with its label.
    fn fields(&self) -> Vec<(&str, String)> {
        let mut fields = Vec::from(self.parameters());
        if let Some(seconds) = self.compile_seconds {
            fields.push(("compile", table::time(seconds)));
        }
        fields.extend([
            ("load", table::time(self.load_seconds)),
            ("first run", table::time(self.first_run_seconds)),
            ("warm-up", table::time(self.warm_up_seconds)),
            ("runs", self.runs.to_string()),
            ("inferences/s", format!("{:.1}", self.inferences_per_second)),
            ("GFLOP/s", format!("{:.1}", self.gflops)),
            ("p50", table::time(self.p50_seconds)),
            ("p90", table::time(self.p90_seconds)),
            ("p99", table::time(self.p99_seconds)),
            ("p100", table::time(self.p100_seconds)),
        ]);
        if let Some(cost) = self.cost_per_million {
            fields.push(("cost/million", format!("{cost:.4}")));
        }
        for (name, score) in &self.accuracy.0 {
            // The arithmetic has the label `precision` already.
            let label = match name.as_str() {
                "precision" => "class precision",
                name => name,
            };
            fields.push((label, format!("{score:.4}")));
        }
        fields
    }
}
