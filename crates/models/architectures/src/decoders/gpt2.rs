//! GPT-2: learned positions, and weights that are stored transposed.

use schwann_checkpoint::{Config, ModelConfig, Result};

use super::layer_count;
use crate::blocks::{Activation, DecoderStep, DropoutSite, Heads, Network, Scope};

/// The hyperparameters of GPT-2 and GPT-J.
pub struct Gpt2Config {
    pub vocab_size: usize,
    pub context_length: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub heads: Heads,
    pub layers: usize,
    pub activation: Activation,
    pub eps: f64,
}

impl Gpt2Config {
    pub fn read(config: &Config) -> Result<Self> {
        let hidden_size = config.required(config.either("n_embd", "hidden_size"))?;
        Ok(Self {
            vocab_size: config.required("vocab_size")?,
            context_length: config
                .required(config.either("n_positions", "max_position_embeddings"))?,
            hidden_size,
            intermediate_size: config.or("n_inner", 4 * hidden_size)?,
            heads: Heads::from_hidden_size(
                config,
                config.either("n_head", "num_attention_heads"),
                hidden_size,
            )?,
            layers: layer_count(config, config.either("n_layer", "num_hidden_layers"))?,
            activation: Activation::read(config, "activation_function", "gelu_new")?,
            eps: config.or("layer_norm_epsilon", 1e-5)?,
        })
    }
}

pub fn build(config: &Config, network: &Network) -> Result<ModelConfig> {
    let Gpt2Config {
        vocab_size,
        context_length,
        hidden_size,
        intermediate_size,
        heads,
        layers,
        activation,
        eps,
    } = Gpt2Config::read(config)?;
    let scale = if config.or("scale_attn_weights", true)? {
        heads.scale()
    } else {
        1.0
    };
    let scales_by_layer = config.or("scale_attn_by_inverse_layer_idx", false)?;
    let tied = config.or("tie_word_embeddings", true)?;

    let root = Scope::root(network);
    let mut step = DecoderStep::new(network, heads);
    let embeddings =
        root.token_embeddings("transformer.wte", "lm_head", vocab_size, hidden_size, tied)?;
    let position_table = root.embedding_table("transformer.wpe", [context_length, hidden_size])?;
    let embedded = embeddings.table.gather(0, step.tokens.ids)
        + position_table.gather(0, step.tokens.positions);
    let mut x = root.dropout(DropoutSite::Embeddings, embedded);
    for index in 0..layers {
        let layer = root.enter(format!("transformer.h.{index}"));
        let qkv = layer.linear_transposed(
            "attn.c_attn",
            layer.layer_norm("ln_1", x, eps)?,
            3 * hidden_size,
        )?;
        let scale = if scales_by_layer {
            scale / (index + 1) as f64
        } else {
            scale
        };
        let attended = step.attend(heads.split_qkv(qkv), scale, None);
        let [residual, attended] = step.select_logit_rows(index + 1 == layers, [x, attended]);
        let output = layer.linear_transposed("attn.c_proj", attended, hidden_size)?;
        x = residual + layer.dropout(DropoutSite::Residual, output);

        let intermediate = layer.linear_transposed(
            "mlp.c_fc",
            layer.layer_norm("ln_2", x, eps)?,
            intermediate_size,
        )?;
        let output =
            layer.linear_transposed("mlp.c_proj", activation.apply(intermediate), hidden_size)?;
        x = x + layer.dropout(DropoutSite::Residual, output);
    }
    step.finish(embeddings.logits(root.layer_norm("transformer.ln_f", x, eps)?));
    Ok(ModelConfig {
        vocab_size,
        context_length,
        ..ModelConfig::default()
    })
}
