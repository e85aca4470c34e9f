//! The settings of a fine-tuning run.

use std::ops::ControlFlow;
use std::path::PathBuf;

use schwann_train::finetune::Hyperparameters;

use super::error::invalid_option;
use super::{Dataset, Event, OptimizerKind, Parallelism, Schedule, Summary, run};
use crate::log::Log;
use crate::{Error, Options};

/// A run that trains a Hugging Face checkpoint on a [`Dataset`]. The settings have the names and
/// the defaults of the options of `schwann train`.
///
/// ```no_run
/// use std::ops::ControlFlow;
///
/// use schwann::train::{Dataset, Event, FineTuning};
///
/// let data = Dataset::from_path("reviews.csv").label_column("stars");
/// FineTuning::new("distilbert/distilbert-base-uncased", data, "my-classifier")
///     .batch_size(16)
///     .resume(true)
///     .run_with(|event| {
///         if let Event::Update(update) = event {
///             println!("update {}: loss {:.4}", update.number, update.loss);
///         }
///         ControlFlow::Continue(())
///     })?;
/// # Ok::<(), schwann::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct FineTuning {
    pub(super) model: PathBuf,
    pub(super) preprocessor: Option<PathBuf>,
    pub(super) dataset: Dataset,
    pub(super) output: PathBuf,
    pub(super) hyperparameters: Hyperparameters,
    pub(super) checkpointing: bool,
    pub(super) resumes: bool,
    pub(super) save_every: usize,
    pub(super) options: Options,
    pub(super) parallelism: Parallelism,
}

