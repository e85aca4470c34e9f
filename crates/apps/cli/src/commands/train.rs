//! `schwann train`.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use schwann::train::{
    DataSummary, Dataset, Evaluation, Event, FineTuning, OptimizerKind, Schedule, Start, Summary,
};
use schwann::{OptionSpec, Options};
use serde_json::json;

use crate::flags::{Flags, Selection};
use crate::parallel::ParallelArguments;
use crate::reading::ReadingArguments;
use crate::running::parse_count;
use crate::table::{self, Align};
use crate::terminal::{self, Progress};

/// The most bad examples that are named.
const MAX_PROBLEMS_SHOWN: usize = 20;

const EXAMPLES: &str = "\
Examples:
  schwann train google/vit-base-patch16-224 --data photos/ -o my-vit --auto-cast matmult
  schwann train distilbert/distilbert-base-uncased --data reviews.csv --label-column stars -o my-classifier
  schwann train HuggingFaceTB/SmolLM2-135M-Instruct --data notes.txt -o my-writer --epochs 1
  schwann train config.json --preprocessor openai-community/gpt2 --data books/ -o from-scratch --learning-rate 1e-3
  mpiexec -n 4 schwann train EleutherAI/pythia-70m --data books/ -o my-writer --tp-degree 2 --zero1
  tensorboard --logdir my-vit";

struct Device;

impl Selection for Device {
    fn includes(spec: &OptionSpec) -> bool {
        spec.name == "device"
    }
}

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Train {
    /// A checkpoint folder or its Hugging Face id; or a config.json, to start from random weights
    model: PathBuf,
    /// A folder with a folder of images for each label; texts with labels, in CSV or JSON Lines; or
    /// plain text
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// The folder for the trained checkpoint
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Go on with the run in that folder, if it has begun
    #[arg(long)]
    resume: bool,
    /// Save after so many updates, as well as after each epoch
    #[arg(long, value_name = "N", default_value = "500", value_parser = parse_count)]
    save_every: NonZeroUsize,
    #[command(flatten)]
    device: Flags<Device>,
    /// The most threads for each rank [default: its share of the cores]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    inputs: DataArguments,
    #[command(flatten)]
    hyperparameters: HyperparameterArguments,
    #[command(flatten)]
    parallel: ParallelArguments,
}

#[derive(Args)]
#[command(next_help_heading = "Data")]
struct DataArguments {
    /// What to measure the model on after each epoch: a share of the data, or a path like `--data`
    /// [default: its `val` split, or 0.1]
    #[arg(long, value_name = "SHARE|PATH")]
    validation: Option<PathBuf>,
    /// The column or JSON field that holds the label [default: label]
    #[arg(long, value_name = "NAME")]
    label_column: Option<String>,
    /// Take a label such as NA or None as a class, and not as a missing value
    #[arg(long, value_name = "LABEL", allow_hyphen_values = true)]
    keep_label: Vec<String>,
    /// The tokens that a text is cut to [default: the model's limit], or in an example of a
    /// language model [default: 256]
    #[arg(long, value_name = "TOKENS", value_parser = parse_count)]
    max_length: Option<NonZeroUsize>,
    /// Take a text that is over a classifier's length limit as a bad row, rather than cut it
    #[arg(long)]
    no_truncate: bool,
    /// The model whose tokenizer or image preprocessor to use [default: the model's own]
    #[arg(long, value_name = "MODEL")]
    preprocessor: Option<PathBuf>,
    /// Leave out the rows and images that cannot be used, rather than stop
    #[arg(long)]
    skip_bad: bool,
    #[command(flatten)]
    reading: ReadingArguments,
}

