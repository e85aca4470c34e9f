//! OPT: learned positions, norms before or after each half of a layer, and embeddings that may be
//! narrower than it.

use super::layer_count;
use crate::blocks::{Activation, Heads, Network, Place, Scope, Step};
use schwann_checkpoint::Config;
use schwann_checkpoint::ModelConfig;
use schwann_checkpoint::Result;

const EPS: f64 = 1e-5;

/// The rows before that of the first position, which fairseq kept for padding.
const UNUSED_POSITIONS: usize = 2;

pub fn build(config: &Config, network: &Network) -> Result<ModelConfig> {
    let vocab_size = config.required("vocab_size")?;
    let context_length = config.or("max_position_embeddings", 2048)?;
    let width = config.required("hidden_size")?;
    let inner_width = config.required("ffn_dim")?;
    let word_width = config.or("word_embed_proj_dim", width)?;
    let heads = Heads::dividing(config, "num_attention_heads", width)?;
    let layers = layer_count(config, "num_hidden_layers")?;
    let activation = Activation::read(config, "activation_function", "relu")?;
    let norms_first = config.or("do_layer_norm_before", true)?;
    let has_bias = config.or("enable_bias", true)?;
    let has_last_norm = norms_first && !config.or("_remove_final_layer_norm", false)?;
    if !config.or("layer_norm_elementwise_affine", true)? {
        return Err(config.error(
            "layer_norm_elementwise_affine",
            "but norms without weights are not supported",
        ));
    }
    let tied = config.or("tie_word_embeddings", true)?;

    let root = Scope::root(network);
    let mut step = Step::new(network, heads);
    let words = root.vocabulary(
        ["model.decoder.embed_tokens", "lm_head"],
        [vocab_size, word_width],
        tied,
    )?;
    let decoder = root.enter("model.decoder");
    let resize = |name, x, to| {
        if word_width == width {
            Ok(x)
        } else {
            decoder.linear(name, x, to, false)
        }
    };
    let places = decoder.table(
        "embed_positions",
        [context_length + UNUSED_POSITIONS, width],
    )?;
    let mut x = resize(
        "project_in",
        words.embeddings.gather(0, step.tokens.ids),
        width,
    )? + places.gather(0, step.tokens.positions + UNUSED_POSITIONS as f64);
    for index in 0..layers {
        let layer = decoder.enter(format!("layers.{index}"));
        let norm_if = |applies, name, x| {
            if applies {
                layer.layer_norm(name, x, EPS)
            } else {
                Ok(x)
            }
        };
        let normed = norm_if(norms_first, "self_attn_layer_norm", x)?;
        let project = |name| {
            layer
                .linear(name, normed, width, has_bias)
                .map(|x| heads.split(x))
        };
        let qkv = [
            project("self_attn.q_proj")?,
            project("self_attn.k_proj")?,
            project("self_attn.v_proj")?,
        ];
        let mixed = step.attend(qkv, heads.scale(), None);
        let [residual, mixed] = step.needed_rows(index + 1 == layers, [x, mixed]);
        x = residual
            + layer.dropped(
                Place::Branch,
                layer.linear("self_attn.out_proj", mixed, width, has_bias)?,
            );
        x = norm_if(!norms_first, "self_attn_layer_norm", x)?;

        let inner = layer.linear(
            "fc1",
            norm_if(norms_first, "final_layer_norm", x)?,
            inner_width,
            has_bias,
        )?;
        x = x + layer.dropped(
            Place::Branch,
            layer.linear("fc2", activation.apply(inner), width, has_bias)?,
        );
        x = norm_if(!norms_first, "final_layer_norm", x)?;
    }
    if has_last_norm {
        x = decoder.layer_norm("final_layer_norm", x, EPS)?;
    }
    step.finish(words.logits(resize("project_out", x, word_width)?));
    Ok(ModelConfig {
        vocab_size,
        context_length,
        ..ModelConfig::default()
    })
}
