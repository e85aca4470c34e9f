//! DistilBERT: BERT under other names, without types of tokens.

use schwann_checkpoint::graph_inputs::{ATTENTION_MASK, INPUT_IDS};
use schwann_checkpoint::{Config, Result};
use schwann_ir::Expr;

use super::transformer::{LayerNames, Transformer, absolute_positions, first_token, token_inputs};
use crate::blocks::{Activation, DropoutSite, Heads, Network, Scope, padding_mask};
use crate::decoders::layer_count;

const NAMES: LayerNames = LayerNames {
    layer: "transformer.layer",
    qkv: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    attention_output: "attention.out_lin",
    attention_norm: "sa_layer_norm",
    up: "ffn.lin1",
    down: "ffn.lin2",
    feed_forward_norm: "output_layer_norm",
};

pub fn build<'g>(
    config: &Config,
    network: &'g Network<'g>,
    labels: Option<usize>,
) -> Result<Expr<'g>> {
    let hidden_size = config.required(config.either("dim", "hidden_size"))?;
    let transformer = Transformer {
        hidden_size,
        intermediate_size: config.required("hidden_dim")?,
        heads: Heads::from_hidden_size(
            config,
            config.either("n_heads", "num_attention_heads"),
            hidden_size,
        )?,
        layers: layer_count(config, config.either("n_layers", "num_hidden_layers"))?,
        activation: Activation::read(config, "activation", "gelu")?,
        eps: 1e-12,
    };
    let root = Scope::root(network);
    let [ids, mask] = token_inputs(network, [INPUT_IDS, ATTENTION_MASK]);
    let base = root.enter("distilbert");
    let [words, position_table] = transformer.word_and_position_embeddings(config, &base, ids)?;
    let x = transformer.encode(
        &base,
        &NAMES,
        words + absolute_positions(position_table, ids),
        padding_mask(mask),
    )?;
    let Some(labels) = labels else { return Ok(x) };
    let pooled = root.linear("pre_classifier", first_token(x), hidden_size, true)?;
    root.linear(
        "classifier",
        root.dropout(DropoutSite::Classifier, Activation::Relu.apply(pooled)),
        labels,
        true,
    )
}
