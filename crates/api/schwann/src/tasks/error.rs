//! What can go wrong between an input and its prediction.

use super::Task;
use crate::error::Cause;
use crate::{Error, ErrorKind};

#[derive(Debug, thiserror::Error)]
pub(crate) enum TaskError {
    #[error("this model takes only arrays: {0}")]
    OnlyArrays(String),
    #[error("this model cannot {}; it can {}", wanted.verb(), verbs(able))]
    Unable { wanted: Task, able: Vec<Task> },
    #[error(
        "the model's preprocessor makes images of {}x{} pixels, which its input {shape} does not take",
        size[1],
        size[0]
    )]
    ImageSize { size: [usize; 2], shape: String },

    #[error("the model reads {expected}, not {found}")]
    WrongModality {
        expected: &'static str,
        found: &'static str,
    },
    #[error("a reranker scores a pair of a query and a document, not one text")]
    NoPair,
    #[error("the input was prepared by another model; give the text or the image itself")]
    PreparedByOther,
    #[error(
        "the text has {found} tokens, but the model was compiled for at most {most}; set the max length to that"
    )]
    BeyondLimit { found: usize, most: usize },
    #[error(transparent)]
    Preprocess(#[from] schwann_data::Error),
    #[error("input {index} cannot be used: {error}")]
    AtIndex { index: usize, error: Error },
}

impl TaskError {
    pub(crate) fn kind(&self) -> ErrorKind {
        use TaskError::*;
        match self {
            OnlyArrays(_)
            | Unable { .. }
            | ImageSize { .. }
            | Preprocess(schwann_data::Error::Tokenizer(_)) => ErrorKind::Model,
            Preprocess(schwann_data::Error::NoRoom { .. }) => ErrorKind::Option,
            WrongModality { .. }
            | NoPair
            | PreparedByOther
            | BeyondLimit { .. }
            | Preprocess(_) => ErrorKind::Input,
            AtIndex { error, .. } => error.kind(),
        }
    }
}

impl From<TaskError> for Error {
    fn from(error: TaskError) -> Self {
        Cause::of_kind(error.kind(), error).into()
    }
}

fn verbs(tasks: &[Task]) -> String {
    let verbs: Vec<_> = tasks.iter().map(|task| task.verb()).collect();
    verbs.join(" and ")
}
