//! Gemma 3: four norms in each layer, and a sliding window in most layers, with a RoPE of its own.

use schwann_checkpoint::{Config, Result};
use serde_json::json;

use super::llama::read_rope_from;
use super::llama_graph::Variations;
use super::{Llama, text_config};
use crate::blocks::{Activation, Heads, Rope};

pub const FIELDS: &[&str] = &["final_logit_softcapping", "query_pre_attn_scalar"];

pub fn read(config: &Config) -> Result<Llama> {
    config.refuse_all(&["mlp_bias", "use_bidirectional_attention"])?;
    // The published configs leave out what has its default.
    let config = config.with_defaults(&json!({
        "head_dim": 256,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_hidden_layers": 26,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "rope_local_base_freq": 1e4,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": true,
        "vocab_size": 262_208,
    }));
    let mut model = Llama::read_with(&config, config.optional("sliding_window")?, read_full_rope)?;
    if !config.is_set("layer_types") {
        let interval = config.or("sliding_window_pattern", 6_usize)?;
        for window in model
            .windows
            .iter_mut()
            .skip(interval - 1)
            .step_by(interval)
        {
            *window = None;
        }
    }
    let parameters = config
        .object("rope_parameters")?
        .object("sliding_attention")?;
    let theta = config.required("rope_local_base_freq")?;
    let windowed_rope = read_rope_from(
        &config,
        &parameters,
        theta,
        model.heads,
        model.context_length,
    )?;
    let variations = Variations {
        embedding_multiplier: Some((model.hidden_size as f64).sqrt()),
        attention_scale: Some(
            config
                .required::<f64>("query_pre_attn_scalar")?
                .sqrt()
                .recip(),
        ),
        logits_softcap: config.optional("final_logit_softcapping")?,
        norm_offset: Some(1.0),
        has_post_norms: true,
        windowed_rope: Some(windowed_rope),
        ..Variations::default()
    };
    Ok(Llama {
        activation: Activation::read(&config, "hidden_activation", "gelu_pytorch_tanh")?,
        qk_norm: true,
        variations,
        ..model
    })
}

fn read_full_rope(config: &Config, heads: Heads, context_length: usize) -> Result<Rope> {
    let own = config.object("rope_parameters")?.object("full_attention")?;
    let parameters = match config.is_set("rope_scaling") {
        true => config
            .object("rope_scaling")?
            .with_defaults(&own.fields().clone().into()),
        false => own,
    };
    read_rope_from(
        config,
        &parameters,
        config.required("rope_theta")?,
        heads,
        context_length,
    )
}

/// The text model of a checkpoint that also reads images.
pub fn read_multimodal(config: &Config) -> Result<Llama> {
    let mut model = read(&text_config(config, FIELDS)?)?;
    // transformers caps the logits only in the model for text alone.
    model.variations.logits_softcap = None;
    Ok(model)
}
