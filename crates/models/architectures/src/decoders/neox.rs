//! GPT-NeoX and Pythia: partial RoPE, and attention and the feed-forward layer perhaps in parallel.

use schwann_checkpoint::{Config, ModelConfig, Result};

use super::layer_count;
use crate::blocks::{Activation, DecoderStep, DropoutSite, Heads, Network, Rope, Scope, Theta};

pub fn build(config: &Config, network: &Network) -> Result<ModelConfig> {
    let vocab_size = config.required("vocab_size")?;
    let context_length = config.or("max_position_embeddings", 2048)?;
    let hidden_size = config.required("hidden_size")?;
    let intermediate_size = config.required("intermediate_size")?;
    let heads = Heads::from_hidden_size(config, "num_attention_heads", hidden_size)?;
    let layers = layer_count(config, "num_hidden_layers")?;
    let activation = Activation::read(config, "hidden_act", "gelu")?;
    let eps = config.or("layer_norm_eps", 1e-5)?;
    let rope = Rope::read(
        config,
        rotary_dim(config, heads)?,
        config.or("rotary_emb_base", Theta::DEFAULT)?,
        context_length,
    )?;
    let is_parallel = config.or("use_parallel_residual", true)?;
    let has_bias = config.or("attention_bias", true)?;
    let tied = config.or("tie_word_embeddings", false)?;

    let root = Scope::root(network);
    let mut step = DecoderStep::new(network, heads);
    let head = if root.has("lm_head.weight") {
        "lm_head"
    } else {
        "embed_out"
    };
    let embeddings =
        root.token_embeddings("gpt_neox.embed_in", head, vocab_size, hidden_size, tied)?;
    let embedded = embeddings.table.gather(0, step.tokens.ids);
    let mut x = root.dropout(DropoutSite::Embeddings, embedded);
    let rotation = rope.at(step.tokens.positions);
    for index in 0..layers {
        let layer = root.enter(format!("gpt_neox.layers.{index}"));
        let normed = layer.layer_norm("input_layernorm", x, eps)?;
        let fused = layer.linear(
            "attention.query_key_value",
            normed,
            3 * hidden_size,
            has_bias,
        )?;
        let [q, k, v] = heads.split_interleaved_qkv(fused);
        let attended = step.attend(
            [rotation.apply(q), rotation.apply(k), v],
            heads.scale(),
            None,
        );
        let [residual, attended] = step.select_logit_rows(index + 1 == layers, [x, attended]);
        let output = layer.linear("attention.dense", attended, hidden_size, has_bias)?;
        x = residual + layer.dropout(DropoutSite::Residual, output);

        let normed = layer.layer_norm(
            "post_attention_layernorm",
            if is_parallel { residual } else { x },
            eps,
        )?;
        let intermediate = layer.linear("mlp.dense_h_to_4h", normed, intermediate_size, true)?;
        let intermediate = activation.apply(intermediate);
        let output = layer.linear("mlp.dense_4h_to_h", intermediate, hidden_size, true)?;
        x = x + layer.dropout(DropoutSite::Residual, output);
    }
    step.finish(embeddings.logits(root.layer_norm("gpt_neox.final_layer_norm", x, eps)?));
    Ok(ModelConfig {
        vocab_size,
        context_length: rope.usable(context_length),
        ..ModelConfig::default()
    })
}

/// How many elements of a head rotate.
fn rotary_dim(config: &Config, heads: Heads) -> Result<usize> {
    let rope = Rope::parameters(config)?;
    let (holder, key) = if rope.value(Rope::PARTIAL_ROTARY_FACTOR).is_some() {
        (&rope, Rope::PARTIAL_ROTARY_FACTOR)
    } else {
        (config, "rotary_pct")
    };
    Rope::checked_rotary_dim(
        holder,
        key,
        (heads.head_dim as f64 * holder.or(key, 0.25)?) as usize,
        heads.head_dim,
    )
}
