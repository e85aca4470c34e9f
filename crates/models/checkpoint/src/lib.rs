//! Reads checkpoints: Hugging Face folders (`config.json`, safetensors, tokenizer and generation
//! config) and GGUF files. It builds no graph; `schwann-architectures` does that.
//!
//! With the feature `hub`, it also downloads checkpoints from the Hugging Face hub.
#![forbid(unsafe_code)]

mod config;
pub mod encoder_config;
mod error;
pub mod file;
pub mod file_names;
pub mod folder;
mod generation;
pub mod gguf;
pub mod graph_inputs;
#[cfg(feature = "hub")]
pub mod hub;
pub mod json;
mod model_config;
mod model_files;
pub mod model_name;
mod sources;
mod tensor_file;
mod tensors;
pub mod tokenizer;

use std::path::Path;

pub use config::{Config, Field};
pub use error::{Error, Result};
pub use generation::{EarlyStopping, GenerationConfig};
pub use graph_inputs::PAGE_SIZE;
pub use model_config::{ControlTokens, ModelConfig};
pub use model_files::ModelFiles;
pub use sources::sources;
pub use tensor_file::{read_tensors, write_tensors};
pub use tensors::{Encoding, StoredTensor, Tensors};

/// Whether `path` is a folder with a `config.json` or an adapter, or a file that has GGUF's magic
/// number or extension.
pub fn is_checkpoint(path: &Path) -> bool {
    path.join(file_names::CONFIG).is_file()
        || path.join(file_names::ADAPTER_CONFIG).is_file()
        || (path.is_file() && gguf::is_gguf(path))
}
