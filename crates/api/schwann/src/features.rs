//! Refuses the models and the options that need a Cargo feature which this build lacks.

use std::path::Path;

use crate::analyze::ModelFormat;
use crate::error::Cause;
use crate::{ErrorKind, Options};

/// The message for `request`, which needs `feature`.
pub(crate) fn lacking(feature: &str, request: &str) -> String {
    format!("{request} needs the Cargo feature `{feature}`, which this build of schwann lacks")
}

/// Fails if this build has no importer for the model at `path`.
pub(crate) fn check_model(path: &Path) -> Result<(), Cause> {
    if cfg!(all(feature = "frameworks", feature = "llm")) {
        return Ok(());
    }
    let name = path.display();
    let message = match ModelFormat::of(path) {
        ModelFormat::StableHlo if !cfg!(feature = "frameworks") => {
            lacking("frameworks", &format!("the StableHLO file `{name}`"))
        }
        #[cfg(feature = "tasks")]
        ModelFormat::Checkpoint if schwann_architectures::is_encoder(path) => return Ok(()),
        ModelFormat::Checkpoint if !cfg!(feature = "tasks") && path.is_dir() => {
            lacking("llm", &format!("the checkpoint `{name}`"))
                + "; for an encoder, `tasks` is enough"
        }
        ModelFormat::Checkpoint if !cfg!(feature = "llm") => {
            lacking("llm", &format!("the checkpoint `{name}`"))
        }
        _ => return Ok(()),
    };
    Err(Cause::model(message))
}

/// Fails if an option was given that only a feature which is off would follow.
pub(crate) fn check_options(options: &Options) -> Result<(), Cause> {
    let sets_kv_cache = options.cache_tokens.is_some() || options.prefix_cache.is_some();
    let message = if sets_kv_cache && !cfg!(feature = "llm") {
        lacking("llm", "setting `cache_tokens` or `prefix_cache`")
    } else if options.draft.is_some() && !cfg!(feature = "llm") {
        lacking("llm", "setting `draft`")
    } else if !options.task_overrides.is_empty() && !cfg!(feature = "tasks") {
        lacking(
            "tasks",
            "setting `pooling`, `normalize`, `max_length` or `prefix`",
        )
    } else {
        return Ok(());
    };
    Err(Cause::of_kind(ErrorKind::Option, message))
}
