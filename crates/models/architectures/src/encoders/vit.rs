//! ViT: square patches of an image are the tokens, and the layers are pre-norm.

use schwann_checkpoint::{Config, Result};
use schwann_ir::{DType, Dim, Expr, Type};

use super::transformer::{LayerNames, Transformer, first_token};
use crate::blocks::{DropoutSite, Network, Scope};

const NAMES: LayerNames = LayerNames {
    layer: "encoder.layer",
    qkv: [
        "attention.attention.query",
        "attention.attention.key",
        "attention.attention.value",
    ],
    attention_output: "attention.output.dense",
    attention_norm: "layernorm_before",
    up: "intermediate.dense",
    down: "output.dense",
    feed_forward_norm: "layernorm_after",
};

pub fn build<'g>(
    config: &Config,
    network: &'g Network<'g>,
    labels: Option<usize>,
) -> Result<Expr<'g>> {
    let transformer = Transformer::read(config)?;
    let root = Scope::root(network);
    let has_qkv_bias = config.or("qkv_bias", true)?;
    let base = root.enter("vit");
    let mut x = embed(
        config,
        network,
        &base.enter("embeddings"),
        transformer.hidden_size,
    )?;
    for index in 0..transformer.layers {
        let layer = base.enter(format!("{}.{index}", NAMES.layer));
        let normed = layer.layer_norm(NAMES.attention_norm, x, transformer.eps)?;
        x = x + transformer.attend(&layer, &NAMES, normed, has_qkv_bias, None)?;
        let normed = layer.layer_norm(NAMES.feed_forward_norm, x, transformer.eps)?;
        x = x + transformer.feed_forward(&layer, &NAMES, normed)?;
    }
    let x = base.layer_norm("layernorm", x, transformer.eps)?;
    let Some(labels) = labels else { return Ok(x) };
    root.linear("classifier", first_token(x), labels, true)
}

/// The embeddings of the CLS token and of each patch.
fn embed<'g>(
    config: &Config,
    network: &'g Network<'g>,
    embeddings: &Scope<'g>,
    hidden_size: usize,
) -> Result<Expr<'g>> {
    let side: usize = config.or("image_size", 224)?;
    let patch: usize = config.or("patch_size", 16)?;
    let channels: usize = config.or("num_channels", 3)?;
    let batch = Dim::symbol("batch");
    let count = (side / patch).pow(2);
    let ty = Type::new(
        DType::F32,
        [batch.clone(), channels.into(), side.into(), side.into()],
    );
    let pixels = network.builder.input("pixel_values", ty);
    let patches = embeddings.convolution(
        "patch_embeddings.projection",
        pixels,
        hidden_size,
        patch,
        patch,
    )?;
    let patches = patches
        .reshape(&[batch.clone(), hidden_size.into(), count.into()])
        .transpose_matrix()
        + embeddings.weight("patch_embeddings.projection.bias", &[hidden_size.into()])?;
    let cls_token = embeddings
        .weight("cls_token", &[1, 1, hidden_size].map(Dim::from))?
        .broadcast(&[batch, Dim::ONE, hidden_size.into()]);
    let position_table = embeddings.weight(
        "position_embeddings",
        &[1, 1 + count, hidden_size].map(Dim::from),
    )?;
    Ok(embeddings.dropout(
        DropoutSite::Embeddings,
        network.builder.concat(&[cls_token, patches], 1) + position_table,
    ))
}
