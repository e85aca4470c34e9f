//! The language models: decoder-only families, and T5. Each reads its hyperparameters from
//! `config.json`, and builds a graph from blocks.

mod bloom;
mod gpt2;
mod gptj;
mod llama;
mod neox;
mod opt;
mod t5;

pub use llama::{Biases, Llama};
use schwann_checkpoint::file_names::WEIGHTS;
use schwann_checkpoint::{Config, ModelConfig, Result};

use crate::blocks::Network;

/// Builds the graph, and returns the parts of the model config that follow from it.
type Build = fn(&Config, &Network) -> Result<ModelConfig>;

/// The builder for each `model_type`.
const FAMILIES: [(&str, Build); 10] = [
    ("bloom", bloom::build),
    ("gpt2", gpt2::build),
    ("gpt_neox", neox::build),
    ("gptj", gptj::build),
    ("llama", |config, network| {
        Llama::read(config)?.build(network)
    }),
    ("mistral", |config, network| {
        Llama::read_mistral(config)?.build(network)
    }),
    ("opt", opt::build),
    ("qwen2", |config, network| {
        Llama::read_qwen2(config)?.build(network)
    }),
    ("qwen3", |config, network| {
        Llama::read_qwen3(config)?.build(network)
    }),
    ("t5", t5::build),
];

/// How the names of transformers' classes for language models end, in lower case.
const CLASS_SUFFIXES: [&str; 5] = [
    "forcausallm",
    "forconditionalgeneration",
    "lmheadmodel",
    "model",
    "withlmheadmodel",
];

/// Fields by which variants of these families compute something else. Any other unknown field is
/// ignored, as in transformers: real configs are full of those.
const REFUSED: [&str; 21] = [
    "add_cross_attention",
    "alibi",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "embedding_multiplier",
    "final_logit_softcapping",
    "logit_scale",
    "logits_scaling",
    "no_rope_layers",
    "num_experts",
    "num_local_experts",
    "per_layer_config",
    "pruned_heads",
    "query_pre_attn_scalar",
    "residual_multiplier",
    "rope_interleaved",
    "scale_depth",
    "scale_emb",
    "use_qk_norm",
];

/// The context length of a family with relative positions, which has no hard limit, unless its
/// config states a longer one.
const MIN_RELATIVE_CONTEXT: usize = 2048;

/// The builder for a `config.json`.
pub fn find(config: &Config) -> Result<Build> {
    if config
        .or("model_type", "")
        .is_ok_and(|name| crate::encoders::model_types().any(|encoder| encoder == name))
    {
        return Err(config.error("model_type", "which is an encoder; give a language model"));
    }
    let all_types = || {
        FAMILIES
            .iter()
            .map(|&(name, _)| name)
            .chain(crate::encoders::model_types())
    };
    let build = config
        .choice("model_type", "", &FAMILIES)
        .map_err(|_| config.not_among("model_type", all_types()))?;
    let is_language_model = |class: &&str| {
        let class = class.to_lowercase();
        let mut suffixes = FAMILIES
            .iter()
            .filter_map(|(family, _)| class.strip_prefix(&family.replace('_', "")));
        suffixes.any(|suffix| CLASS_SUFFIXES.contains(&suffix))
    };
    let classes: Vec<&str> = config.or("architectures", Vec::new())?;
    if !classes.is_empty() && !classes.iter().any(is_language_model) {
        return Err(config.error(
            "architectures",
            "which is no supported model that writes text; export it to ONNX",
        ));
    }
    if !config.or("is_causal", true)? {
        return Err(config.invalid("is_causal", "true for a model that writes text"));
    }
    refuse_variants(config)?;
    Ok(build)
}

/// Fails if a field says that the model is not the plain one of its family.
pub fn refuse_variants(config: &Config) -> Result<()> {
    if config.is_set("quantization_config") {
        return Err(config.error(
            "quantization_config",
            "which is not supported; use the unquantized model, or GGUF",
        ));
    }
    if config.or("transformers_weights", WEIGHTS)? != WEIGHTS {
        return Err(config.error(
            "transformers_weights",
            format!("but only {WEIGHTS} and its shards are read"),
        ));
    }
    config.refuse_all(&REFUSED)
}

/// The number of layers that the field `key` states.
pub fn layer_count(config: &Config, key: &str) -> Result<usize> {
    const MAX: usize = 1 << 12;
    let count = config.required(key)?;
    if count <= MAX {
        Ok(count)
    } else {
        Err(config.invalid(key, format!("at most {MAX}")))
    }
}
