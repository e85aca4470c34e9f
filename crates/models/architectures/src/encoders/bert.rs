//! BERT, and RoBERTa and XLM-R, which count positions differently and have one type of token.

use schwann_ir::{Dim, Expr};

use super::stack::{Names, Stack, after_padding, from_zero, token_inputs};
use crate::blocks::{Network, Scope, padding};
use schwann_checkpoint::Config;
use schwann_checkpoint::Result;
use schwann_checkpoint::encoder_config::roberta_padding_id;

const NAMES: Names = Names {
    layer: "encoder.layer",
    qkv: [
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
    ],
    mix: ["attention.output.dense", "attention.output.LayerNorm"],
    feed_forward: ["intermediate.dense", "output.dense", "output.LayerNorm"],
};

pub fn build<'g>(
    config: &Config,
    network: &'g Network<'g>,
    labels: Option<usize>,
) -> Result<Expr<'g>> {
    let stack = Stack::read(config)?;
    let root = Scope::root(network);
    let [ids, mask, types] =
        token_inputs(network, ["input_ids", "attention_mask", "token_type_ids"]);
    let base = root.enter("bert");
    let [words, places] = stack.words_and_places(config, &base, ids)?;
    let embedded =
        words + type_table(config, &base, &stack)?.gather(0, types) + from_zero(places, ids);
    let x = stack.encode(&base, &NAMES, embedded, padding(mask))?;
    labels.map_or(Ok(x), |labels| {
        stack.classify(&root, ["bert.pooler.dense", "classifier"], x, labels)
    })
}

pub fn build_roberta<'g>(
    config: &Config,
    network: &'g Network<'g>,
    labels: Option<usize>,
) -> Result<Expr<'g>> {
    let stack = Stack::read(config)?;
    let root = Scope::root(network);
    let [ids, mask] = token_inputs(network, ["input_ids", "attention_mask"]);
    let base = root.enter("roberta");
    let [words, places] = stack.words_and_places(config, &base, ids)?;
    let first_type = type_table(config, &base, &stack)?.slice(0, &Dim::ZERO, &Dim::ONE, 1);
    let embedded = words + first_type + after_padding(places, ids, roberta_padding_id(config)?);
    let x = stack.encode(&base, &NAMES, embedded, padding(mask))?;
    labels.map_or(Ok(x), |labels| {
        stack.classify(
            &root,
            ["classifier.dense", "classifier.out_proj"],
            x,
            labels,
        )
    })
}

/// The id of the token that pads.
fn type_table<'g>(config: &Config, base: &Scope<'g>, stack: &Stack) -> Result<Expr<'g>> {
    base.table(
        "embeddings.token_type_embeddings",
        [config.or("type_vocab_size", 2)?, stack.width],
    )
}
