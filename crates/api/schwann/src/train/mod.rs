//! Trains models.
//!
//! [`FineTuning`] trains a Hugging Face checkpoint on a [`Dataset`], as `schwann train` does. Its
//! output folder is a checkpoint that [`compile`](crate::compile) and
//! [`LLM::open`](crate::LLM::open) take.
//!
//! ```
//! use schwann::train::{Dataset, FineTuning};
//!
//! # std::env::set_current_dir("../../..").unwrap();
//! # let folder = tempfile::tempdir().unwrap();
//! # let output = folder.path();
//! # let model = "tests/encoders/bert";
//! let reviews = [("a fine film", "good"), ("a dull film", "bad")];
//! let data = Dataset::from_labeled_texts(reviews.repeat(10));
//! // `model` is a checkpoint folder, or a hub id such as "distilbert/distilbert-base-uncased".
//! let summary = FineTuning::new(model, data, output).epochs(2).learning_rate(1e-3).run()?;
//! println!("{} updates, then {:?}", summary.updates, summary.validation);
//! # Ok::<(), schwann::Error>(())
//! ```
//!
//! [`Trainer`] is the lower level. It runs the steps of a captured PyTorch program on memory that
//! the caller owns, and Python's `schwann.torch.Trainer` is built on it. [`estimate`] tells what
//! training a language model would cost, from its config alone.

mod error;
mod estimate;
mod events;
mod fine_tuning;
mod parallelism;
mod run;
mod tensorboard;
mod trainer;

use error::TrainError;
pub use estimate::{Workload, estimate};
pub use events::{DataSummary, Epoch, Event, Start, Summary, Update};
pub use fine_tuning::FineTuning;
pub use parallelism::Parallelism;
use schwann_compiler::Format;
use schwann_runtime::ExecutionContext;
pub use schwann_train::finetune::{ClassCount, Dataset, Evaluation, OptimizerKind, Schedule};
pub use schwann_train::{Estimate, Optimizer, ParamGroup};
pub use trainer::{Batch, Callback, CudaBatch, Objective, StepOutput, Trainer};

use crate::{Error, Options};

/// What the [`Options`] mean for training.
struct TrainingSetup {
    /// The execution context of each rank of this process.
    contexts: Vec<ExecutionContext>,
    /// The format that matmul operands are rounded to.
    format: Format,
}

impl TrainingSetup {
    /// In an MPI job this process is one rank. Otherwise it runs all `ranks`, on threads.
    fn new(options: &Options, ranks: usize) -> Result<Self, Error> {
        let placement = &options.placement;
        let degrees = [placement.replicas, placement.stages, placement.tp_degree];
        if degrees.into_iter().flatten().any(|degree| degree > 1) {
            return Err(error::invalid_option(
                "replicas, stages and `Options::tp_degree` are for inference; give training a `Parallelism`",
            ));
        }
        let context = options.context()?;
        let precision = options.precision.precision(false)?.unwrap_or_default();
        let mut format = precision.weighted;
        if let Some(gpu) = &context.device {
            if matches!(format, Format::Int16 | Format::Int8) {
                return Err(TrainError::FormatOnGpu(format.name()).into());
            }
            format = gpu.backend().matmul_format(format, true);
        }
        let contexts = options.rank_contexts(&context, ranks)?;
        Ok(Self { contexts, format })
    }
}
