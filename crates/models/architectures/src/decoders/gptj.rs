//! GPT-J: attention and the feed-forward layer side by side after one norm, and a head with a bias.

use super::gpt2::Settings;
use crate::blocks::{Network, Pairs, Place, Rope, Scope, Step, Theta};
use schwann_checkpoint::Config;
use schwann_checkpoint::ModelConfig;
use schwann_checkpoint::Result;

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
    let turning = Rope::checked_width(
        config,
        "rotary_dim",
        config.or("rotary_dim", 64)?,
        heads.size,
    )?;
    let rope = Rope::new(turning, Theta::USUAL, Pairs::Neighbours);
    ["rope_scaling", "rope_parameters"]
        .iter()
        .try_for_each(|key| config.refuse(key))?;
    let tied = config.or("tie_word_embeddings", false)?;

    let root = Scope::root(network);
    let mut step = Step::new(network, heads);
    let words = root.vocabulary(["transformer.wte", "lm_head"], [vocab_size, width], tied)?;
    let mut x = root.dropped(
        Place::Embeddings,
        words.embeddings.gather(0, step.tokens.ids),
    );
    let rotation = rope.at(step.tokens.positions);
    for index in 0..layers {
        let layer = root.enter(format!("transformer.h.{index}"));
        let normed = layer.layer_norm("ln_1", x, eps)?;
        let project = |name| {
            layer
                .linear(name, normed, width, false)
                .map(|x| heads.split(x))
        };
        let q = rotation.apply(project("attn.q_proj")?);
        let k = rotation.apply(project("attn.k_proj")?);
        let mixed = step.attend([q, k, project("attn.v_proj")?], heads.scale(), None);
        let [residual, normed, mixed] = step.needed_rows(index + 1 == layers, [x, normed, mixed]);
        x = residual
            + layer.dropped(
                Place::Branch,
                layer.linear("attn.out_proj", mixed, width, false)?,
            );

        let inner = activation.apply(layer.linear("mlp.fc_in", normed, inner_width, true)?);
        x = x + layer.dropped(
            Place::Branch,
            layer.linear("mlp.fc_out", inner, width, true)?,
        );
    }
    let logits = words.logits(root.layer_norm("transformer.ln_f", x, eps)?);
    step.finish(logits + root.weight("lm_head.bias", &[vocab_size.into()])?);
    Ok(ModelConfig {
        vocab_size,
        context_length,
        ..ModelConfig::default()
    })
}
