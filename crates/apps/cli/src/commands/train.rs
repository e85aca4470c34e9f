//! `schwann train`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use schwann::Options;
use schwann::hub::Purpose;
use schwann_architectures::training::{Subject, TrainableModel};
use schwann_runtime::ExecutionContext;
use schwann_train::finetune::{
    Examples, Execution, Folder, Method, Run, Schedule, Score, Settings,
};
use serde_json::json;

use crate::parallel::{ParallelArguments, on_each, place_of};
use crate::running::parse_count;
use crate::table;
use crate::terminal::{self, Progress};
use crate::training::examples::{Data, DataArguments};
use crate::training::log::Log;

const EXAMPLES: &str = "\
Examples:
  schwann train google/vit-base-patch16-224 --data photos/ -o my-vit --auto-cast matmult
  schwann train distilbert/distilbert-base-uncased --data reviews.csv --label-column stars -o my-classifier
  schwann train HuggingFaceTB/SmolLM2-135M-Instruct --data notes.txt -o my-writer --epochs 1
  schwann train config.json --preprocessor openai-community/gpt2 --data books/ -o from-scratch --learning-rate 1e-3
  mpiexec -n 4 schwann train EleutherAI/pythia-70m --data books/ -o my-writer --tp-degree 2 --zero1
  tensorboard --logdir my-vit";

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
    #[arg(long, help = crate::running::DEVICE_HELP)]
    device: Option<String>,
    /// The most threads for each rank [default: its share of the cores]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    inputs: DataArguments,
    #[command(flatten)]
    recipe: RecipeArguments,
    #[command(flatten)]
    parallel: ParallelArguments,
}

#[derive(Args)]
#[command(next_help_heading = "TrainingConfig")]
struct RecipeArguments {
    /// The passes over the data
    #[arg(long, value_name = "N", default_value = "3", value_parser = parse_count)]
    epochs: NonZeroUsize,
    /// The examples that are computed together, by all data-parallel ranks
    #[arg(long, value_name = "N", default_value = "8", value_parser = parse_count)]
    batch_size: NonZeroUsize,
    /// The batches in each update
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_count)]
    accumulation: NonZeroUsize,
    /// The highest rate
    #[arg(long, value_name = "RATE", default_value = "5e-5", value_parser = parse_amount)]
    learning_rate: f64,
    /// How it falls to zero
    #[arg(long, default_value = "linear", value_parser = choice(&[("linear", Schedule::Linear), ("cosine", Schedule::Cosine), ("constant", Schedule::Constant)]))]
    schedule: Schedule,
    /// The updates over which it first rises
    #[arg(long, value_name = "N", default_value = "0")]
    warmup: usize,
    /// SGD has a momentum of 0.9
    #[arg(long, default_value = "adamw", value_parser = choice(&[("adamw", Method::AdamW), ("sgd", Method::Sgd), ("lamb", Method::Lamb)]))]
    optimizer: Method,
    /// For all weights but biases and norms
    #[arg(long, value_name = "X", default_value = "0.01", value_parser = parse_amount)]
    weight_decay: f64,
    /// The longest that all gradients together may be, or 0 for no limit
    #[arg(long, value_name = "NORM", default_value = "1", value_parser = parse_amount)]
    max_grad_norm: f64,
    /// Leave the weights alone whose names begin like this
    #[arg(long, value_name = "PREFIX")]
    freeze: Vec<String>,
    /// Of new weights, the order of the data, and dropout
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// Whether products round their operands [default: none]
    #[arg(long, value_name = "SCOPE", value_parser = ["none", "matmult"])]
    auto_cast: Option<String>,
    /// What they round them to: auto, int16, bf16 or fp16 [default: auto]
    #[arg(long, value_name = "TYPE")]
    auto_cast_type: Option<String>,
    /// Compute most activations twice rather than keep them, which saves memory
    #[arg(long)]
    checkpointing: bool,
}

