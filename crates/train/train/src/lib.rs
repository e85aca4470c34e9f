//! Steps of training. The forward pass, the gradients and the optimizer's update are one graph,
//! which the compiler and the runtime treat like any other.
//!
//! An [`Objective`] is a graph whose first output is a loss, and whose weights are variables. A
//! [`Trainer`] holds their memory. Several objectives may share a trainer, such as one for each
//! shape of input and one for validation.
//!
//! In a job of several ranks each has its own of both, for its place in the [`Mesh`], and all take
//! the same steps.

#![forbid(unsafe_code)]

mod buckets;
mod estimate;
pub mod finetune;
mod mesh;
mod objective;
mod optimizer;
mod portion;
mod relay;
mod step;
mod trainer;
mod update;

pub use estimate::Estimate;
pub use mesh::{Axis, Mesh, Parallelism};
pub use objective::{Objective, TrainingConfig};
pub use optimizer::{Group, Optimizer};
pub use portion::Holding;
use schwann_ir::{EvalError, Name, TypeError};
pub use trainer::{Batch, Progress, Report, Trainer};

/// Why a step could not be compiled or taken.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The first output is no loss.
    #[error("the loss must be one float, not {0}; take its mean")]
    NoLoss(String),
    /// No gradient reaches any weight.
    #[error("the loss depends on none of the parameters that are trained")]
    NothingToTrain,
    /// See there.
    #[error(transparent)]
    NoGradient(#[from] schwann_autodiff::NoGradient),
    /// The precision is too low.
    #[error(
        "gradients do not bear `int8`; choose the auto-cast type `auto`, `int16`, `bf16` or `fp16`"
    )]
    TooNarrow,
    /// The graph of the step is not well typed.
    #[error("cannot build the step: {0}")]
    Invalid(TypeError),
    /// A variable has no memory, or too little.
    #[error("weight `{0}` is missing, or has another size than the model gives it")]
    Misfit(Name),
    /// The step failed. It may have changed some weights, unless it failed in the forward pass.
    #[error("the step failed: {0}")]
    Run(EvalError),
    /// The mesh does not come out even.
    #[error(
        "cannot divide {count} ranks by a tensor-parallel degree of {tensor} and {pipeline} stages; start a multiple of their product"
    )]
    Indivisible {
        /// The ranks of the job.
        count: usize,
        /// Those that share a layer.
        tensor: usize,
        /// The stages.
        pipeline: usize,
    },
    /// An option would have no effect.
    #[error("{0}, and there is only one")]
    Pointless(&'static str),
    /// Two objectives disagree on who has a weight.
    #[error(
        "the model is no longer divided among the ranks as before, at `{0}`; keep its layers the same for all inputs"
    )]
    Redivided(Name),
    /// Nothing was changed.
    #[error(
        "the {0} is not finite, so the step was left out; lower the learning rate, clip the gradients, or check the data"
    )]
    NotFinite(&'static str),
}

// As sources, their words would be repeated in a chain of causes.
impl From<TypeError> for Error {
    fn from(error: TypeError) -> Self {
        Self::Invalid(error)
    }
}

impl From<EvalError> for Error {
    fn from(error: EvalError) -> Self {
        Self::Run(error)
    }
}
