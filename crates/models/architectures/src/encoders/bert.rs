//! BERT, and RoBERTa and XLM-R, which count positions differently and have one type of token.

use schwann_checkpoint::encoder_config::roberta_padding_id;
use schwann_checkpoint::graph_inputs::{ATTENTION_MASK, INPUT_IDS, TOKEN_TYPE_IDS};
use schwann_checkpoint::{Config, Result};
use schwann_ir::{Dim, Expr};

use super::transformer::{
    LayerNames, Transformer, absolute_positions, positions_after_padding, token_inputs,
};
use crate::blocks::{Network, Scope, padding_mask};

const NAMES: LayerNames = LayerNames {
    layer: "encoder.layer",
    qkv: [
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
    ],
    attention_output: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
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
    let [ids, mask, types] = token_inputs(network, [INPUT_IDS, ATTENTION_MASK, TOKEN_TYPE_IDS]);
    let base = root.enter("bert");
    let [words, position_table] = transformer.word_and_position_embeddings(config, &base, ids)?;
    let embedded = words
        + type_table(config, &base, &transformer)?.gather(0, types)
        + absolute_positions(position_table, ids);
    let x = transformer.encode(&base, &NAMES, embedded, padding_mask(mask))?;
    let Some(labels) = labels else { return Ok(x) };
    transformer.classify(&root, "bert.pooler.dense", "classifier", x, labels)
}

pub fn build_roberta<'g>(
    config: &Config,
    network: &'g Network<'g>,
    labels: Option<usize>,
) -> Result<Expr<'g>> {
    let transformer = Transformer::read(config)?;
    let root = Scope::root(network);
    let [ids, mask] = token_inputs(network, [INPUT_IDS, ATTENTION_MASK]);
    let base = root.enter("roberta");
    let [words, position_table] = transformer.word_and_position_embeddings(config, &base, ids)?;
    let first_type = type_table(config, &base, &transformer)?.slice(0, &Dim::ZERO, &Dim::ONE, 1);
    let embedded = words
        + first_type
        + positions_after_padding(position_table, ids, roberta_padding_id(config)?);
    let x = transformer.encode(&base, &NAMES, embedded, padding_mask(mask))?;
    let Some(labels) = labels else { return Ok(x) };
    transformer.classify(&root, "classifier.dense", "classifier.out_proj", x, labels)
}

/// The table of token type embeddings.
fn type_table<'g>(
    config: &Config,
    base: &Scope<'g>,
    transformer: &Transformer,
) -> Result<Expr<'g>> {
    base.embedding_table(
        "embeddings.token_type_embeddings",
        [config.or("type_vocab_size", 2)?, transformer.hidden_size],
    )
}
