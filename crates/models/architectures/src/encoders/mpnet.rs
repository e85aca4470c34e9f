//! MPNet: RoBERTa's positions, and also T5's learned bias for each distance.

use schwann_checkpoint::encoder_config::MPNET_PADDING_ID;
use schwann_checkpoint::graph_inputs::{ATTENTION_MASK, INPUT_IDS};
use schwann_checkpoint::{Config, Result};
use schwann_ir::Expr;

use super::transformer::{LayerNames, Transformer, positions_after_padding, token_inputs};
use crate::blocks::{Network, RelativeBuckets, Scope, padding_mask};

const NAMES: LayerNames = LayerNames {
    layer: "encoder.layer",
    qkv: ["attention.attn.q", "attention.attn.k", "attention.attn.v"],
    attention_output: "attention.attn.o",
    attention_norm: "attention.LayerNorm",
    up: "intermediate.dense",
    down: "output.dense",
    feed_forward_norm: "output.LayerNorm",
};

pub fn build<'g>(
    config: &Config,
    network: &'g Network<'g>,
    labels: Option<usize>,
) -> Result<Expr<'g>> {
    let transformer = Transformer::read(config)?;
    let root = Scope::root(network);
    let buckets = RelativeBuckets::DEFAULT;
    let [ids, mask] = token_inputs(network, [INPUT_IDS, ATTENTION_MASK]);
    let base = root.enter("mpnet");
    let table = base.embedding_table(
        "encoder.relative_attention_bias",
        [buckets.count, transformer.heads.query_heads],
    )?;
    let positions = network.builder.iota(&ids.dim(1));
    let bias = buckets.bias(table, positions, positions, true) + padding_mask(mask);
    let [words, position_table] = transformer.word_and_position_embeddings(config, &base, ids)?;
    let x = transformer.encode(
        &base,
        &NAMES,
        words + positions_after_padding(position_table, ids, MPNET_PADDING_ID),
        bias,
    )?;
    let Some(labels) = labels else { return Ok(x) };
    transformer.classify(&root, "classifier.dense", "classifier.out_proj", x, labels)
}
