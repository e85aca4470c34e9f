//! SmolLM3: Llama with some layers that have no RoPE.

use schwann_checkpoint::{Config, Result};
use serde_json::json;

use super::Llama;
use super::llama::read_rope;

/// Despite its name, it has a 1 for each layer that does have RoPE.
const HAS_ROPE: &str = "no_rope_layers";
pub const FIELDS: &[&str] = &[HAS_ROPE];

pub fn read(config: &Config) -> Result<Llama> {
    let config = config.with_defaults(&json!({
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": true,
    }));
    let window = match config.or("use_sliding_window", false)? {
        true => config.optional("sliding_window")?,
        false => None,
    };
    let mut model = Llama::read_with(&config, window, read_rope)?;
    let layers = model.windows.len();
    let interval = config.or("no_rope_layer_interval", 4_usize)?;
    let usual = (1..=layers).map(|number| i64::from(!number.is_multiple_of(interval)));
    let has_rope: Vec<i64> = config.or(HAS_ROPE, usual.collect())?;
    if has_rope.len() < layers {
        return Err(config.invalid(HAS_ROPE, format!("a list of {layers}, one for each layer")));
    }
    for (layer, &has_rope) in has_rope[..layers].iter().enumerate() {
        if has_rope == 0 {
            model.variations.layers_without_rope.push(layer);
        } else if !config.is_set("layer_types") {
            model.windows[layer] = None;
        }
    }
    Ok(model)
}
