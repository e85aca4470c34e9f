//! Qwen3 with experts.

use schwann_checkpoint::{Config, Result};
use serde_json::json;

use super::Llama;
use super::llama::read_rope;
use crate::blocks::{ExpertNames, Experts, GateAndUp};

const NAMES: ExpertNames = ExpertNames {
    module: "mlp",
    router: "gate",
    gate_and_up: GateAndUp::Apart(["experts.*.gate_proj.weight", "experts.*.up_proj.weight"]),
    down: "experts.*.down_proj.weight",
};

pub fn read(config: &Config) -> Result<Llama> {
    config.refuse("mlp_bias")?;
    let config = config.with_defaults(&json!({
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
    }));
    let window = match config.or("use_sliding_window", false)? {
        true => config.optional("sliding_window")?,
        false => None,
    };
    let mut model = Llama::read_with(&config, window, read_rope)?;
    model.qk_norm = true;

    let mut experts = Experts::read(&config, "moe_intermediate_size", NAMES)?;
    experts.normalizes = config.or("norm_topk_prob", false)?;
    model.variations.experts = Some(experts);
    let interval = config.or("decoder_sparse_step", 1_usize)?;
    let listed: Vec<i64> = config.or("mlp_only_layers", Vec::new())?;
    let is_dense =
        |&layer: &usize| !(layer + 1).is_multiple_of(interval) || listed.contains(&(layer as i64));
    model.variations.dense_layers = (0..model.windows.len()).filter(is_dense).collect();
    Ok(model)
}
