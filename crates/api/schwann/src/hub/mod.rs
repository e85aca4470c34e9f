//! Models from the Hugging Face hub, named `org/name[@revision][:path/in/repo]`.
//!
//! [`compile`](crate::compile) and [`LLM::open`](crate::LLM::open) take such an id by themselves.
//! Call [`resolve`] to learn where the files are, or [`resolve_cancellable`] to be able to stop a
//! download. A download draws its progress on stderr if that is a terminal.
//!
//! Without the Cargo feature `hub`, only local paths are resolved.

#[cfg_attr(not(feature = "hub"), path = "no_download.rs")]
mod download;

use std::path::{Path, PathBuf};

use crate::Error;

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
    download::resolve(model.as_ref(), purpose, is_cancelled)
}
