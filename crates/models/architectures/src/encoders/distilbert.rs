//! DistilBERT: BERT under other names, without types of tokens.

use schwann_ir::Expr;

use super::stack::{Names, Stack, first_token, from_zero, token_inputs};
use crate::blocks::{Activation, Heads, Network, Place, Scope, padding};
use crate::decoders::layer_count;
use schwann_checkpoint::Config;
use schwann_checkpoint::Result;

const NAMES: Names = Names {
    layer: "transformer.layer",
    qkv: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    mix: ["attention.out_lin", "sa_layer_norm"],
    feed_forward: ["ffn.lin1", "ffn.lin2", "output_layer_norm"],
};

pub fn build<'g>(
    config: &Config,
    network: &'g Network<'g>,
    labels: Option<usize>,
) -> Result<Expr<'g>> {
    let width = config.required(config.either("dim", "hidden_size"))?;
    let stack = Stack {
        width,
        inner_width: config.required("hidden_dim")?,
        heads: Heads::dividing(
            config,
            config.either("n_heads", "num_attention_heads"),
            width,
        )?,
        layers: layer_count(config, config.either("n_layers", "num_hidden_layers"))?,
        activation: Activation::read(config, "activation", "gelu")?,
        eps: 1e-12,
    };
    let root = Scope::root(network);
    let [ids, mask] = token_inputs(network, ["input_ids", "attention_mask"]);
    let base = root.enter("distilbert");
    let [words, places] = stack.words_and_places(config, &base, ids)?;
    let x = stack.encode(&base, &NAMES, words + from_zero(places, ids), padding(mask))?;
    let Some(labels) = labels else { return Ok(x) };
    let pooled = root.linear("pre_classifier", first_token(x), width, true)?;
    root.linear(
        "classifier",
        root.dropped(Place::Head, Activation::Relu.apply(pooled)),
        labels,
        true,
    )
}
