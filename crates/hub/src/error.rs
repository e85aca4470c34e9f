//! Errors.

use std::io;
use std::path::{Path, PathBuf};

use crate::Wanted;

/// Why a hub id gave no file.
#[derive(Debug, thiserror::Error)]
#[error("`{}` is not a local file, and fetching it from the Hugging Face hub failed: {problem}", model.display())]
pub struct Error {
    model: PathBuf,
    problem: Problem,
}

impl Error {
    pub(crate) fn new(model: &Path, problem: Problem) -> Self {
        Self { model: model.into(), problem }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("cannot reach {endpoint}: {reason}")]
    Unreachable { endpoint: String, reason: String },
    #[error("the cache has no `{0}` and HF_HUB_OFFLINE is set")]
    Offline(String),
    #[error("access was refused (HTTP {0}); check the name, and set HF_TOKEN if the repository is private or gated")]
    Refused(u16),
    #[error("found no `{file}` at revision `{revision}`; check the repository, the revision and the file")]
    NoFile { file: String, revision: String },
    #[error(
        "found no `{}` at revision `{revision}`; check the repository, or name the file as in \
         `{repository}:{}`",
        wanted.files().join("` or `"), wanted.example()
    )]
    NoUsualFile { repository: String, revision: String, wanted: Wanted },
    #[error("the server's answer has {0}; check HF_ENDPOINT")]
    Unexpected(String),
    #[error("the download of `{file}` broke off or is damaged ({reason}); try again")]
    Damaged { file: String, reason: String },
    #[error("the model keeps data at `{0}`, but a location must be relative and free of `..`")]
    Escapes(String),
    #[error("cannot write to the cache `{}`: {error}; HF_HUB_CACHE chooses another folder", folder.display())]
    Cache { folder: PathBuf, error: io::Error },
    #[error("there is no home folder to keep the cache in; set HF_HOME")]
    NoHome,
    #[error("the download was cancelled")]
    Cancelled,
}
