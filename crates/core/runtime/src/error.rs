//! Why a run fails.

use schwann_ir::{EvalError, Name};

/// Why a plan could not be loaded or run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RunError {
    /// The graph has no result for these inputs, wherever it runs.
    #[error(transparent)]
    Eval(#[from] EvalError),
    /// Another rank has failed, left or not answered.
    #[error("{0}")]
    Ranks(String),
    /// The device has failed, or has too little of something.
    #[error("{0}")]
    Device(String),
    /// The run's deadline has passed, or its caller has left.
    #[error("it was stopped")]
    Cancelled,
    /// A step gave NaN, in a run that checks for NaN.
    #[error("the first step to give NaN is `{kernel}`, which computes `{}`", origins.join("`, `"))]
    NotANumber {
        /// The step's kernel.
        kernel: String,
        /// The nodes of the source model that the step computes.
        origins: Vec<Name>,
    },
}

impl RunError {
    /// Attributes the error to a node of the source model, if it is the fault of one.
    #[must_use]
    pub fn at(self, origin: &Name) -> Self {
        match self {
            Self::Eval(error) => Self::Eval(error.at(origin)),
            other => other,
        }
    }

    /// For a step that gave NaN.
    pub(crate) fn nan_in(step: &schwann_plan::Step) -> Self {
        Self::NotANumber {
            kernel: step.compute.name(),
            origins: step.origins.clone(),
        }
    }

    /// For a buffer whose memory has the wrong size.
    pub fn wrong_size() -> Self {
        EvalError::WrongValue("a weight or some state does not have the size of its type".into())
            .into()
    }
}
