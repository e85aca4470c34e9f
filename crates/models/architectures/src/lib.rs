//! Model architectures: builds the graph of a checkpoint that `schwann-checkpoint` has read.
//!
//! - A [language model](import) becomes a step graph with a paged KV cache, whose inputs
//!   [`schwann_checkpoint::graph_inputs`] describes. Each family is a file in `decoders`.
//! - An [encoder](import_encoder) of texts or images has the inputs and outputs that transformers
//!   gives it. Each family is a file in `encoders`.
//! - A [`training::TrainableModel`] is either kind, with variables for weights and no cache.
//!
//! All are put together from `blocks`: linear layers, norms, RoPE and attention.
#![forbid(unsafe_code)]

mod blocks;
mod check;
mod decoders;
mod encoders;
mod gguf;
pub mod training;

use std::path::Path;

pub use check::{check_encoder, check_language_model};
pub use encoders::{import_encoder, is_encoder};
use schwann_checkpoint::{Config, Error, ModelConfig, Result, Tensors, folder};
use schwann_ir::{DType, Graph, Module};

use crate::blocks::{Network, Purpose};

/// The graph, the weights and the config of the language model at `path`, a Hugging Face folder or
/// a GGUF file. Its files are mapped, so nobody may write to them while the weights are in use.
///
/// `cache_dtype` is the element type of the KV cache. By default it is `bfloat16` if the checkpoint
/// is quantized, else `float32`.
pub fn import(path: &Path, cache_dtype: Option<DType>) -> Result<(Module, ModelConfig)> {
    if let Some(dtype) = cache_dtype.filter(|dtype| !matches!(dtype, DType::F32 | DType::BF16)) {
        return Err(Error::CacheType(dtype));
    }
    if !path.is_dir() {
        return gguf::import(path, cache_dtype);
    }
    let config = folder::read_config(path)?;
    let family = decoders::find(&config)?;
    let tensors = folder::read_weights(path)?;
    let network = Network::new(&tensors, cache_dtype);
    let mut model = family.build(&config, &network)?;
    folder::fill_model_config(path, &config, &mut model)?;
    Ok((network.finish()?, model))
}

/// The graph of the language model whose `config.json` is at `path`, without its weights.
/// `cache_dtype` is the element type of the KV cache, by default `float32`.
pub fn outline(path: &Path, cache_dtype: Option<DType>) -> Result<(Graph, ModelConfig)> {
    const DTYPES: [(&str, DType); 3] = [
        ("float32", DType::F32),
        ("float16", DType::F16),
        ("bfloat16", DType::BF16),
    ];
    let config = Config::read(path)?;
    let dtype = config.choice(config.either("dtype", "torch_dtype"), "float32", &DTYPES)?;
    let family = decoders::find(&config)?;
    let tensors = Tensors::none(path);
    let mut network = Network::new(&tensors, cache_dtype);
    network.purpose = Purpose::Outline(dtype);
    let model = family.build(&config, &network)?;
    Ok((network.finish()?.graph, model))
}
