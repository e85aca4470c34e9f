//! Phi-3 and Phi-4: Llama with fused projections, and with RoPE on a part of each head.

use schwann_checkpoint::{Config, Result};
use serde_json::json;

use super::Llama;
use crate::blocks::{Heads, Rope, Theta};

pub fn read(config: &Config) -> Result<Llama> {
    config.refuse_all(&["attention_bias", "mlp_bias", "layer_types"])?;
    let config = config.with_defaults(&json!({
        "max_position_embeddings": 4096,
        Rope::ORIGINAL_CONTEXT: 4096,
        "rms_norm_eps": 1e-5,
    }));
    let mut model = Llama::read_with(&config, config.optional("sliding_window")?, read_rope)?;
    model.variations.fuses_projections = true;
    Ok(model)
}

fn read_rope(config: &Config, heads: Heads, context_length: usize) -> Result<Rope> {
    const SHARE: &str = Rope::PARTIAL_ROTARY_FACTOR;
    let mut parameters = Rope::parameters(config)?;
    let kind = parameters.either("type", "rope_type");
    // Early checkpoints have other names for LongRoPE.
    if matches!(parameters.or(kind, "")?, "su" | "yarn") {
        parameters.set(kind, "longrope".into());
    }
    let share: f64 = parameters.or(SHARE, config.or(SHARE, 1.0)?)?;
    let rotary_dim = (heads.head_dim as f64 * share) as usize;
    let rotary_dim = Rope::checked_rotary_dim(config, SHARE, rotary_dim, heads.head_dim)?;
    let theta = config.or("rope_theta", Theta::DEFAULT)?;
    Rope::read_from(config, &parameters, rotary_dim, theta, context_length)
}
