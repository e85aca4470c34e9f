//! BLOOM: ALiBi in place of position embeddings, and a norm after the token embeddings.

use schwann_checkpoint::{Config, ModelConfig, Result};

use super::{MIN_RELATIVE_CONTEXT, layer_count};
use crate::blocks::{Activation, DecoderStep, DropoutSite, Heads, Network, Scope, alibi};

pub fn build(config: &Config, network: &Network) -> Result<ModelConfig> {
    let vocab_size = config.required("vocab_size")?;
    let context_length = config
        .or("seq_length", MIN_RELATIVE_CONTEXT)?
        .max(MIN_RELATIVE_CONTEXT);
    let hidden_size = config.required(config.either("hidden_size", "n_embed"))?;
    let heads = Heads::from_hidden_size(
        config,
        config.either("n_head", "num_attention_heads"),
        hidden_size,
    )?;
    let layers = layer_count(config, config.either("n_layer", "num_hidden_layers"))?;
    let eps = config.or("layer_norm_epsilon", 1e-5)?;
    let residual_is_normed = config.or("apply_residual_connection_post_layernorm", false)?;
    // With several slices, transformers leaves out two biases in this mode.
    if config.or("pretraining_tp", 1_i64)? > 1 {
        config.refuse("slow_but_exact")?;
    }
    let tied = config.or("tie_word_embeddings", true)?;

    let root = Scope::root(network);
    let mut step = DecoderStep::new(network, heads);
    let embeddings = root.token_embeddings(
        "transformer.word_embeddings",
        "lm_head",
        vocab_size,
        hidden_size,
        tied,
    )?;
    let embedded = embeddings.table.gather(0, step.tokens.ids);
    let mut x = root.layer_norm("transformer.word_embeddings_layernorm", embedded, eps)?;
    let bias = alibi(step.key_positions(), heads.query_heads);
    for index in 0..layers {
        let layer = root.enter(format!("transformer.h.{index}"));
        let normed = layer.layer_norm("input_layernorm", x, eps)?;
        let fused = layer.linear(
            "self_attention.query_key_value",
            normed,
            3 * hidden_size,
            true,
        )?;
        let qkv = heads.split_interleaved_qkv(fused);
        let attended = step.attend(qkv, heads.scale(), Some(bias));
        let residual = if residual_is_normed { normed } else { x };
        let [residual, attended] =
            step.select_logit_rows(index + 1 == layers, [residual, attended]);
        let output = layer.linear("self_attention.dense", attended, hidden_size, true)?;
        x = residual + layer.dropout(DropoutSite::Residual, output);

        let normed = layer.layer_norm("post_attention_layernorm", x, eps)?;
        let intermediate = layer.linear("mlp.dense_h_to_4h", normed, 4 * hidden_size, true)?;
        let intermediate = Activation::TanhGelu.apply(intermediate);
        let residual = if residual_is_normed { normed } else { x };
        let output = layer.linear("mlp.dense_4h_to_h", intermediate, hidden_size, true)?;
        x = residual + layer.dropout(DropoutSite::Residual, output);
    }
    step.finish(embeddings.logits(root.layer_norm("transformer.ln_f", x, eps)?));
    Ok(ModelConfig {
        vocab_size,
        context_length,
        ..ModelConfig::default()
    })
}