#[derive(Args)]
#[command(next_help_heading = "Hyperparameters")]
struct HyperparameterArguments {
    /// The passes over the data
    #[arg(long, value_name = "N", default_value = "3", value_parser = parse_count)]
    epochs: NonZeroUsize,
    /// The examples that are computed together, by all data-parallel ranks
    #[arg(long, value_name = "N", default_value = "8", value_parser = parse_count)]
    batch_size: NonZeroUsize,
    /// The batches in each update
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_count)]
    accumulation: NonZeroUsize,
    /// The peak learning rate
    #[arg(long, value_name = "RATE", default_value = "5e-5", value_parser = parse_amount)]
    learning_rate: f64,
    /// How the learning rate changes after the warm-up
    #[arg(long, default_value = "linear", value_parser = choice(SCHEDULES))]
    schedule: Schedule,
    /// The updates over which the learning rate first rises
    #[arg(long, value_name = "N", default_value = "0")]
    warmup: usize,
    /// The optimizer; SGD has a momentum of 0.9
    #[arg(long, default_value = "adamw", value_parser = choice(OPTIMIZERS))]
    optimizer: OptimizerKind,
    /// The weight decay of all weights but biases and norms
    #[arg(long, value_name = "X", default_value = "0.01", value_parser = parse_amount)]
    weight_decay: f64,
    /// Clip the global gradient norm to this, or with 0 do not
    #[arg(long, value_name = "NORM", default_value = "1", value_parser = parse_amount)]
    max_grad_norm: f64,
    /// Leave the weights alone whose names begin like this
    #[arg(long, value_name = "PREFIX")]
    freeze: Vec<String>,
    /// The seed of new weights, the order of the data, and dropout
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// Whether matmuls round their operands [default: none]
    #[arg(long, value_name = "SCOPE", value_parser = ["none", "matmult"])]
    auto_cast: Option<String>,
    /// The type that they are rounded to: auto, int16, bf16, fp16, tf32 or fp8_e4m3 [default: auto]
    #[arg(long, value_name = "TYPE")]
    auto_cast_type: Option<String>,
    /// Compute most activations twice rather than keep them, which saves memory
    #[arg(long)]
    checkpointing: bool,
}

const SCHEDULES: &[(&str, Schedule)] = &[
    ("linear", Schedule::Linear),
    ("cosine", Schedule::Cosine),
    ("constant", Schedule::Constant),
];
const OPTIMIZERS: &[(&str, OptimizerKind)] = &[
    ("adamw", OptimizerKind::AdamW),
    ("sgd", OptimizerKind::Sgd),
    ("lamb", OptimizerKind::Lamb),
];

/// Parses the name of one of the `choices`.
fn choice<T: Copy + Send + Sync>(
    choices: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    let meaning = |name: String| {
        let found = choices.iter().find(|(choice, _)| *choice == name);
        found.expect("the parser takes no other name").1
    };
    PossibleValuesParser::new(choices.iter().map(|&(name, _)| name)).map(meaning)
}

fn parse_amount(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&amount: &f64| amount.is_finite() && amount >= 0.0)
        .ok_or("give a number that is not negative")
}

impl Train {
    pub fn execute(&self) -> Result<Vec<String>> {
        let mut display = ProgressDisplay::new();
        let summary = self.fine_tuning()?.run_with(|event| {
            display.show(event);
            ControlFlow::Continue(())
        })?;
        if schwann::distributed::job()?.is_some_and(|job| job.rank() > 0) {
            return Ok(Vec::new());
        }
        self.report(&summary)
    }

    fn fine_tuning(&self) -> Result<FineTuning> {
        let given = &self.hyperparameters;
        let mut run = FineTuning::new(&self.model, self.inputs.dataset(&self.data), &self.output)
            .epochs(given.epochs.get())
            .batch_size(given.batch_size.get())
            .accumulation(given.accumulation.get())
            .optimizer(given.optimizer)
            .learning_rate(given.learning_rate)
            .warmup(given.warmup)
            .schedule(given.schedule)
            .weight_decay(given.weight_decay)
            .max_grad_norm(given.max_grad_norm)
            .seed(given.seed)
            .checkpointing(given.checkpointing)
            .save_every(self.save_every.get())
            .resume(self.resume)
            .options(self.options()?)
            .parallelism(self.parallel.parallelism());
        for prefix in &given.freeze {
            run = run.freeze(prefix);
        }
        if let Some(model) = &self.inputs.preprocessor {
            run = run.preprocessor(model);
        }
        Ok(run)
    }

    fn options(&self) -> Result<Options> {
        let mut options = Options::new();
        if let Some(threads) = self.threads {
            options = options.threads(threads);
        }
        options = self.device.add_to(options)?;
        if let Some(scope) = &self.hyperparameters.auto_cast {
            options = options.auto_cast(scope);
        }
        if let Some(name) = &self.hyperparameters.auto_cast_type {
            options = options.auto_cast_type(name);
        }
        Ok(options)
    }

