//! `schwann bench`.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use crate::arguments::ModelArguments;
use crate::inputs::{InputArguments, InputReport};
use crate::running::parse_seconds;
use crate::{precision, table};

/// Lets caches fill and the clock speed settle after the first run.
const WARM_UP: Duration = Duration::from_millis(200);

const EXAMPLES: &str = "\
Without --input it times random samples, whose sizes --dim chooses.

Examples:
  schwann bench model.schwann --input inputs.npz --threads 2
  schwann bench model.onnx --dim batch=8 --dim sequence=256 --runs 100 --json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Bench {
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    inputs: InputArguments,
    /// Measure for this long
    #[arg(long, value_name = "S", default_value = "3", value_parser = parse_seconds)]
    seconds: Duration,
    /// Measure this many runs instead
    #[arg(long, value_name = "N", conflicts_with = "seconds")]
    runs: Option<NonZeroUsize>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    inputs: InputReport<'a>,
    precision: String,
    isa: String,
    threads: usize,
    from_artifact: bool,
    /// Compiling or loading, without any download.
    load_seconds: f64,
    first_run_seconds: f64,
    /// These include the first run.
    warm_up_runs: usize,
    warm_up_seconds: f64,
    runs: usize,
    median_seconds: f64,
    p90_seconds: f64,
    p99_seconds: f64,
    min_seconds: f64,
    runs_per_second: f64,
}

impl Bench {
    pub fn execute(&self) -> Result<Vec<String>> {
        let (options, source) = (self.model.options()?, self.model.locate()?);
        let start = Instant::now();
        let model = schwann::compile(source.path, &options)?;
        let load_seconds = start.elapsed().as_secs_f64();
        self.model.remark_on(&model);

        let inputs = self.inputs.read_or_sample(&model)?;
        let run = || Ok(model.run(inputs.named()).map(drop)?);
        let warm_up = time_until(run, |_, elapsed| elapsed >= WARM_UP)?;
        let is_enough = |runs, elapsed| self.runs.map_or(elapsed >= self.seconds, |wanted| runs >= wanted.get());
        let mut times = time_until(run, is_enough)?;
        times.sort_by(f64::total_cmp);

        let description = model.describe();
        let report = Report {
            inputs: inputs.report(),
            precision: precision::summary(&description.precision),
            isa: description.isa,
            threads: description.threads,
            from_artifact: description.artifact.is_some(),
            load_seconds,
            first_run_seconds: warm_up[0],
            warm_up_runs: warm_up.len(),
            warm_up_seconds: warm_up.iter().sum(),
            runs: times.len(),
            median_seconds: percentile(&times, 50),
            p90_seconds: percentile(&times, 90),
            p99_seconds: percentile(&times, 99),
            min_seconds: times[0],
            runs_per_second: times.len() as f64 / times.iter().sum::<f64>(),
        };
        if self.json { table::json(&report) } else { Ok(report.lines()) }
    }
}

impl Report<'_> {
    fn lines(&self) -> Vec<String> {
        table::fields(self.inputs.fields().chain([
            ("precision", self.precision.clone()),
            ("isa", self.isa.clone()),
            ("threads", self.threads.to_string()),
            (if self.from_artifact { "load" } else { "compile" }, table::time(self.load_seconds)),
            ("first run", table::time(self.first_run_seconds)),
            ("warm-up", format!("{} runs in {}", self.warm_up_runs, table::time(self.warm_up_seconds))),
            ("runs", self.runs.to_string()),
            ("median", table::time(self.median_seconds)),
            ("p90", table::time(self.p90_seconds)),
            ("p99", table::time(self.p99_seconds)),
            ("min", table::time(self.min_seconds)),
            ("runs/s", format!("{:.2}", self.runs_per_second)),
        ]))
    }
}

/// The seconds that each call of `run` took. There is at least one.
fn time_until(run: impl Fn() -> Result<()>, is_enough: impl Fn(usize, Duration) -> bool) -> Result<Vec<f64>> {
    let (mut times, start) = (Vec::new(), Instant::now());
    loop {
        let before = Instant::now();
        run()?;
        let after = Instant::now();
        times.push((after - before).as_secs_f64());
        if is_enough(times.len(), after - start) {
            return Ok(times);
        }
    }
}

/// By nearest rank, so it is a time that was really seen.
fn percentile(sorted: &[f64], percent: usize) -> f64 {
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}
