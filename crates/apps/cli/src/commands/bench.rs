//! `schwann bench`.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::builder::ArgPredicate;
use clap::{Arg, Args};
use schwann::analyze::ModelFormat;
use schwann::system::Roofline;
use schwann::{LLM, Model, Options, Profiler, Task};
use serde::Serialize;

use crate::arguments::ModelArguments;
use crate::bench::accuracy::{DataArguments, LabelledData, Scores};
use crate::bench::language::{LanguageMeasurement, LanguageReport, Load};
use crate::bench::results::{self, BenchReport, Measurement};
use crate::bench::sweep::{self, Axis, Setting, Sweep};
use crate::bench::timing::{StopAfter, Timings};
use crate::decoding::CacheTokens;
use crate::flags::Flags;
use crate::inputs::{InputArguments, Inputs};
use crate::running::{parse_count, parse_positive, parse_seconds};
use crate::{UsageError, precision, table, terminal};

/// Lets caches fill and the clock speed settle after the first run.
const WARM_UP: Duration = Duration::from_millis(200);

/// The tokens of a language model's prompts and answers.
const DEFAULT_CONTEXT: usize = 256;
const DEFAULT_MAX_TOKENS: usize = 64;
/// No model holds a longer prompt, and making one could exhaust the memory.
const MAX_CONTEXT: usize = 1 << 24;

const EXAMPLES: &str = "\
Without --input or --data it times random samples, whose sizes --dim chooses.

Examples:
  schwann bench model.schwann --input inputs.npz --threads 2
  schwann bench model.onnx --sweep batch=1,8,32 --sweep replicas=1,2 --max-latency 0.05 -o results.csv
  schwann bench model.onnx --sweep precision=f32,auto,int8 --data test.npz --cost-per-hour 0.34
  schwann bench HuggingFaceTB/SmolLM2-135M-Instruct --weights int8 --sweep context=128,2048 --sweep clients=1,8
  schwann bench --matmul --sweep precision=f32,int16,int8";

#[derive(Args)]
#[command(after_help = EXAMPLES, mut_arg("model", optional_with_matmul))]
pub struct Bench {
    #[command(flatten)]
    inputs: InputArguments,
    /// Try each value of batch, threads, replicas, stages, workers or precision, such as batch=1,8; for
    /// a language model, of context, clients, threads or precision; may be repeated
    #[arg(long, value_name = "NAME=VALUES", value_parser = sweep::parse_axis)]
    sweep: Vec<Axis>,
    /// Measure each setting for this long
    #[arg(long, value_name = "S", default_value = "3", value_parser = parse_seconds)]
    seconds: Duration,
    /// Measure this many runs instead; for a language model, this many requests for each client
    #[arg(long, value_name = "N", conflicts_with = "seconds", value_parser = parse_count)]
    runs: Option<NonZeroUsize>,
    /// The tokens of each answer of a language model [default: 64]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    max_tokens: Option<NonZeroUsize>,
    /// Name the best setting whose p99 is within this
    #[arg(long, value_name = "SECONDS", value_parser = parse_positive)]
    max_latency: Option<f64>,
    /// What the machine costs, for the cost of a million inferences or output tokens
    #[arg(long, value_name = "PRICE", value_parser = parse_positive)]
    cost_per_hour: Option<f64>,
    /// Instead of a model, time matmuls of square matrices, and measure the machine's limits
    #[arg(long, value_name = "SIZE", num_args = 0..=1, default_missing_value = "1024")]
    #[arg(conflicts_with_all = ["model", "files", "data"])]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=16384))]
    matmul: Option<u16>,
    /// Also write the results to a .csv or .json file
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cache: Flags<CacheTokens>,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    data: DataArguments,
}

fn optional_with_matmul(model: Arg) -> Arg {
    model
        .required(false)
        .required_unless_present("matmul")
        .default_value_if("matmul", ArgPredicate::IsPresent, "matmul")
}

/// The model in one precision, saved so that each setting can load it.
struct Compiled<'a> {
    artifact: &'a Path,
    compile_seconds: Option<f64>,
    accuracy: Scores,
}

/// What all settings of a sweep have given.
#[derive(Default)]
struct Outcome {
    device: String,
    isa: String,
    results: Vec<Measurement>,
    failures: Vec<String>,
}

