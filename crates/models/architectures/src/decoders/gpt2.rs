//! GPT-2: learned positions, and weights that are stored transposed.

use super::layer_count;
use crate::blocks::{Activation, Heads, Network, Place, Scope, Step};
use schwann_checkpoint::Config;
use schwann_checkpoint::ModelConfig;
use schwann_checkpoint::Result;

/// GPT-J has these too.
pub struct Settings {
    pub vocab_size: usize,
    pub context_length: usize,
    pub width: usize,
    pub inner_width: usize,
    pub heads: Heads,
    pub layers: usize,
    pub activation: Activation,
    pub eps: f64,
}

impl Settings {
    pub fn read(config: &Config) -> Result<Self> {
        let width = config.required(config.either("n_embd", "hidden_size"))?;
        Ok(Self {
            vocab_size: config.required("vocab_size")?,
            context_length: config
                .required(config.either("n_positions", "max_position_embeddings"))?,
            width,
            inner_width: config.or("n_inner", 4 * width)?,
            heads: Heads::dividing(
                config,
                config.either("n_head", "num_attention_heads"),
                width,
            )?,
            layers: layer_count(config, config.either("n_layer", "num_hidden_layers"))?,
            activation: Activation::read(config, "activation_function", "gelu_new")?,
            eps: config.or("layer_norm_epsilon", 1e-5)?,
        })
    }
}

pub fn build(config: &Config, network: &Network) -> Result<ModelConfig> {
    let Settings {
        vocab_size,
        context_length,
        width,
        inner_width,
        heads,
        layers,
        activation,
        eps,
    } = Settings::read(config)?;
    let scale = if config.or("scale_attn_weights", true)? {
        heads.scale()
    } else {
        1.0
    };
    let scales_by_depth = config.or("scale_attn_by_inverse_layer_idx", false)?;
    let tied = config.or("tie_word_embeddings", true)?;

    let root = Scope::root(network);
    let mut step = Step::new(network, heads);
    let words = root.vocabulary(["transformer.wte", "lm_head"], [vocab_size, width], tied)?;
    let places = root.table("transformer.wpe", [context_length, width])?;
    let mut x = root.dropped(
        Place::Embeddings,
        words.embeddings.gather(0, step.tokens.ids) + places.gather(0, step.tokens.positions),
    );
    for index in 0..layers {
        let layer = root.enter(format!("transformer.h.{index}"));
        let qkv =
            layer.linear_by_columns("attn.c_attn", layer.layer_norm("ln_1", x, eps)?, 3 * width)?;
        let scale = if scales_by_depth {
            scale / (index + 1) as f64
        } else {
            scale
        };
        let mixed = step.attend(heads.split_by_kind(qkv), scale, None);
        let [residual, mixed] = step.needed_rows(index + 1 == layers, [x, mixed]);
        x = residual
            + layer.dropped(
                Place::Branch,
                layer.linear_by_columns("attn.c_proj", mixed, width)?,
            );

        let inner =
            layer.linear_by_columns("mlp.c_fc", layer.layer_norm("ln_2", x, eps)?, inner_width)?;
        x = x + layer.dropped(
            Place::Branch,
            layer.linear_by_columns("mlp.c_proj", activation.apply(inner), width)?,
        );
    }
    step.finish(words.logits(root.layer_norm("transformer.ln_f", x, eps)?));
    Ok(ModelConfig {
        vocab_size,
        context_length,
        ..ModelConfig::default()
    })
}
