//! What can go wrong between an input and its answer.

use super::Task;
use crate::error::Cause;
use crate::{Error, ErrorKind};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("this model takes only arrays: {0}")]
    OnlyArrays(String),
    #[error("this model cannot {}; it can {}", wanted.verb(), able.iter().map(|task| task.verb()).collect::<Vec<_>>().join(" and "))]
    Unable { wanted: Task, able: Vec<Task> },
    #[error("`{option}` has no effect on this model, {because}; leave it out")]
    NoEffect {
        option: &'static str,
        because: String,
    },
    #[error(
        "texts cannot have {length} tokens, since the model has room for {longest}; choose a lower max length"
    )]
    BeyondModel { length: usize, longest: usize },
    #[error("the model's preprocessor makes images of {}x{} pixels, which its input {shape} does not take", size[1], size[0])]
    ImageSize { size: [usize; 2], shape: String },

    #[error("the model reads {expected}, not {found}")]
    WrongMedium {
        expected: &'static str,
        found: &'static str,
    },
    #[error("a reranker scores a pair of a query and a document, not one text")]
    NoPair,
    #[error("the input was prepared by another model; give the text or the image itself")]
    Foreign,
    #[error(
        "the text has {found} tokens, but the model was compiled for at most {most}; set the max length to that"
    )]
    BeyondLimit { found: usize, most: usize },
    #[error(transparent)]
    Prepare(schwann_data::Error),
    #[error("input {index} cannot be used: {error}")]
    At { index: usize, error: Error },
}

impl Problem {
    pub(crate) fn kind(&self) -> ErrorKind {
        use Problem::*;
        match self {
            OnlyArrays(_)
            | Unable { .. }
            | ImageSize { .. }
            | Prepare(schwann_data::Error::Tokenizer(_)) => ErrorKind::Model,
            NoEffect { .. } | BeyondModel { .. } | Prepare(schwann_data::Error::NoRoom { .. }) => {
                ErrorKind::Option
            }
            WrongMedium { .. } | NoPair | Foreign | BeyondLimit { .. } | Prepare(_) => {
                ErrorKind::Input
            }
            At { error, .. } => error.kind(),
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Cause::Task(problem).into()
    }
}
