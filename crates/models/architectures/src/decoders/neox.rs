//! GPT-NeoX and Pythia: only a part of each head rotates, and the two halves of a layer may run
//! side by side.

use super::layer_count;
use crate::blocks::{Activation, Heads, Network, Place, Rope, Scope, Step, Theta};
use schwann_checkpoint::Config;
use schwann_checkpoint::ModelConfig;
use schwann_checkpoint::Result;

pub fn build(config: &Config, network: &Network) -> Result<ModelConfig> {
    let vocab_size = config.required("vocab_size")?;
    let context_length = config.or("max_position_embeddings", 2048)?;
    let width = config.required("hidden_size")?;
    let inner_width = config.required("intermediate_size")?;
    let heads = Heads::dividing(config, "num_attention_heads", width)?;
    let layers = layer_count(config, "num_hidden_layers")?;
    let activation = Activation::read(config, "hidden_act", "gelu")?;
    let eps = config.or("layer_norm_eps", 1e-5)?;
    let rope = Rope::read(
        config,
        turning(config, heads)?,
        config.or("rotary_emb_base", Theta::USUAL)?,
        context_length,
    )?;
    let is_parallel = config.or("use_parallel_residual", true)?;
    let has_bias = config.or("attention_bias", true)?;
    let tied = config.or("tie_word_embeddings", false)?;

    let root = Scope::root(network);
    let mut step = Step::new(network, heads);
    let head = if root.has("lm_head.weight") {
        "lm_head"
    } else {
        "embed_out"
    };
    let words = root.vocabulary(["gpt_neox.embed_in", head], [vocab_size, width], tied)?;
    let mut x = root.dropped(
        Place::Embeddings,
        words.embeddings.gather(0, step.tokens.ids),
    );
    let rotation = rope.at(step.tokens.positions);
    for index in 0..layers {
        let layer = root.enter(format!("gpt_neox.layers.{index}"));
        let normed = layer.layer_norm("input_layernorm", x, eps)?;
        let [q, k, v] = heads.split_by_head(layer.linear(
            "attention.query_key_value",
            normed,
            3 * width,
            has_bias,
        )?);
        let mixed = step.attend(
            [rotation.apply(q), rotation.apply(k), v],
            heads.scale(),
            None,
        );
        let [residual, mixed] = step.needed_rows(index + 1 == layers, [x, mixed]);
        x = residual
            + layer.dropped(
                Place::Branch,
                layer.linear("attention.dense", mixed, width, has_bias)?,
            );

        let normed = layer.layer_norm(
            "post_attention_layernorm",
            if is_parallel { residual } else { x },
            eps,
        )?;
        let inner =
            activation.apply(layer.linear("mlp.dense_h_to_4h", normed, inner_width, true)?);
        x = x + layer.dropped(
            Place::Branch,
            layer.linear("mlp.dense_4h_to_h", inner, width, true)?,
        );
    }
    step.finish(words.logits(root.layer_norm("gpt_neox.final_layer_norm", x, eps)?));
    Ok(ModelConfig {
        vocab_size,
        context_length,
        ..ModelConfig::default()
    })
}

/// How many elements of a head rotate.
fn turning(config: &Config, heads: Heads) -> Result<usize> {
    let rope = Rope::parameters(config)?;
    let (holder, key) = if rope.value(Rope::SHARE).is_some() {
        (&rope, Rope::SHARE)
    } else {
        (config, "rotary_pct")
    };
    Rope::checked_width(
        holder,
        key,
        (heads.size as f64 * holder.or(key, 0.25)?) as usize,
        heads.size,
    )
}
