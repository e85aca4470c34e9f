//! GGUF files of the Llama and Qwen families.

mod quantization;
mod reader;
mod settings;
mod tokenizer;

use std::collections::BTreeMap;
use std::path::Path;

pub use quantization::Quantization;
use schwann_ir::{DType, Module};

use crate::blocks::Network;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::tensors::{Stored, Tensors};
use crate::{GenerationConfig, ModelConfig, file};

/// The parts of transformers' names, and what stands for each here.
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

pub fn is_gguf(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
        || file::map(path).is_ok_and(|bytes| bytes.starts_with(reader::MAGIC))
}

pub fn import(path: &Path, cache: Option<DType>) -> Result<(Module, ModelConfig)> {
    let (metadata, stored) = read_parts(path)?;
    let mut tensors = Tensors {
        path: path.into(),
        stored,
        stored_name,
    };
    let model = settings::read(&metadata, &mut tensors)?;
    let network = Network::new(&tensors, cache);
    let mut card = model.build(&network)?;
    let module = network.finish()?;

    // Here the tensors, not the settings, say which optional parts a model has.
    if let Some(name) = tensors
        .stored
        .keys()
        .find(|name| !module.weights.contains_key(name.as_str()))
    {
        return Err(tensors.error(
            name,
            "has no place in this architecture; such a model is not supported",
        ));
    }
    card.architecture = metadata.required::<&str>(settings::ARCHITECTURE)?.into();
    card.generation = GenerationConfig::read_gguf(&metadata.section("general.sampling"))?;
    tokenizer::describe(&metadata, &mut card)?;
    Ok((module, card))
}

/// A large model may be split over numbered files. The first has the metadata.
fn read_parts(path: &Path) -> Result<(Config, BTreeMap<String, Stored>)> {
    let (metadata, mut stored) = reader::read(path)?;
    let count = metadata.or("split.count", 1_i64)?;
    let ending = |part: i64| format!("-{part:05}-of-{count:05}.gguf");
    for part in 2..=count {
        let stem = path
            .file_name()
            .and_then(|name| name.to_str()?.strip_suffix(&ending(1)));
        let remedy = || {
            format!(
                "it is one of {count} parts; give the first, with a name that ends in `{}`",
                ending(1)
            )
        };
        let stem = stem.ok_or_else(|| Error::unsupported(path, remedy()))?;
        stored.extend(reader::read(&path.with_file_name(format!("{stem}{}", ending(part))))?.1);
    }
    Ok((metadata, stored))
}

fn stored_name(_: &Tensors, name: &str) -> String {
    NAMES.iter().fold(name.into(), |name, (part, replacement)| {
        name.replace(part, replacement)
    })
}
