//! `schwann bench`.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::running::parse_seconds;
use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::ArgPredicate;
use schwann::report::Roof;
use schwann::{Description, Model, Options, Profiler, Task};

use crate::arguments::ModelArguments;
use crate::bench::accuracy::{Data, DataArguments, Scores};
use crate::bench::matmul;
use crate::bench::results::{self, Report, Row};
use crate::bench::sweep::{self, Axis, Setting};
use crate::bench::timing::{Extent, Times};
use crate::inputs::{InputArguments, Inputs};
use crate::running::{parse_count, parse_positive};
use crate::{UsageError, precision, table, terminal};

/// Lets caches fill and the clock speed settle after the first run.
const WARM_UP: Duration = Duration::from_millis(200);

const EXAMPLES: &str = "\
Without --input or --data it times random samples, whose sizes --dim chooses.

Examples:
  schwann bench model.schwann --input inputs.npz --threads 2
  schwann bench model.onnx --sweep batch=1,8,32 --sweep replicas=1,2 --max-latency 0.05 -o results.csv
  schwann bench model.onnx --sweep precision=f32,auto,int8 --data test.npz --cost-per-hour 0.34
  schwann bench --matmul --sweep precision=f32,int16,int8";

#[derive(Args)]
#[command(
    after_help = EXAMPLES,
    mut_arg("model", |model| model.required(false).required_unless_present("matmul").default_value_if("matmul", ArgPredicate::IsPresent, "matmul"))
)]
pub struct Bench {
    #[command(flatten)]
    inputs: InputArguments,
    /// Try each value of batch, threads, replicas, stages, workers or precision, such as batch=1,8;
    /// may be repeated
    #[arg(long, value_name = "NAME=VALUES", value_parser = sweep::parse_axis)]
    sweep: Vec<Axis>,
    /// Measure each setting for this long
    #[arg(long, value_name = "S", default_value = "3", value_parser = parse_seconds)]
    seconds: Duration,
    /// Measure this many runs instead
    #[arg(long, value_name = "N", conflicts_with = "seconds", value_parser = parse_count)]
    runs: Option<NonZeroUsize>,
    /// Name the best setting whose p99 is within this
    #[arg(long, value_name = "SECONDS", value_parser = parse_positive)]
    max_latency: Option<f64>,
    /// What the machine costs, for the cost of a million inferences
    #[arg(long, value_name = "PRICE", value_parser = parse_positive)]
    cost_per_hour: Option<f64>,
    /// Instead of a model, time products of square matrices, and measure the machine's limits
    #[arg(long, value_name = "SIZE", num_args = 0..=1, default_missing_value = "1024", conflicts_with_all = ["model", "files", "data"],
          value_parser = clap::value_parser!(u16).range(1..=16384))]
    matmul: Option<u16>,
    /// Also write the results to a .csv or .json file
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    data: DataArguments,
}

/// A model in one precision.
struct Compiled<'a> {
    artifact: &'a Path,
    seconds: Option<f64>,
    accuracy: Scores,
}

impl Bench {
    pub fn execute(&self) -> Result<Vec<String>> {
        let is = |kind: &str| {
            self.output
                .as_ref()
                .is_some_and(|path| path.extension().is_some_and(|own| own == kind))
        };
        ensure!(
            self.output.is_none() || is("csv") || is("json"),
            UsageError("give `-o` a .csv or .json file".into())
        );
        if let Some(path) = &self.output {
            // A sweep may take hours, which should not be lost at its end.
            let folder = path
                .parent()
                .filter(|folder| !folder.as_os_str().is_empty())
                .unwrap_or(Path::new("."));
            tempfile::tempfile_in(folder)
                .with_context(|| format!("cannot write `{}`", path.display()))?;
        }
        let (compilations, settings) =
            sweep::expand(&self.sweep, self.model.options()?.cache(false))?;
        let data = self.data.read()?;
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        // `schwann top` shows this name.
        let name = self.model.model.file_stem().unwrap_or("bench".as_ref());
        let artifact = folder.path().join(name).with_added_extension("schwann");
        let mut given = None;
        let mut results = Vec::new();
        let mut failures = Vec::new();
        let mut isa = String::new();
        let mut device = String::new();
        for options in &compilations {
            let (model, seconds) = self.compile(options)?;
            let inputs = match given {
                Some(ref inputs) => inputs,
                None => given.insert(self.inputs_for(&model, data.as_ref())?),
            };
            Description { isa, device, .. } = model.describe();
            model.save(&artifact)?;
            drop(model);
            let evaluate = |data: &Data| {
                data.evaluate(
                    &schwann::load(&artifact, &self.model.loading()?)?,
                    inputs.batch(),
                )
            };
            let compiled = Compiled {
                artifact: &artifact,
                seconds,
                accuracy: data.as_ref().map_or(Ok(Scores::default()), evaluate)?,
            };
            for &setting in &settings {
                match self.measure(&compiled, setting, inputs) {
                    Ok(row) => results.push(row),
                    Err(error) if settings.len() == 1 => return Err(error),
                    Err(error) => {
                        failures.push(format!("{}: {error:#}", setting.label()));
                        terminal::note(&format!(
                            "warning: skipped {}",
                            failures[failures.len() - 1]
                        ));
                    }
                }
            }
        }
        let inputs = given
            .filter(|_| !results.is_empty())
            .context("no setting could run")?;
        let roof = self.matmul.map(|_| {
            Roof::of(
                &device,
                &isa,
                results
                    .iter()
                    .map(|row| row.threads * row.replicas * row.stages)
                    .fold(1, usize::max),
            )
        });
        let best = results::best(&results, self.max_latency);
        let report = Report {
            inputs: inputs.report(),
            device,
            isa,
            roof,
            results,
            failures,
            max_latency_seconds: self.max_latency,
            best,
        };
        if let Some(path) = &self.output {
            let text = if is("csv") {
                report.csv()
            } else {
                serde_json::to_string_pretty(&report)?
            };
            let written =
                schwann_os::write_atomically(path, |file| file.write_all(text.as_bytes()));
            written.with_context(|| format!("cannot write `{}`", path.display()))?;
        }
        if self.json {
            table::json(&report)
        } else {
            Ok(report.lines())
        }
    }