fn choice<T: Copy + Send + Sync>(
    choices: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    let meaning = |name: String| {
        choices
            .iter()
            .find(|(own, _)| *own == name)
            .expect("it is one of them")
            .1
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
        let recipe = &self.recipe;
        let options = self
            .threads
            .into_iter()
            .fold(Options::new(), Options::threads);
        let options = self.device.iter().fold(options, Options::device);
        let options = recipe.auto_cast_type.iter().fold(
            recipe.auto_cast.iter().fold(options, Options::auto_cast),
            Options::auto_cast_type,
        );
        let (hosts, format) =
            schwann::internal::training::setting(&options, self.parallel.ranks())?;
        let [index, ranks] = place_of(&hosts[0]);
        self.parallel.mesh(index, ranks)?;
        let locate =
            |model: &Path, wanted| schwann::hub::resolve(model, wanted).map(|found| found.path);
        let companions = self
            .inputs
            .preprocessor
            .as_deref()
            .map(|model| locate(model, Purpose::Preprocessor))
            .transpose()?;
        let model = locate(&self.model, Purpose::Training)?;
        let (trainee, model_files) =
            schwann_os::watching(|| TrainableModel::open(&model, companions.as_deref()));
        let mut trainee = trainee?;
        let folder = if index == 0 {
            Folder::open(&self.output, self.resume)?
        } else {
            Folder::beside(&self.output)
        };
        let data = self
            .inputs
            .read(&self.data, &mut trainee, &folder, recipe.seed, &hosts[0])?;
        let take_part = |host: &ExecutionContext, folder: Folder| {
            let _on_its_cores = host.placement.join();
            let [index, ranks] = place_of(host);
            let execution = Execution {
                recomputes: recipe.checkpointing,
                mesh: self.parallel.mesh(index, ranks)?,
            };
            let (run, state_files) = schwann_os::watching(|| {
                Run::new(
                    &trainee,
                    &data.examples,
                    recipe.settings(format.name()),
                    execution,
                    folder,
                    host.clone(),
                )
            });
            // The run has its own copy of the weights from here on.
            model_files.check()?;
            state_files.check()?;
            let mut run = run?;
            if index == 0 {
                self.introduce(&run, &trainee, &data, ranks);
            }
            let score = self.follow(&mut run, &data.held_out, trainee.subject, index == 0)?;
            if index == 0 {
                self.conclude(&run, &data, score)
            } else {
                Ok(Vec::new())
            }
        };
        on_each(
            hosts,
            |host| take_part(host, folder),
            |host| take_part(host, Folder::beside(&self.output)),
        )
    }

    fn introduce(&self, run: &Run, trainee: &TrainableModel, data: &Data, ranks: usize) {
        data.introduce();
        if trainee.has_new_head() && run.updates == 0 {
            terminal::note("note: the model gets a new head, for the labels of the data");
        }
        if self.recipe.warmup > run.total() {
            terminal::note(
                "warning: `--warmup` is longer than the run, which so never reaches the learning rate",
            );
        }
        if self.parallel.pp_degree > self.recipe.accumulation {
            terminal::note(
                "warning: the stages mostly wait for each other; raise `--accumulation` to several times `--pp-degree`",
            );
        }
        let resumed = if run.updates > 0 {
            format!(", from update {}", run.updates + 1)
        } else {
            String::new()
        };
        let ranks = if ranks > 1 {
            format!(" on {ranks} ranks")
        } else {
            String::new()
        };
        let [examples, updates] = [
            table::count(data.examples.count(), "example"),
            table::count(run.total(), "update"),
        ];
        let held_out = data.held_out.count();
        terminal::note(&format!(
            "Training on {examples} in {updates}{ranks}{resumed}; {held_out} held out"
        ));
    }

    fn conclude(&self, run: &Run, data: &Data, score: Option<Score>) -> Result<Vec<String>> {
        if self.json {
            let validation =
                score.map(|Score { loss, accuracy }| json!({ "loss": loss, "accuracy": accuracy }));
            let [weights, optimizer] = run.memory();
            return table::json(&json!({
                "examples": data.examples.count(), "held_out": data.held_out.count(), "updates": run.updates,
                "validation": validation, "weight_bytes": weights, "optimizer_bytes": optimizer,
                "classes": data.classes, "truncated": data.truncated.len(),
            }));
        }
        let fields = [
            ("checkpoint", self.output.display().to_string()),
            ("updates", run.updates.to_string()),
        ];
        Ok(table::fields(fields.into_iter().chain(
            score.map(|score| ("validation", described(score))),
        )))
    }

    /// Takes the run to its end, and gives its last score. One rank `reports` for all.
    fn follow(
        &self,
        run: &mut Run,
        held_out: &Examples,
        subject: Subject,
        reports: bool,
    ) -> Result<Option<Score>> {
        let mut log = reports
            .then(|| Log::create(&self.output.join("logs"), run.updates))
            .transpose()?;
        let progress = Progress::new();
        let measure = |run: &mut Run| {
            (held_out.count() > 0)
                .then(|| run.score(held_out))
                .transpose()
        };
        // A run may have ended between the two files of its last checkpoint.
        if run.updates >= run.total() {
            return Ok(run.save().and_then(|()| measure(run))?);
        }
        if reports {
            progress.show_steps(run.updates, run.total());
        }
        let unit = if subject == Subject::Language {
            "tokens"
        } else {
            "examples"
        };
        let mut saved = run.updates;
        let mut losses = Vec::new();
        let mut score = None;
        while run.updates < run.total() {
            let start = Instant::now();
            let update = run.updates + 1;
            let stopped = |saved: usize| match saved {
                0 => format!("stopped at update {update}, before any checkpoint"),
                _ => format!(
                    "stopped at update {update}; `{}` keeps the checkpoint of update {saved}",
                    self.output.display()
                ),
            };
            let stepped = run.step().with_context(|| stopped(saved))?;
            let throughput = stepped.targets as f64 / start.elapsed().as_secs_f64();
            log.iter_mut()
                .try_for_each(|log| log.update(run, &stepped, throughput))?;
            losses.push(stepped.loss);
            progress.meter().inc(1);
            progress.describe(format!(
                "loss {:.4}, {throughput:.1} {unit}/s",
                stepped.loss
            ));
            let ends_epoch = update.is_multiple_of(run.per_epoch());
            if ends_epoch {
                score = measure(run)?;
            }
            if let Some(log) = log.as_mut().filter(|_| ends_epoch) {
                score.map_or(Ok(()), |score| log.score(run, score))?;
                let epoch = update / run.per_epoch();
                let mean = losses.iter().sum::<f64>() / losses.len() as f64;
                let validation = score.map_or(String::new(), |score| {
                    format!("; validation {}", described(score))
                });
                terminal::note(&format!("Epoch {epoch}: loss {mean:.4}{validation}"));
                losses.clear();
            }
            if ends_epoch || update.is_multiple_of(self.save_every.get()) {
                run.save().with_context(|| stopped(saved))?;
                saved = update;
            }
        }
        Ok(score)
    }
}

impl RecipeArguments {
    fn settings(&self, auto_cast_type: &'static str) -> Settings {
        let Self {
            learning_rate,
            schedule,
            warmup,
            optimizer,
            weight_decay,
            seed,
            ..
        } = *self;
        let [epochs, batch_size, accumulation] =
            [self.epochs, self.batch_size, self.accumulation].map(NonZeroUsize::get);
        let max_grad_norm = Some(self.max_grad_norm).filter(|&clip| clip > 0.0);
        let freeze = self.freeze.clone();
        Settings {
            epochs,
            batch_size,
            accumulation,
            optimizer,
            learning_rate,
            schedule,
            warmup,
            weight_decay,
            max_grad_norm,
            freeze,
            seed,
            auto_cast_type,
        }
    }
}

fn described(Score { loss, accuracy }: Score) -> String {
    match accuracy {
        Some(accuracy) => format!("loss {loss:.4}, accuracy {:.1}%", 100.0 * accuracy),
        None => format!("loss {loss:.4}, perplexity {:.2}", loss.exp()),
    }
}
