//! GGUF files, as llama.cpp writes them.

mod quantization;
mod reader;
mod tokenizer;

use std::path::Path;

pub use quantization::{Quantization, Unpacked};

use crate::{Config, Error, GenerationConfig, ModelConfig, Result, Tensors, file};

/// The key in the metadata that names the architecture.
pub const ARCHITECTURE: &str = "general.architecture";

/// Each part of a tensor's name in transformers, and what GGUF has in its place.
const NAMES: [(&str, &str); 15] = [
    ("model.embed_tokens", "token_embd"),
    ("model.layers", "blk"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub(crate) fn is_gguf(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
        || file::map(path).is_ok_and(|bytes| bytes.starts_with(reader::MAGIC))
}

/// The metadata and the mapped tensors of a GGUF file. If the model is split over numbered files,
/// `path` must be the first, which has the metadata.
pub fn read(path: &Path) -> Result<(Config, Tensors)> {
    let (metadata, mut stored) = reader::read(path)?;
    let count = metadata.or("split.count", 1_i64)?;
    let suffix = |part: i64| format!("-{part:05}-of-{count:05}.gguf");
    for part in 2..=count {
        let stem = path
            .file_name()
            .and_then(|name| name.to_str()?.strip_suffix(&suffix(1)));
        let Some(stem) = stem else {
            let problem = format!(
                "it is one of {count} parts; give the first, with a name that ends in `{}`",
                suffix(1)
            );
            return Err(Error::unsupported(path, problem));
        };
        let (_, more) = reader::read(&path.with_file_name(format!("{stem}{}", suffix(part))))?;
        stored.extend(more);
    }
    let tensors = Tensors {
        path: path.into(),
        stored,
        stored_name,
    };
    Ok((metadata, tensors))
}

/// Adds the sampling defaults, the end tokens, the tokenizer and the chat templates of a GGUF
/// file's `metadata` to `model`, which has its sizes already.
pub fn fill_model_config(metadata: &Config, model: &mut ModelConfig) -> Result<()> {
    model.architecture = metadata.required::<&str>(ARCHITECTURE)?.into();
    model.generation = GenerationConfig::read_gguf(&metadata.section("general.sampling"))?;
    tokenizer::fill_model_config(metadata, model)
}

fn stored_name(_: &Tensors, name: &str) -> String {
    let mut name = name.to_owned();
    for (part, replacement) in NAMES {
        name = name.replace(part, replacement);
    }
    name
}
