//! Steps of training. The forward pass, the gradients and the optimizer's update are one graph, which the compiler and the
//! runtime treat like any other.
//!
//! An [`Objective`] is a graph whose first output is a loss, and whose weights are variables. A [`Trainer`] holds their
//! memory. Several objectives may share a trainer, such as one for each shape of input and one for validation.

#![forbid(unsafe_code)]

mod objective;
mod optimizer;
mod step;
mod trainer;

pub use objective::{Objective, Recipe};
pub use optimizer::{Group, Optimizer};
use schwann_ir::{EvalError, Name, TypeError};
pub use trainer::{Progress, Report, Trainer};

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
    NoGradient(#[from] schwann_grad::NoGradient),
    /// The precision is too low.
    #[error("gradients do not bear `int8`; choose the auto-cast type `auto`, `int16`, `bf16` or `fp16`")]
    TooNarrow,
    /// The graph of the step is not well typed.
    #[error("cannot build the step: {0}")]
    Invalid(#[from] TypeError),
    /// A variable has no memory, or too little.
    #[error("weight `{0}` is missing, or has another size than the model gives it")]
    Misfit(Name),
    /// The step failed. It may have changed some weights, unless it failed in the forward pass.
    #[error("the step failed: {0}")]
    Run(#[from] EvalError),
    /// Nothing was changed.
    #[error(
        "the {0} is not finite, so the step was left out; lower the learning rate, clip the gradients, or check the data"
    )]
    NotFinite(&'static str),
}
