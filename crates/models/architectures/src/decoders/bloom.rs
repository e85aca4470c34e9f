//! BLOOM: positions enter only as a bias of attention, and the embeddings are normalized.

use super::{OPEN_CONTEXT, layer_count};
use crate::blocks::{Activation, Heads, Network, Place, Scope, Step, alibi};
use schwann_checkpoint::Config;
use schwann_checkpoint::ModelConfig;
use schwann_checkpoint::Result;

pub fn build(config: &Config, network: &Network) -> Result<ModelConfig> {
    let vocab_size = config.required("vocab_size")?;
    let context_length = config.or("seq_length", OPEN_CONTEXT)?.max(OPEN_CONTEXT);
    let width = config.required(config.either("hidden_size", "n_embed"))?;
    let heads = Heads::dividing(
        config,
        config.either("n_head", "num_attention_heads"),
        width,
    )?;
    let layers = layer_count(config, config.either("n_layer", "num_hidden_layers"))?;
    let eps = config.or("layer_norm_epsilon", 1e-5)?;
    let adds_to_normed = config.or("apply_residual_connection_post_layernorm", false)?;
    // With several slices, transformers leaves out two biases in this mode.
    if config.or("pretraining_tp", 1_i64)? > 1 {
        config.refuse("slow_but_exact")?;
    }
    let tied = config.or("tie_word_embeddings", true)?;

    let root = Scope::root(network);
    let mut step = Step::new(network, heads);
    let words = root.vocabulary(
        ["transformer.word_embeddings", "lm_head"],
        [vocab_size, width],
        tied,
    )?;
    let embedded = words.embeddings.gather(0, step.tokens.ids);
    let mut x = root.layer_norm("transformer.word_embeddings_layernorm", embedded, eps)?;
    let bias = alibi(step.key_positions(), heads.queries);
    for index in 0..layers {
        let layer = root.enter(format!("transformer.h.{index}"));
        let normed = layer.layer_norm("input_layernorm", x, eps)?;
        let qkv = heads.split_by_head(layer.linear(
            "self_attention.query_key_value",
            normed,
            3 * width,
            true,
        )?);
        let mixed = step.attend(qkv, heads.scale(), Some(bias));
        let residual = if adds_to_normed { normed } else { x };
        let [residual, mixed] = step.needed_rows(index + 1 == layers, [residual, mixed]);
        x = residual
            + layer.dropped(
                Place::Branch,
                layer.linear("self_attention.dense", mixed, width, true)?,
            );

        let normed = layer.layer_norm("post_attention_layernorm", x, eps)?;
        let inner = Activation::TanhGelu.apply(layer.linear(
            "mlp.dense_h_to_4h",
            normed,
            4 * width,
            true,
        )?);
        let residual = if adds_to_normed { normed } else { x };
        x = residual
            + layer.dropped(
                Place::Branch,
                layer.linear("mlp.dense_4h_to_h", inner, width, true)?,
            );
    }
    step.finish(words.logits(root.layer_norm("transformer.ln_f", x, eps)?));
    Ok(ModelConfig {
        vocab_size,
        context_length,
        ..ModelConfig::default()
    })
}
