//! The errors of training.

use std::io;
use std::path::PathBuf;

use crate::error::Cause;
use crate::{Error, ErrorKind};

#[derive(Debug, thiserror::Error)]
pub(crate) enum TrainError {
    #[error(transparent)]
    Training(schwann_train::Error),
    #[error("stopped at update {update}, before any checkpoint: {error}")]
    StoppedUnsaved {
        update: usize,
        error: schwann_train::Error,
    },
    #[error("stopped at update {update}; `{}` keeps the checkpoint of update {saved}: {error}", folder.display())]
    Stopped {
        update: usize,
        folder: PathBuf,
        saved: usize,
        error: schwann_train::Error,
    },
    #[error("training was cancelled after update {0}")]
    Cancelled(usize),
    #[error("cannot write the log for TensorBoard to `{}`: {error}", folder.display())]
    Log { folder: PathBuf, error: io::Error },
    #[error("this is not a language model")]
    NotLanguage,
    #[error(
        "a GPU does not train in `{0}`; choose the auto-cast type `auto`, `fp16`, `bf16`, `tf32` or \
         `fp8_e4m3`"
    )]
    FormatOnGpu(&'static str),
    #[error("there is no such objective")]
    NoSuchObjective,
    #[error("a step needs a batch, and an update the settings of each parameter group")]
    IncompleteStep,
    #[error("input {0} of a batch is no tensor; a step takes only tensors")]
    NoTensor(usize),
    #[error("`{name}` and `{other}` overlap in memory; make them one tensor, or clone one")]
    Overlap { name: String, other: String },
}

impl TrainError {
    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::Training(error)
            | Self::StoppedUnsaved { error, .. }
            | Self::Stopped { error, .. } => kind_of(error),
            Self::Cancelled(_) => ErrorKind::Cancelled,
            Self::Log { .. } => ErrorKind::System,
            Self::FormatOnGpu(_) => ErrorKind::Option,
            Self::NotLanguage => ErrorKind::Model,
            Self::NoSuchObjective
            | Self::IncompleteStep
            | Self::NoTensor(_)
            | Self::Overlap { .. } => ErrorKind::Input,
        }
    }
}

fn kind_of(error: &schwann_train::Error) -> ErrorKind {
    use schwann_train::Error::*;
    match error {
        InvalidOption(_) | Indivisible { .. } | NeedsRanks(_) => ErrorKind::Option,
        NoLoss(_) | NothingToTrain | NoGradient(_) | TooNarrow | Invalid(_) | Resharded(_)
        | Model(_) => ErrorKind::Model,
        VariableSize(_) | Run(_) | Data(_) | Unsuitable(_) => ErrorKind::Input,
        NotFinite(_) => ErrorKind::NotANumber,
        Ranks(_) | Write { .. } => ErrorKind::System,
    }
}

impl From<TrainError> for Error {
    fn from(error: TrainError) -> Self {
        Cause::of_kind(error.kind(), error).into()
    }
}

/// Wraps an error of the training crate, which the public interface must not name in a `From`.
pub(super) fn failed(error: impl Into<schwann_train::Error>) -> Error {
    TrainError::Training(error.into()).into()
}

pub(super) fn invalid_option(message: impl Into<String>) -> Error {
    failed(schwann_train::Error::InvalidOption(message.into()))
}
