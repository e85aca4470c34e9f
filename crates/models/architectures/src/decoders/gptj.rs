//! GPT-J: attention and the feed-forward layer in parallel after one norm, interleaved RoPE, and an
//! LM head with a bias.

use schwann_checkpoint::{Config, ModelConfig, Result};

use super::gpt2::Gpt2Config;
use crate::blocks::{DecoderStep, DropoutSite, Network, Rope, RopeStyle, Scope, Theta};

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
    let rotary_dim = Rope::checked_rotary_dim(
        config,
        "rotary_dim",
        config.or("rotary_dim", 64)?,
        heads.head_dim,
    )?;
    let rope = Rope::new(rotary_dim, Theta::DEFAULT, RopeStyle::Interleaved);
    config.refuse_all(&["rope_scaling", "rope_parameters"])?;
    let tied = config.or("tie_word_embeddings", false)?;

    let root = Scope::root(network);
    let mut step = DecoderStep::new(network, heads);
    let embeddings =
        root.token_embeddings("transformer.wte", "lm_head", vocab_size, hidden_size, tied)?;
    let embedded = embeddings.table.gather(0, step.tokens.ids);
    let mut x = root.dropout(DropoutSite::Embeddings, embedded);
    let rotation = rope.at(step.tokens.positions);
    for index in 0..layers {
        let layer = root.enter(format!("transformer.h.{index}"));
        let normed = layer.layer_norm("ln_1", x, eps)?;
        let project = |name| {
            layer
                .linear(name, normed, hidden_size, false)
                .map(|x| heads.split(x))
        };
        let q = rotation.apply(project("attn.q_proj")?);
        let k = rotation.apply(project("attn.k_proj")?);
        let attended = step.attend([q, k, project("attn.v_proj")?], heads.scale(), None);
        let [residual, normed, attended] =
            step.select_logit_rows(index + 1 == layers, [x, normed, attended]);
        let output = layer.linear("attn.out_proj", attended, hidden_size, false)?;
        x = residual + layer.dropout(DropoutSite::Residual, output);

        let intermediate =
            activation.apply(layer.linear("mlp.fc_in", normed, intermediate_size, true)?);
        let output = layer.linear("mlp.fc_out", intermediate, hidden_size, true)?;
        x = x + layer.dropout(DropoutSite::Residual, output);
    }
    let logits = embeddings.logits(root.layer_norm("transformer.ln_f", x, eps)?);
    step.finish(logits + root.weight("lm_head.bias", &[vocab_size.into()])?);
    Ok(ModelConfig {
        vocab_size,
        context_length,
        ..ModelConfig::default()
    })
}