    /// Also the seconds that it took, without any download, unless it was compiled already.
    fn compile(&self, options: &Options) -> Result<(Model, Option<f64>)> {
        // The artifact is split when it is loaded.
        let options = &options.clone().tp_degree(1);
        if let Some(size) = self.matmul {
            return Ok((
                schwann::compile_bytes(matmul::artifact(size.into())?, options)?,
                None,
            ));
        }
        let source = self.model.locate()?.path;
        let start = Instant::now();
        let model = schwann::compile(&source, options)?;
        let seconds =
            Some(start.elapsed().as_secs_f64()).filter(|_| !schwann_artifact::is_artifact(&source));
        ensure!(
            !model.can(Task::Generate),
            "this is a language model; `schwann generate` and `schwann profile` time those"
        );
        self.model.remark_on(&model);
        Ok((model, seconds))
    }

    fn inputs_for(&self, model: &Model, data: Option<&Data>) -> Result<Inputs> {
        match (self.matmul, data.filter(|_| self.inputs.is_empty())) {
            (Some(size), _) => self.inputs.read_or_sample(model)?.rows(0..size.into()),
            (_, Some(data)) => data
                .inputs
                .rows(0..self.inputs.read_or_sample(model)?.batch()),
            _ => self.inputs.read_or_sample(model),
        }
    }

    fn measure(&self, compiled: &Compiled, setting: Setting, inputs: &Inputs) -> Result<Row> {
        let resized = setting
            .batch()
            .map(|batch| inputs.rows(0..batch))
            .transpose()?;
        let inputs = resized.as_ref().unwrap_or(inputs);
        let options = setting.add_to(self.model.loading()?);
        let start = Instant::now();
        let model = schwann::load(compiled.artifact, &options)?;
        let load_seconds = start.elapsed().as_secs_f64();
        let description = model.describe();
        let run = || Ok(model.run(inputs.named()).map(drop)?);
        let workers = setting
            .workers()
            .unwrap_or(description.replicas * description.stages);

        let first = Times::of(run, 1, Extent::Runs(1))?;
        let warm_up = Times::of(run, workers, Extent::Time(WARM_UP))?;
        let times = Times::of(
            run,
            workers,
            self.runs
                .map_or(Extent::Time(self.seconds), |runs| Extent::Runs(runs.get())),
        )?;
        let profiler = Profiler::start();
        run()?;
        let flops: u64 = profiler
            .stop()
            .runs
            .iter()
            .flat_map(|run| &run.steps)
            .map(|step| step.flops)
            .sum();
        let runs_per_second = times.runs() as f64 / times.seconds;
        let inferences_per_second = runs_per_second * inputs.batch() as f64;
        Ok(Row {
            precision: precision::summary(&description.precision),
            threads: description.threads,
            replicas: description.replicas,
            stages: description.stages,
            workers,
            batch: inputs.batch(),
            compile_seconds: compiled.seconds,
            load_seconds,
            first_run_seconds: first.percentile(100),
            warm_up_runs: warm_up.runs(),
            warm_up_seconds: warm_up.seconds,
            runs: times.runs(),
            inferences_per_second,
            gflops: runs_per_second * flops as f64 / 1e9,
            p0_seconds: times.percentile(0),
            p50_seconds: times.percentile(50),
            p90_seconds: times.percentile(90),
            p95_seconds: times.percentile(95),
            p99_seconds: times.percentile(99),
            p100_seconds: times.percentile(100),
            cost_per_million: self
                .cost_per_hour
                .map(|cost| cost / 3600.0 / inferences_per_second * 1e6),
            accuracy: compiled.accuracy.clone(),
        })
    }
}
