//! Errors. None holds a password, a token or a signed address.

use std::io;
use std::path::PathBuf;

use crate::hub::Wanted;

/// Why a name gave no model.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] pub(crate) Box<Failure>);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error(
        "`{0}` is a URL; give the model's hub id, as in `org/name`, or download it and give its path"
    )]
    Url(String),
    #[error("`{}` is not a local file, and fetching it from the Hugging Face hub failed: {problem}", model.display())]
    Fetch { model: PathBuf, problem: Problem },
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("cannot reach {endpoint}: {reason}")]
    Unreachable { endpoint: String, reason: String },
    #[error(
        "access was refused (HTTP {0}); check the name, and set HF_TOKEN if the repository is private or gated"
    )]
    Refused(u16),
    #[error("the server's answer has {0}; check HF_ENDPOINT")]
    Unexpected(&'static str),
    #[error(
        "HF_ENDPOINT cannot be `{0}`; give an https:// or http:// address, with any password percent-encoded"
    )]
    Endpoint(String),
    #[error("the repository has no revision `{0}`")]
    NoRevision(String),
    #[error(
        "found no `{file}` at revision `{revision}`; check the repository, the revision and the file"
    )]
    NoFile { file: String, revision: String },
    #[error(
        "found no `{}` at revision `{revision}`; check the repository, or name the file as in `{repository}:{}`",
        wanted.files().join("` or `"), wanted.example()
    )]
    NoUsualFile {
        repository: String,
        revision: String,
        wanted: Wanted,
    },
    #[error(
        "the server answers 404 for `{0}`, but does not confirm that there is no such file; try again"
    )]
    Withheld(String),
    #[error("the download of `{file}` broke off or is damaged ({reason}); try again")]
    Damaged { file: String, reason: String },
    #[error("the cache has no `{0}`")]
    NotCached(String),
    #[error("the cache does not tell whether the model has `{file}`")]
    Undecided { file: String, folder: PathBuf },
    #[error("{miss} and {variable} is set; run this once online{}", miss.other_remedy())]
    Offline {
        miss: Box<Problem>,
        variable: &'static str,
    },
    #[error("{problem}; and {miss}{}", miss.other_remedy())]
    NoFallback {
        problem: Box<Problem>,
        miss: Box<Problem>,
    },
    #[error("{0}")]
    Unsupported(String),
    #[error(
        "it holds an adapter (`adapter_config.json`), which is not supported; merge it into its base model"
    )]
    Adapter,
    #[error("the model keeps data at `{0}`, but a location must be relative and free of `..`")]
    Escapes(String),
    #[error("cannot write to the cache `{}`: {error}; HF_HUB_CACHE chooses another folder", folder.display())]
    Cache { folder: PathBuf, error: io::Error },
    #[error("there is no home folder to keep the cache in; set HF_HOME")]
    NoHome,
    #[error("the download was cancelled")]
    Cancelled,
}

impl Problem {
    /// Whether the cache lacks a part of the model, or the knowledge that there is no such part.
    pub fn is_cache_miss(&self) -> bool {
        matches!(self, Self::NotCached(_) | Self::Undecided { .. })
    }

    /// Whether it lies with the server, the network or the disk, and says nothing of the model.
    pub fn is_outage(&self) -> bool {
        matches!(
            self,
            Self::Unreachable { .. }
                | Self::Refused(_)
                | Self::Unexpected(_)
                | Self::Withheld(_)
                | Self::Damaged { .. }
                | Self::Cache { .. }
        )
    }

    fn other_remedy(&self) -> String {
        match self {
            Self::Undecided { folder, .. } => {
                format!(
                    "; to use the cached files as they are, give the path `{}`",
                    folder.display()
                )
            }
            _ => String::new(),
        }
    }
}
