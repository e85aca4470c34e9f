//! Turns a checkpoint, a Hugging Face folder or a GGUF file, into a graph.
//!
//! An [encoder](import_encoder) of texts or images has the inputs and outputs that transformers
//! gives it, and a [`usage::TaskConfig`] says how to get from a text or a photo to an answer.
//!
//! A [language model](import) has a paged cache. One run of its graph reads `T` tokens of `S`
//! sequences, which follow one another along one axis. Its inputs are:
//!
//! | Input | Type | Meaning |
//! |---|---|---|
//! | `tokens`, `positions` | `int64[T]` | Each token, and its place in its sequence. |
//! | `slots` | `int64[T]` | Where its key and value go: `page * PAGE + offset`. |
//! | `page_table` | `int64[S, W]` | The pages of each sequence. |
//! | `query_offsets` | `int64[S + 1]` | The running sum of the sequences' new tokens. |
//! | `key_offsets` | `int64[S + 1]` | The running sum of their whole lengths. |
//! | `wanted` | `int64[R]` | The tokens to give logits for. |
//! | `pages` | `bool[0, P]` | Only gives the number of pages. |
//! | `cache.L.keys`, `cache.L.values` | `[heads, P * PAGE, head size]` | The state of layer `L`. |
//!
//! An encoder-decoder also takes `source_tokens`, `source_positions`, `source_slots` and
//! `source_offsets` for the whole sources that are new in this run, and `memory_table` and
//! `memory_offsets` for the pages that hold every source.
//!
//! The outputs are `logits`, `float32[R, vocabulary]`, and then the state.
#![forbid(unsafe_code)]

mod blocks;
mod card;
mod check;
mod config;
mod encoders;
mod error;
mod families;
mod file;
mod folder;
mod generation;
mod gguf;
pub mod json;
mod sources;
mod tensors;
mod tokenizer;
pub mod training;
pub mod usage;

use std::path::Path;

use schwann_ir::{DType, Module};

pub use card::{ControlTokens, ModelConfig};
pub use check::{check_encoder, check_language_model};
pub use encoders::{import_encoder, is_encoder};
pub use error::Error;
pub use folder::outline;
pub use generation::{EarlyStopping, GenerationConfig};
pub use sources::{SETTINGS, sources};

/// The tokens in a page of the cache. Stored graphs have it built in, like the names of their
/// inputs.
pub const PAGE: usize = 16;

/// Whether `path` is a folder with a `config.json` or an adapter, or a file that starts as GGUF
/// does or ends in `.gguf`.
pub fn is_checkpoint(path: &Path) -> bool {
    [folder::CONFIG, folder::ADAPTER]
        .iter()
        .any(|name| path.join(name).is_file())
        || (path.is_file() && gguf::is_gguf(path))
}

/// The graph and the weights of the language model at `path`. Its files are mapped, so nobody may
/// write to them while the weights are in use.
///
/// `cache` is the element type of the cache. By default it is `bfloat16` if the checkpoint is
/// quantized, else `float32`.
pub fn import(path: &Path, cache: Option<DType>) -> Result<(Module, ModelConfig), Error> {
    if let Some(dtype) = cache.filter(|dtype| !matches!(dtype, DType::F32 | DType::BF16)) {
        return Err(Error::CacheType(dtype));
    }
    if path.is_dir() {
        folder::import(path, cache)
    } else {
        gguf::import(path, cache)
    }
}