impl FineTuning {
    /// A run that trains `model` on `dataset`, and writes the trained checkpoint and its
    /// TensorBoard logs to the folder `output`.
    ///
    /// `model` is a checkpoint folder or its hub id; or a `config.json`, to start from random
    /// weights. `output` must be new or empty, unless the run [resumes](Self::resume).
    pub fn new(model: impl Into<PathBuf>, dataset: Dataset, output: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            preprocessor: None,
            dataset,
            output: output.into(),
            hyperparameters: Hyperparameters::default(),
            checkpointing: false,
            resumes: false,
            save_every: 500,
            options: Options::new(),
            parallelism: Parallelism::new(),
        }
    }

    /// Takes the tokenizer or the image preprocessor from another `model`, a folder or a hub id.
    pub fn preprocessor(mut self, model: impl Into<PathBuf>) -> Self {
        self.preprocessor = Some(model.into());
        self
    }

    /// Sets the number of passes over the data. The default is 3.
    pub fn epochs(mut self, epochs: usize) -> Self {
        self.hyperparameters.epochs = epochs;
        self
    }

    /// Sets the examples in a batch, over all data-parallel ranks. The default is 8.
    pub fn batch_size(mut self, examples: usize) -> Self {
        self.hyperparameters.batch_size = examples;
        self
    }

    /// Sets the batches whose gradients make one update. The default is 1.
    pub fn accumulation(mut self, batches: usize) -> Self {
        self.hyperparameters.accumulation = batches;
        self
    }

    /// Sets the optimizer. The default is AdamW.
    pub fn optimizer(mut self, optimizer: OptimizerKind) -> Self {
        self.hyperparameters.optimizer = optimizer;
        self
    }

    /// Sets the peak learning rate. The default is 5e-5.
    pub fn learning_rate(mut self, rate: f64) -> Self {
        self.hyperparameters.learning_rate = rate;
        self
    }

    /// Sets the updates over which the learning rate rises to its peak. The default is 0.
    pub fn warmup(mut self, updates: usize) -> Self {
        self.hyperparameters.warmup = updates;
        self
    }

    /// Sets how the learning rate changes after the warm-up. By default it falls linearly to zero.
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.hyperparameters.schedule = schedule;
        self
    }

    /// Sets the weight decay of all weights but biases and norms. The default is 0.01.
    pub fn weight_decay(mut self, decay: f64) -> Self {
        self.hyperparameters.weight_decay = decay;
        self
    }

    /// Clips the global gradient norm to `limit`. The default is 1. A limit of 0 turns clipping
    /// off, which also saves the memory of the gradients.
    pub fn max_grad_norm(mut self, limit: f64) -> Self {
        self.hyperparameters.max_grad_norm = (limit != 0.0).then_some(limit);
        self
    }

    /// Does not train the weights whose names begin with `prefix`. Call it once for each prefix.
    pub fn freeze(mut self, prefix: impl Into<String>) -> Self {
        self.hyperparameters.freeze.push(prefix.into());
        self
    }

    /// Sets the seed of new weights, the held-out examples, the order of the data, and dropout. The
    /// default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.hyperparameters.seed = seed;
        self
    }

    /// Whether most activations are recomputed in the backward pass rather than kept, which saves
    /// memory.
    pub fn checkpointing(mut self, recomputes: bool) -> Self {
        self.checkpointing = recomputes;
        self
    }

    /// Saves a checkpoint every so many `updates`, as well as after each epoch. The default is 500.
    pub fn save_every(mut self, updates: usize) -> Self {
        self.save_every = updates;
        self
    }

    /// Whether a run that the output folder already holds is continued from its last checkpoint.
    /// The model, the data and the hyperparameters must be those that it began with.
    pub fn resume(mut self, resumes: bool) -> Self {
        self.resumes = resumes;
        self
    }

    /// Sets where and in which precision the run computes. Training reads the
    /// [device](Options::device), the [threads](Options::threads), the [cores](Options::cores),
    /// [`auto_cast`](Options::auto_cast) and [`auto_cast_type`](Options::auto_cast_type).
    pub fn options(mut self, options: Options) -> Self {
        self.options = options;
        self
    }

    /// Divides the run among ranks. These are the processes of an MPI job, or else threads of this
    /// process.
    pub fn parallelism(mut self, parallelism: Parallelism) -> Self {
        self.parallelism = parallelism;
        self
    }

    /// Trains to the end. Warnings and bad examples go to standard error, as far as `SCHWANN_LOG`
    /// allows.
    pub fn run(&self) -> Result<Summary, Error> {
        let log = Log::from_environment()?;
        self.run_with(|event| {
            match event {
                Event::Note(note) => log.info(note.into()),
                Event::Warning(warning) => log.warn(warning.into()),
                Event::BadExamples { problems, .. } => {
                    for problem in problems {
                        log.warn(problem.clone());
                    }
                }
                _ => {}
            }
            ControlFlow::Continue(())
        })
    }

    /// Trains to the end, and calls `on_event` on this thread with everything that happens. In an
    /// MPI job, ranks other than 0 get only the events of reading the data.
    ///
    /// Once `on_event` has returned `Break`, the run fails before its next update with
    /// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled). It can be [resumed](Self::resume)
    /// from its last checkpoint.
    pub fn run_with(
        &self,
        mut on_event: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Summary, Error> {
        self.check()?;
        run::fine_tune(self, &mut on_event)
    }

    fn check(&self) -> Result<(), Error> {
        let hyperparameters = &self.hyperparameters;
        let counts = [
            ("epochs", hyperparameters.epochs),
            ("batch_size", hyperparameters.batch_size),
            ("accumulation", hyperparameters.accumulation),
            ("save_every", self.save_every),
        ];
        for (name, count) in counts {
            if count == 0 {
                return Err(invalid_option(format!("`{name}` must be at least 1")));
            }
        }
        let amounts = [
            ("learning_rate", hyperparameters.learning_rate),
            ("weight_decay", hyperparameters.weight_decay),
            (
                "max_grad_norm",
                hyperparameters.max_grad_norm.unwrap_or(0.0),
            ),
        ];
        for (name, amount) in amounts {
            if !amount.is_finite() || amount < 0.0 {
                return Err(invalid_option(format!(
                    "`{name}` cannot be {amount}; give a number that is not negative"
                )));
            }
        }
        Ok(())
    }
}
