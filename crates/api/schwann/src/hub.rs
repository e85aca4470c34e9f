//! Models from the Hugging Face hub, named `org/name[@revision][:path/in/repo]`.
//!
//! [`compile`](crate::compile) and [`LLM::open`](crate::LLM::open) take such an id by themselves.
//! Call [`resolve`] to learn where the files are, or [`resolve_cancellable`] to be able to stop a
//! download. A download draws its progress on stderr if that is a terminal.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use schwann_checkpoint::hub::{self, Importer, Kind, Wanted};

use crate::Error;
use crate::error::Cause;

/// What a repository is needed for. This decides which files are fetched if the id names none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// The checkpoint of a language model; of any other, the ONNX file, or else the checkpoint.
    Inference,
    /// The checkpoint of a language model.
    Generation,
    /// A checkpoint that can be fine-tuned.
    Training,
    /// The folder of the tokenizer or the image preprocessor, without the weights.
    Preprocessor,
    /// `config.json` alone.
    Config,
}

/// Where a model is on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resolved {
    /// The model's file or folder. A local path is passed through, whether or not it exists.
    pub path: PathBuf,
    /// A name for the model without an extension: its file's, or the repository's if the id names
    /// no file.
    pub stem: PathBuf,
}

/// Finds `model`, which is a local path or a hub id, and downloads what the hub's cache lacks.
pub fn resolve(model: impl AsRef<Path>, purpose: Purpose) -> Result<Resolved, Error> {
    resolve_cancellable(model, purpose, || false)
}

/// Finds `model` as [`resolve`] does, and calls `is_cancelled` while it downloads or waits. Once
/// that returns true, it fails with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled).
pub fn resolve_cancellable(
    model: impl AsRef<Path>,
    purpose: Purpose,
    is_cancelled: impl Fn() -> bool,
) -> Result<Resolved, Error> {
    let wanted = match purpose {
        Purpose::Inference => Wanted::Any,
        Purpose::Generation => Wanted::Language,
        Purpose::Training => Wanted::Trainable,
        Purpose::Preprocessor => Wanted::Preprocessor,
        Purpose::Config => Wanted::Config,
    };
    let was_cancelled = Cell::new(false);
    let poll = || {
        was_cancelled.set(was_cancelled.get() || is_cancelled());
        was_cancelled.get()
    };
    match hub::resolve(model.as_ref(), wanted, &IMPORTER, &poll) {
        Ok(hub::Resolved { path, stem }) => Ok(Resolved { path, stem }),
        Err(error) if was_cancelled.get() => Err(Cause::DownloadCancelled(error).into()),
        Err(error) => Err(Cause::Hub(error).into()),
    }
}

/// Tells the hub's client what the importers of checkpoints need.
const IMPORTER: Importer = Importer {
    check,
    external_files: |model| Vec::from_iter(schwann_onnx::external_files(model).unwrap_or_default()),
};

/// Refuses an unsupported checkpoint by its `config.json`, before any weights are downloaded.
fn check(folder: &Path, wanted: Wanted) -> Result<Kind, String> {
    let is_encoder = wanted != Wanted::Language && schwann_architectures::is_encoder(folder);
    let outcome = match wanted {
        Wanted::Preprocessor | Wanted::Config => Ok(()),
        _ if is_encoder => {
            schwann_architectures::check_encoder(folder, wanted != Wanted::Trainable)
        }
        _ => schwann_architectures::check_language_model(folder),
    };
    outcome.map_err(|error| error.to_string())?;
    Ok(if is_encoder {
        Kind::Encoder
    } else {
        Kind::Language
    })
}