impl Bench {
    pub fn execute(&self) -> Result<Vec<String>> {
        if let Some(path) = &self.output {
            check_output(path)?;
        }
        let sweep = Sweep::new(&self.sweep, self.model.options()?.cache(false))?;
        let data = self.data.read()?;
        let (model, compile_seconds) = self.compile(&sweep.compilations[0])?;
        let is_language_model = model.can(Task::Generate);
        sweep.check(is_language_model)?;
        if is_language_model {
            ensure!(
                data.is_none() && self.inputs.is_empty() && self.max_latency.is_none(),
                UsageError(
                    "`--input`, `--data` and `--max-latency` are not for language models; size the \
                     prompts with `--sweep context=N`"
                        .into()
                )
            );
            let report = self.run_language_sweep(&sweep, model)?;
            return self.deliver(&report, report.csv(), report.lines());
        }
        ensure!(
            self.max_tokens.is_none() && self.cache.given().is_empty(),
            UsageError("`--max-tokens` and the KV cache are for language models".into())
        );

        let (inputs, outcome) = self.run_sweep(&sweep, (model, compile_seconds), data)?;
        let mut roofline = None;
        if self.matmul.is_some() {
            let cores = outcome.results.iter().map(Measurement::total_threads);
            let cores = cores.fold(1, usize::max);
            roofline = Some(Roofline::of_device(&outcome.device, &outcome.isa, cores));
        }
        let report = BenchReport {
            inputs: inputs.report(),
            device: outcome.device,
            isa: outcome.isa,
            roofline,
            best: results::best(&outcome.results, self.max_latency),
            results: outcome.results,
            failures: outcome.failures,
            max_latency_seconds: self.max_latency,
        };
        self.deliver(&report, report.csv(), report.lines())
    }

    /// Writes the file of `--output`, and gives the lines to print.
    fn deliver(
        &self,
        report: &impl Serialize,
        csv: String,
        lines: Vec<String>,
    ) -> Result<Vec<String>> {
        if let Some(path) = &self.output {
            let text = if has_extension(path, "csv") {
                csv
            } else {
                serde_json::to_string_pretty(report)?
            };
            schwann::data::write_atomically(path, |file| file.write_all(text.as_bytes()))
                .with_context(|| format!("cannot write `{}`", path.display()))?;
        }
        if self.json {
            table::json(report)
        } else {
            Ok(lines)
        }
    }

    /// Measures every setting in every precision, all on the inputs that it returns. `first` is
    /// what [`Self::compile`] gave for the first precision.
    fn run_sweep(
        &self,
        sweep: &Sweep,
        first: (Model, Option<f64>),
        data: Option<LabelledData>,
    ) -> Result<(Inputs, Outcome)> {
        let mut first = Some(first);
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        // `schwann top` shows this name.
        let name = self.model.model.file_stem().unwrap_or("bench".as_ref());
        let artifact = folder.path().join(name).with_added_extension("schwann");
        let mut shared_inputs = None;
        let mut outcome = Outcome::default();
        for options in &sweep.compilations {
            let (model, compile_seconds) = match first.take() {
                Some(first) => first,
                None => self.compile(options)?,
            };
            let inputs = match shared_inputs {
                Some(ref inputs) => inputs,
                None => shared_inputs.insert(self.inputs_for(&model, data.as_ref())?),
            };
            let description = model.describe();
            outcome.device = description.device;
            outcome.isa = description.isa;
            model.save(&artifact)?;
            drop(model);

            let mut accuracy = Scores::default();
            if let Some(data) = &data {
                let model = schwann::load(&artifact, &self.model.loading()?)?;
                accuracy = data.evaluate(&model, inputs.batch())?;
            }
            let compiled = Compiled {
                artifact: &artifact,
                compile_seconds,
                accuracy,
            };
            for &setting in &sweep.settings {
                match self.measure(&compiled, setting, inputs) {
                    Ok(measurement) => outcome.results.push(measurement),
                    Err(error) => outcome.failures.push(skip(sweep, setting, error)?),
                }
            }
        }
        let inputs = shared_inputs
            .filter(|_| !outcome.results.is_empty())
            .context("no setting could run")?;
        Ok((inputs, outcome))
    }

    /// Measures every setting of a language model. `first` is the model in the first precision.
    fn run_language_sweep(&self, sweep: &Sweep, first: Model) -> Result<LanguageReport> {
        let description = first.describe();
        let mut report = LanguageReport {
            device: description.device,
            isa: description.isa,
            results: Vec::new(),
            failures: Vec::new(),
        };
        let mut first = Some(first);
        for options in &sweep.compilations {
            let model = match first.take() {
                Some(first) => first,
                None => self.compile(options)?.0,
            };
            for &setting in &sweep.settings {
                match self.measure_language(&model, setting) {
                    Ok(measurement) => report.results.push(measurement),
                    Err(error) => report.failures.push(skip(sweep, setting, error)?),
                }
            }
        }
        ensure!(!report.results.is_empty(), "no setting could run");
        Ok(report)
    }

