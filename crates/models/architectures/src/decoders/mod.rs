//! The language models: decoder-only families, and T5. Each reads its hyperparameters from
//! `config.json`, and builds a graph from blocks.

mod bloom;
mod gemma3;
mod gpt2;
mod gptj;
mod granite;
mod llama;
mod llama_graph;
mod mistral;
mod neox;
mod opt;
mod phi3;
mod qwen3_moe;
mod smollm3;
mod t5;

use Family::{LikeLlama, Own};
pub use llama::{Biases, Llama};
use schwann_checkpoint::file_names::WEIGHTS;
use schwann_checkpoint::{Config, ModelConfig, Result};

use crate::blocks::Network;

/// Builds the graph, and returns the parts of the model config that follow from it.
type BuildGraph = fn(&Config, &Network) -> Result<ModelConfig>;

/// How the models of one `model_type` are built.
#[derive(Clone, Copy)]
pub enum Family {
    /// By a graph of its own.
    Own(BuildGraph),
    /// As a variation of Llama, which reads these of the [`REFUSED`] fields.
    LikeLlama(fn(&Config) -> Result<Llama>, &'static [&'static str]),
}

const EXPERT_FIELDS: &[&str] = &["num_experts", "num_local_experts"];

const FAMILIES: [(&str, Family); 20] = [
    ("bloom", Own(bloom::build)),
    ("gemma3", LikeLlama(gemma3::read_multimodal, &[])),
    ("gemma3_text", LikeLlama(gemma3::read, gemma3::FIELDS)),
    ("gpt2", Own(gpt2::build)),
    ("gpt_neox", Own(neox::build)),
    ("gptj", Own(gptj::build)),
    ("granite", LikeLlama(granite::read, granite::FIELDS)),
    (
        "granitemoe",
        LikeLlama(granite::read_with_experts, granite::FIELDS),
    ),
    ("llama", LikeLlama(Llama::read, &[])),
    ("ministral3", LikeLlama(mistral::read_ministral3, &[])),
    ("mistral", LikeLlama(Llama::read_mistral, &[])),
    ("mistral3", LikeLlama(mistral::read_multimodal, &[])),
    ("mixtral", LikeLlama(mistral::read_mixtral, EXPERT_FIELDS)),
    ("opt", Own(opt::build)),
    ("phi3", LikeLlama(phi3::read, &[])),
    ("qwen2", LikeLlama(Llama::read_qwen2, &[])),
    ("qwen3", LikeLlama(Llama::read_qwen3, &[])),
    ("qwen3_moe", LikeLlama(qwen3_moe::read, EXPERT_FIELDS)),
    ("smollm3", LikeLlama(smollm3::read, smollm3::FIELDS)),
    ("t5", Own(t5::build)),
];

impl Family {
    /// Builds the graph, and returns the parts of the model config that follow from it.
    pub fn build(self, config: &Config, network: &Network) -> Result<ModelConfig> {
        let model = match self {
            Own(build) => return build(config, network),
            LikeLlama(read, _) => read(config)?,
        };
        if model.variations.experts.is_some() && network.purpose.has_variables() {
            return Err(config.error(
                "model_type",
                "which has experts; only dense models can be trained",
            ));
        }
        model.build(network)
    }
}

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

/// The family of a `config.json`.
pub fn find(config: &Config) -> Result<Family> {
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
    let family = config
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
    match family {
        Own(_) => refuse_variants(config)?,
        LikeLlama(_, fields) => refuse_variants_but(config, fields)?,
    }
    Ok(family)
}

/// The settings of the text model in a multimodal `config`, whose family reads `fields`.
fn text_config(config: &Config, fields: &[&str]) -> Result<Config> {
    let text = config.object("text_config")?;
    refuse_variants_but(&text, fields)?;
    Ok(text)
}

/// Fails if a field says that the model is not the plain one of its family.
pub fn refuse_variants(config: &Config) -> Result<()> {
    refuse_variants_but(config, &[])
}

/// As [`refuse_variants`], for a family that reads these `fields`.
fn refuse_variants_but(config: &Config, fields: &[&str]) -> Result<()> {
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
    let mut refused = REFUSED.iter().filter(|field| !fields.contains(field));
    refused.try_for_each(|field| config.refuse(field))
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
