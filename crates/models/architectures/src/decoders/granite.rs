//! Granite: Llama with four multipliers, and perhaps with experts.

use schwann_checkpoint::{Config, Result};

use super::Llama;
use super::llama_graph::Variations;
use crate::blocks::{ExpertNames, Experts, GateAndUp};

pub const FIELDS: &[&str] = &[
    "attention_multiplier",
    "embedding_multiplier",
    "logits_scaling",
    "num_local_experts",
    "residual_multiplier",
];

pub fn read(config: &Config) -> Result<Llama> {
    let logits_scaling: Option<f64> = config.optional("logits_scaling")?;
    let variations = Variations {
        embedding_multiplier: config.optional("embedding_multiplier")?,
        residual_multiplier: config.optional("residual_multiplier")?,
        attention_scale: Some(config.or("attention_multiplier", 1.0)?),
        logits_multiplier: logits_scaling.map(f64::recip),
        ..Variations::default()
    };
    Ok(Llama {
        variations,
        ..Llama::read(config)?
    })
}

pub fn read_with_experts(config: &Config) -> Result<Llama> {
    const NAMES: ExpertNames = ExpertNames {
        module: "block_sparse_moe",
        router: "router.layer",
        gate_and_up: GateAndUp::Fused("input_linear.weight"),
        down: "output_linear.weight",
    };
    let mut model = read(config)?;
    model.variations.experts = Some(Experts::read(config, "intermediate_size", NAMES)?);
    Ok(model)
}
