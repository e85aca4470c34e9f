//! Mistral's later families: Mixtral, which has experts, and Ministral 3.

use schwann_checkpoint::{Config, Result};
use serde_json::json;

use super::llama::{read_rope, read_rope_from};
use super::llama_graph::QueryGrowth;
use super::{Llama, text_config};
use crate::blocks::{ExpertNames, Experts, GateAndUp, Heads, Rope, Theta};

const GROWTH_RATE: &str = "llama_4_scaling_beta";

fn with_defaults(config: &Config, context_length: usize) -> Result<Config> {
    config.refuse_all(&["attention_bias", "mlp_bias", "layer_types"])?;
    Ok(config.with_defaults(&json!({
        "max_position_embeddings": context_length,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
    })))
}

pub fn read_mixtral(config: &Config) -> Result<Llama> {
    const NAMES: ExpertNames = ExpertNames {
        module: "block_sparse_moe",
        router: "gate",
        gate_and_up: GateAndUp::Apart(["experts.*.w1.weight", "experts.*.w3.weight"]),
        down: "experts.*.w2.weight",
    };
    let config = with_defaults(config, 131_072)?.with_defaults(&json!({"rope_theta": 1e6}));
    let mut model = Llama::read_with(&config, config.optional("sliding_window")?, read_rope)?;
    model.variations.experts = Some(Experts::read(&config, "intermediate_size", NAMES)?);
    Ok(model)
}

pub fn read_ministral3(config: &Config) -> Result<Llama> {
    let config = with_defaults(config, 262_144)?.with_defaults(&json!({"head_dim": 128}));
    let window = config.optional("sliding_window")?;
    let mut model = Llama::read_with(&config, window, read_rope_beside_growth)?;
    let rope = Rope::parameters(&config)?;
    let rate: f32 = rope.required(GROWTH_RATE)?;
    model.variations.query_growth = Some(QueryGrowth {
        rate: rate.into(),
        period: rope.required(Rope::ORIGINAL_CONTEXT)?,
    });
    Ok(model)
}

fn read_rope_beside_growth(config: &Config, heads: Heads, context_length: usize) -> Result<Rope> {
    let parameters = Rope::parameters(config)?;
    // Looked up, so that it is not refused as unread.
    parameters.value(GROWTH_RATE);
    let theta = config.or("rope_theta", Theta::DEFAULT)?;
    read_rope_from(config, &parameters, theta, heads, context_length)
}

/// The text model of Mistral 3, which also reads images.
pub fn read_multimodal(config: &Config) -> Result<Llama> {
    type Read = fn(&Config) -> Result<Llama>;
    const FAMILIES: [(&str, Read); 2] = [
        ("ministral3", read_ministral3),
        ("mistral", Llama::read_mistral),
    ];
    let text = text_config(config, &[])?;
    Ok(Llama {
        tied: config.or("tie_word_embeddings", true)?,
        ..text.choice("model_type", "mistral", &FAMILIES)?(&text)?
    })
}
