//! The errors of reading a checkpoint and of building its graph.

use std::path::{Path, PathBuf};

use schwann_ir::{DType, TypeError};

/// Why a checkpoint could not be imported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file cannot be opened.
    #[error("cannot read `{}`: {error}", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        error: std::io::Error,
    },
    /// A file does not have its format.
    #[error("`{}` is damaged: {problem}; download it again", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// The files are intact, but in a form that is not supported.
    #[error("cannot use `{}`: {problem}", path.display())]
    Unsupported {
        /// The file or folder.
        path: PathBuf,
        /// What it is, and what to do.
        problem: String,
    },
    /// A config field is missing, invalid or not supported.
    #[error("`{field}` in `{}` {problem}", path.display())]
    Field {
        /// The file that holds the field.
        path: PathBuf,
        /// The name of the field.
        field: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A `tokenizer.json` is JSON, but not laid out as the `tokenizers` library does.
    #[error("the model's tokenizer cannot be used: `{}` has {problem}; save it again with transformers", path.display())]
    Tokenizer {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A weight is missing, or does not match the config.
    #[error("weight `{name}` of `{}` {problem}", path.display())]
    Weight {
        /// The checkpoint.
        path: PathBuf,
        /// The weight.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The KV cache was asked to have a type that attention cannot read.
    #[error("the cache cannot hold {0}; use float32 or bfloat16")]
    CacheType(DType),
    /// The sizes in the config are beyond the limits of a graph.
    #[error("the checkpoint's settings make no valid graph: {0}")]
    Graph(#[from] TypeError),
}

impl Error {
    pub(crate) fn damaged(path: &Path, problem: impl ToString) -> Self {
        Self::Damaged {
            path: path.into(),
            problem: problem.to_string(),
        }
    }

    /// An [`Error::Unsupported`] for `path`.
    pub fn unsupported(path: &Path, problem: impl ToString) -> Self {
        Self::Unsupported {
            path: path.into(),
            problem: problem.to_string(),
        }
    }
}

/// The result of reading a checkpoint or building its graph.
pub type Result<T, E = Error> = std::result::Result<T, E>;
