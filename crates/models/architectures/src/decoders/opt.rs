//! OPT: learned positions, pre-norm or post-norm, and token embeddings that may be smaller than the
//! hidden size.

use schwann_checkpoint::{Config, ModelConfig, Result};

use super::layer_count;
use crate::blocks::{Activation, DecoderStep, DropoutSite, Heads, Network, Scope};

const EPS: f64 = 1e-5;

/// The rows before that of the first position, which fairseq kept for padding.
const UNUSED_POSITIONS: usize = 2;

pub fn build(config: &Config, network: &Network) -> Result<ModelConfig> {
    let vocab_size = config.required("vocab_size")?;
    let context_length = config.or("max_position_embeddings", 2048)?;
    let hidden_size = config.required("hidden_size")?;
    let intermediate_size = config.required("ffn_dim")?;
    let embedding_size = config.or("word_embed_proj_dim", hidden_size)?;
    let heads = Heads::from_hidden_size(config, "num_attention_heads", hidden_size)?;
    let layers = layer_count(config, "num_hidden_layers")?;
    let activation = Activation::read(config, "activation_function", "relu")?;
    let is_pre_norm = config.or("do_layer_norm_before", true)?;
    let has_bias = config.or("enable_bias", true)?;
    let has_last_norm = is_pre_norm && !config.or("_remove_final_layer_norm", false)?;
    if !config.or("layer_norm_elementwise_affine", true)? {
        return Err(config.error(
            "layer_norm_elementwise_affine",
            "but norms without weights are not supported",
        ));
    }
    let tied = config.or("tie_word_embeddings", true)?;

    let root = Scope::root(network);
    let mut step = DecoderStep::new(network, heads);
    let embeddings = root.token_embeddings(
        "model.decoder.embed_tokens",
        "lm_head",
        vocab_size,
        embedding_size,
        tied,
    )?;
    let decoder = root.enter("model.decoder");
    let resize = |name, x, to| {
        if embedding_size == hidden_size {
            Ok(x)
        } else {
            decoder.linear(name, x, to, false)
        }
    };
    let position_table = decoder.embedding_table(
        "embed_positions",
        [context_length + UNUSED_POSITIONS, hidden_size],
    )?;
    let mut x = resize(
        "project_in",
        embeddings.table.gather(0, step.tokens.ids),
        hidden_size,
    )? + position_table.gather(0, step.tokens.positions + UNUSED_POSITIONS as f64);
    for index in 0..layers {
        let layer = decoder.enter(format!("layers.{index}"));
        let norm_if = |applies, name, x| {
            if applies {
                layer.layer_norm(name, x, EPS)
            } else {
                Ok(x)
            }
        };
        let normed = norm_if(is_pre_norm, "self_attn_layer_norm", x)?;
        let project = |name| {
            layer
                .linear(name, normed, hidden_size, has_bias)
                .map(|x| heads.split(x))
        };
        let qkv = [
            project("self_attn.q_proj")?,
            project("self_attn.k_proj")?,
            project("self_attn.v_proj")?,
        ];
        let attended = step.attend(qkv, heads.scale(), None);
        let [residual, attended] = step.select_logit_rows(index + 1 == layers, [x, attended]);
        let output = layer.linear("self_attn.out_proj", attended, hidden_size, has_bias)?;
        x = residual + layer.dropout(DropoutSite::Residual, output);
        x = norm_if(!is_pre_norm, "self_attn_layer_norm", x)?;

        let intermediate = layer.linear(
            "fc1",
            norm_if(is_pre_norm, "final_layer_norm", x)?,
            intermediate_size,
            has_bias,
        )?;
        let output = layer.linear("fc2", activation.apply(intermediate), hidden_size, has_bias)?;
        x = x + layer.dropout(DropoutSite::Residual, output);
        x = norm_if(!is_pre_norm, "final_layer_norm", x)?;
    }
    if has_last_norm {
        x = decoder.layer_norm("final_layer_norm", x, EPS)?;
    }
    step.finish(embeddings.logits(resize("project_out", x, embedding_size)?));
    Ok(ModelConfig {
        vocab_size,
        context_length,
        ..ModelConfig::default()
    })
}
