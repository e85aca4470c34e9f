//! MPNet: RoBERTa's positions, and also T5's learned bias for each distance.

use schwann_ir::Expr;

use super::stack::{Names, Stack, after_padding, token_inputs};
use crate::blocks::{Network, RelativeBuckets, Scope, padding};
use schwann_checkpoint::Config;
use schwann_checkpoint::Result;
use schwann_checkpoint::encoder_config::MPNET_PADDING_ID;

const NAMES: Names = Names {
    layer: "encoder.layer",
    qkv: ["attention.attn.q", "attention.attn.k", "attention.attn.v"],
    mix: ["attention.attn.o", "attention.LayerNorm"],
    feed_forward: ["intermediate.dense", "output.dense", "output.LayerNorm"],
};

pub fn build<'g>(
    config: &Config,
    network: &'g Network<'g>,
    labels: Option<usize>,
) -> Result<Expr<'g>> {
    let stack = Stack::read(config)?;
    let root = Scope::root(network);
    let buckets = RelativeBuckets::USUAL;
    let [ids, mask] = token_inputs(network, ["input_ids", "attention_mask"]);
    let base = root.enter("mpnet");
    let table = base.table(
        "encoder.relative_attention_bias",
        [buckets.count, stack.heads.queries],
    )?;
    let positions = network.builder.iota(&ids.dim(1));
    let bias = buckets.bias(table, positions, positions, true) + padding(mask);
    let [words, places] = stack.words_and_places(config, &base, ids)?;
    let x = stack.encode(
        &base,
        &NAMES,
        words + after_padding(places, ids, MPNET_PADDING_ID),
        bias,
    )?;
    labels.map_or(Ok(x), |labels| {
        stack.classify(
            &root,
            ["classifier.dense", "classifier.out_proj"],
            x,
            labels,
        )
    })
}