    fn measure_language(&self, model: &Model, setting: Setting) -> Result<LanguageMeasurement> {
        let load = Load {
            context: setting.context.unwrap_or(DEFAULT_CONTEXT),
            clients: setting.clients.unwrap_or(1),
            max_tokens: self.max_tokens.map_or(DEFAULT_MAX_TOKENS, usize::from),
        };
        ensure!(
            load.context <= MAX_CONTEXT,
            UsageError(format!("give a `context` of at most {MAX_CONTEXT}"))
        );
        let options = self.cache.add_to(setting.add_to(self.model.loading()?))?;
        let model = model.reopen(&options)?;
        let description = model.describe();
        let llm = LLM::new(model, &options.prefix_cache(false).draft("none"))?;
        let stop = match self.runs {
            Some(runs) => StopAfter::RunsEach(runs.get()),
            None => StopAfter::Time(self.seconds),
        };
        let speed = load.measure(&llm, stop)?;
        Ok(LanguageMeasurement {
            precision: precision::summary(&description.precision),
            threads: description.threads,
            cost_per_million: self.cost_per_million(speed.output_tokens_per_second),
            speed,
        })
    }

    fn cost_per_million(&self, per_second: f64) -> Option<f64> {
        Some(self.cost_per_hour? / 3600.0 / per_second * 1e6)
    }

    /// The model, and the seconds that compiling took, without any download. An artifact has no
    /// such time.
    fn compile(&self, options: &Options) -> Result<(Model, Option<f64>)> {
        // The artifact is sharded when it is loaded.
        let options = &options.clone().tp_degree(1);
        if let Some(size) = self.matmul {
            return Ok((schwann::profile::matmul_model(size.into(), options)?, None));
        }
        let source = self.model.locate()?.path;
        let start = Instant::now();
        let model = schwann::compile(&source, options)?;
        let seconds = start.elapsed().as_secs_f64();
        self.model.remark_on(&model);
        let was_compiled = ModelFormat::of(&source) != ModelFormat::Artifact;
        Ok((model, was_compiled.then_some(seconds)))
    }

    fn inputs_for(&self, model: &Model, data: Option<&LabelledData>) -> Result<Inputs> {
        let inputs = self.inputs.read_or_sample(model)?;
        match (self.matmul, data) {
            (Some(size), _) => inputs.rows(0..size.into()),
            (None, Some(data)) if self.inputs.is_empty() => data.inputs.rows(0..inputs.batch()),
            _ => Ok(inputs),
        }
    }

    fn measure(
        &self,
        compiled: &Compiled,
        setting: Setting,
        inputs: &Inputs,
    ) -> Result<Measurement> {
        let resized = setting
            .batch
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
            .workers
            .unwrap_or(description.replicas * description.stages);

        let first = Timings::measure(run, 1, StopAfter::Runs(1))?;
        let warm_up = Timings::measure(run, workers, StopAfter::Time(WARM_UP))?;
        let stop = match self.runs {
            Some(runs) => StopAfter::Runs(runs.get()),
            None => StopAfter::Time(self.seconds),
        };
        let times = Timings::measure(run, workers, stop)?;
        let flops = flops_of(run)?;
        let runs_per_second = times.runs() as f64 / times.seconds;
        let inferences_per_second = runs_per_second * inputs.batch() as f64;
        Ok(Measurement {
            precision: precision::summary(&description.precision),
            threads: description.threads,
            replicas: description.replicas,
            stages: description.stages,
            workers,
            batch: inputs.batch(),
            compile_seconds: compiled.compile_seconds,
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
            cost_per_million: self.cost_per_million(inferences_per_second),
            accuracy: compiled.accuracy.clone(),
        })
    }
}

/// Warns of a setting that failed, and gives the words for the report. If it is the only setting,
/// its error is the command's.
fn skip(sweep: &Sweep, setting: Setting, error: anyhow::Error) -> Result<String> {
    if sweep.settings.len() == 1 {
        return Err(error);
    }
    let failure = format!("{}: {error:#}", setting.label());
    terminal::note(&format!("warning: skipped {failure}"));
    Ok(failure)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own == extension)
}

/// Fails at once if the results could not be written to `path`, since a sweep may take hours.
fn check_output(path: &Path) -> Result<()> {
    ensure!(
        has_extension(path, "csv") || has_extension(path, "json"),
        UsageError("give `-o` a .csv or .json file".into())
    );
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    tempfile::tempfile_in(folder).with_context(|| format!("cannot write `{}`", path.display()))?;
    Ok(())
}

/// The arithmetic in the matmuls of one `run`.
fn flops_of(run: impl FnOnce() -> Result<()>) -> Result<u64> {
    let profiler = Profiler::start();
    run()?;
    let profile = profiler.stop();
    let steps = profile.runs.iter().flat_map(|run| &run.steps);
    Ok(steps.map(|step| step.flops).sum())
}