    fn report(&self, summary: &Summary) -> Result<Vec<String>> {
        if self.json {
            return table::json(&json!({
                "examples": summary.data.examples,
                "held_out": summary.data.held_out,
                "updates": summary.updates,
                "validation": summary.validation,
                "weight_bytes": summary.weight_bytes,
                "optimizer_bytes": summary.optimizer_bytes,
                "classes": summary.data.classes,
                "truncated": summary.data.truncated.len(),
            }));
        }
        let mut fields = vec![
            ("checkpoint", self.output.display().to_string()),
            ("updates", summary.updates.to_string()),
        ];
        if let Some(evaluation) = summary.validation {
            fields.push(("validation", describe(evaluation)));
        }
        Ok(table::fields(fields))
    }
}

impl DataArguments {
    fn dataset(&self, path: &Path) -> Dataset {
        let mut dataset = Dataset::from_path(path)
            .read_options(self.reading.options())
            .truncate(!self.no_truncate)
            .skip_bad(self.skip_bad);
        if let Some(given) = &self.validation {
            dataset = match given.to_str().and_then(|text| text.parse().ok()) {
                Some(fraction) => dataset.validation_fraction(fraction),
                None => dataset.validation_path(given),
            };
        }
        if let Some(column) = &self.label_column {
            dataset = dataset.label_column(column);
        }
        for label in &self.keep_label {
            dataset = dataset.keep_label(label);
        }
        if let Some(tokens) = self.max_length {
            dataset = dataset.max_length(tokens.get());
        }
        dataset
    }
}

/// Shows the events of a run on standard error.
struct ProgressDisplay {
    bar: Progress,
    /// Known before the run starts.
    data: Option<DataSummary>,
}

impl ProgressDisplay {
    fn new() -> Self {
        Self {
            bar: Progress::new(),
            data: None,
        }
    }

    fn show(&mut self, event: Event) {
        match event {
            Event::Note(note) => terminal::note(&format!("note: {note}")),
            Event::Warning(warning) => terminal::note(&format!("warning: {warning}")),
            Event::BadExamples { problems, skipped } => show_problems(problems, skipped),
            Event::Data(data) => {
                show_classes(data);
                self.data = Some(data.clone());
            }
            Event::Start(start) => self.start(start),
            Event::Update(update) => {
                let is_language = self
                    .data
                    .as_ref()
                    .is_some_and(|data| data.classes.is_empty());
                let unit = if is_language { "tokens" } else { "examples" };
                self.bar.meter().inc(1);
                self.bar.describe(format!(
                    "loss {:.4}, {:.1} {unit}/s",
                    update.loss, update.throughput
                ));
            }
            Event::Epoch(epoch) => {
                let mut line = format!("Epoch {}: loss {:.4}", epoch.number, epoch.loss);
                if let Some(evaluation) = epoch.validation {
                    line += &format!("; validation {}", describe(evaluation));
                }
                terminal::note(&line);
            }
            _ => {}
        }
    }

    fn start(&self, start: Start) {
        let data = self.data.as_ref().expect("the data is reported first");
        let examples = table::count(data.examples, "example");
        let updates = table::count(start.total_updates, "update");
        let mut line = format!("Training on {examples} in {updates}");
        if start.ranks > 1 {
            line += &format!(" on {} ranks", start.ranks);
        }
        if start.done_updates > 0 {
            line += &format!(", from update {}", start.done_updates + 1);
        }
        terminal::note(&format!("{line}; {} held out", data.held_out));
        if start.done_updates < start.total_updates {
            self.bar.show_steps(start.done_updates, start.total_updates);
        }
    }
}

fn show_problems(problems: &[String], skipped: bool) {
    let severity = if skipped { "warning" } else { "error" };
    let mut lines = Vec::new();
    for problem in problems.iter().take(MAX_PROBLEMS_SHOWN) {
        lines.push(format!("{severity}: {problem}"));
    }
    if skipped {
        lines.push(format!(
            "warning: leaving out {}",
            table::count(problems.len(), "input")
        ));
    }
    terminal::notes(&lines);
}

fn show_classes(data: &DataSummary) {
    if data.classes.is_empty() {
        return;
    }
    let mut rows = vec![["class", "examples", "held out"].map(String::from)];
    for class in &data.classes {
        rows.push([
            table::excerpt(&class.label),
            class.examples.to_string(),
            class.held_out.to_string(),
        ]);
    }
    terminal::notes(&table::columns(
        [Align::Left, Align::Right, Align::Right],
        rows,
    ));
}

fn describe(evaluation: Evaluation) -> String {
    let loss = evaluation.loss;
    match evaluation.accuracy {
        Some(accuracy) => format!("loss {loss:.4}, accuracy {:.1}%", 100.0 * accuracy),
        None => format!("loss {loss:.4}, perplexity {:.2}", loss.exp()),
    }
}
