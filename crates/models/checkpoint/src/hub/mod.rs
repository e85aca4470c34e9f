//! Turns the name of a model into a local path, downloading from the Hugging Face hub if the name
//! is a hub id.
//!
//! - A local path wins, and a name that looks like a mistyped path is never sent anywhere.
//! - A model is whole or refused. Its files come from one commit, and one that was never downloaded
//!   is not taken to be absent.
//! - Files go into the cache that `huggingface_hub` uses, and appear there whole or not at all.
//! - If the hub cannot be reached or refuses, a whole cached model serves.
//!
//! The `hf-hub` crate (1.0) is not used: it does not resume a download, check its status, size or
//! checksum, fall back to the cache on 401, 403 or 429, or follow an absolute redirect for
//! metadata. It takes any 404 for a missing file, and cannot be told to do without Xet.

mod cache;
mod checkpoint;
mod client;
mod companions;
mod download;
mod error;
mod model;
mod revision;
mod settings;
mod snapshot;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

pub use error::Error;
use error::{Failure, Problem};
use model::Query;

use crate::model_name::{HubId, stem};

/// What a repository is used for. It decides which files are taken if none is named.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wanted {
    /// A model to run: the checkpoint of a language model, otherwise the ONNX model, or else the
    /// checkpoint.
    Any,
    /// The checkpoint, to generate text with.
    Language,
    /// The checkpoint, to train.
    Trainable,
    /// The folder of its tokenizer or image preprocessor, without the weights.
    Preprocessor,
    /// Its `config.json` alone.
    Config,
}

/// What sort of model a checkpoint holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A model that generates text.
    Language,
    /// A model that takes a whole text or image.
    Encoder,
}

/// What the hub client asks of the code that will import a model.
pub struct Importer {
    /// Given a folder with a `config.json` but perhaps no weights yet, says what it holds or why
    /// that is refused.
    pub check: fn(&Path, Wanted) -> Result<Kind, String>,
    /// The companion files that the model file at a path refers to, relative to its folder, such as
    /// ONNX's external data. A file that cannot be parsed has none.
    pub external_files: fn(&Path) -> Vec<String>,
}

/// Returns true once the caller wants to stop.
pub type Cancelled<'a> = &'a dyn Fn() -> bool;

/// A model on this machine.
#[derive(Debug)]
pub struct Resolved {
    /// Its file or folder. A path that was given as one is passed through, whether or not it
    /// exists.
    pub path: PathBuf,
    /// A file name for it without an extension: that of the file, or of the repository if no file
    /// was named.
    pub stem: PathBuf,
}

/// Finds `model`, a path or `org/name[@revision][:path/in/repo]`.
pub fn resolve(
    model: &Path,
    wanted: Wanted,
    importer: &Importer,
    cancelled: Cancelled,
) -> Result<Resolved, Error> {
    // The error for a missing file would quote it, with any password.
    if let Some(url) = model
        .to_str()
        .filter(|name| name.contains("://") && !model.exists())
    {
        return Err(Box::new(Failure::Url(schwann_http::redact(url))).into());
    }
    let Some(id) = HubId::recognize(model) else {
        return Ok(Resolved {
            path: model.into(),
            stem: stem(model),
        });
    };
    let path = revision::fetch(
        &Query {
            id: &id,
            wanted,
            importer,
        },
        cancelled,
    )
    .map_err(|problem| {
        Box::new(Failure::Fetch {
            model: model.into(),
            problem,
        })
    })?;
    Ok(Resolved {
        stem: if path.is_file() && id.file.is_some() {
            stem(&path)
        } else {
            id.name.into()
        },
        path,
    })
}

fn sleep(duration: Duration, cancelled: Cancelled) -> Result<(), Problem> {
    const SLICE: Duration = Duration::from_millis(50);
    let start = Instant::now();
    while !cancelled() {
        let Some(left) = duration.checked_sub(start.elapsed()) else {
            return Ok(());
        };
        thread::sleep(left.min(SLICE));
    }
    Err(Problem::Cancelled)
}

fn warn(message: &str) {
    _ = writeln!(io::stderr(), "warning: {message}");
}
