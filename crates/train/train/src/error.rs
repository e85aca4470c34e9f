//! The error of this crate.

use std::io;
use std::path::PathBuf;

use schwann_ir::{EvalError, Name, TypeError};
use schwann_runtime::RunError;

/// Why a step could not be compiled or taken, or a fine-tuning run could not start or continue.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The objective's first output, whose type this describes, is not a scalar float.
    #[error("the loss must be one float, not {0}; take its mean")]
    NoLoss(String),
    /// No gradient reaches any parameter.
    #[error("the loss depends on none of the parameters that are trained")]
    NothingToTrain,
    /// An operator between a parameter and the loss has no gradient.
    #[error(transparent)]
    NoGradient(#[from] schwann_autodiff::NoGradient),
    /// The auto-cast type is too narrow for gradients.
    #[error(
        "gradients do not bear `int8`; choose the auto-cast type `auto`, `int16`, `bf16`, `fp16`, \
         `tf32` or `fp8_e4m3`"
    )]
    TooNarrow,
    /// The graph of the step is not well typed.
    #[error("cannot build the step: {0}")]
    Invalid(TypeError),
    /// A variable has no memory, or memory of the wrong size.
    #[error("weight `{0}` is missing, or has another size than the model gives it")]
    VariableSize(Name),
    /// The step failed. It may have changed some weights, unless it failed in the forward pass.
    #[error("the step failed: {0}")]
    Run(RunError),
    /// The number of ranks is not a multiple of the tensor-parallel degree times the stages.
    #[error(
        "cannot divide {count} ranks by a tensor-parallel degree of {tensor} and {pipeline} stages; start a multiple of their product"
    )]
    Indivisible {
        /// The number of ranks in the job.
        count: usize,
        /// The tensor-parallel degree.
        tensor: usize,
        /// The number of pipeline stages.
        pipeline: usize,
    },
    /// An option needs several ranks along an axis of the mesh that has one.
    #[error("{0}, and there is only one")]
    NeedsRanks(&'static str),
    /// Two objectives of one trainer shard a weight differently.
    #[error(
        "the model is no longer divided among the ranks as before, at `{0}`; keep its layers the same for all inputs"
    )]
    Resharded(Name),
    /// The loss or a gradient is infinite or NaN. The step changed nothing.
    #[error(
        "the {0} is not finite, so the step was left out; lower the learning rate, clip the gradients, or check the data"
    )]
    NotFinite(&'static str),
    /// The checkpoint to fine-tune cannot be read, or its architecture cannot be trained.
    #[error(transparent)]
    Model(#[from] schwann_checkpoint::Error),
    /// A text cannot be tokenized, or an image cannot be decoded.
    #[error(transparent)]
    Data(#[from] schwann_data::Error),
    /// Communication with another rank failed.
    #[error(transparent)]
    Ranks(#[from] schwann_comm::Error),
    /// A setting is out of range, or means nothing for the model.
    #[error("{0}")]
    InvalidOption(String),
    /// An example, a setting or the output folder does not suit the run.
    #[error("{0}")]
    Unsuitable(String),
    /// A file of the output folder cannot be written.
    #[error("cannot write `{}`: {error}", path.display())]
    Write {
        /// The file.
        path: PathBuf,
        /// The operating system's error.
        error: io::Error,
    },
}

// Not `#[from]`, which would make these sources, and repeat their text in a chain of causes.
impl From<TypeError> for Error {
    fn from(error: TypeError) -> Self {
        Self::Invalid(error)
    }
}

impl From<RunError> for Error {
    fn from(error: RunError) -> Self {
        Self::Run(error)
    }
}

/// Returns [`Error::Unsuitable`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::Error::Unsuitable(format!($($message)*)));
        }
    };
}
pub(crate) use ensure;

impl From<EvalError> for Error {
    fn from(error: EvalError) -> Self {
        Self::Run(error.into())
    }
}
